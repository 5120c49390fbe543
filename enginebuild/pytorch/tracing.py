"""Refuse a TorchScript trace that would stand for its example alone. That exporter never refuses one itself."""

import warnings
from dataclasses import replace

import torch

from enginebuild.accuracy.cases import Arrays
from enginebuild.common import faults
from enginebuild.core.job import Job
from enginebuild.errors import StepError
from enginebuild.pytorch import call, exporters, lines, reads
from enginebuild.pytorch.exporters import Traceable
from enginebuild.pytorch.reads import Origin, Read
from enginebuild.pytorch.trial import Sizes, Trial, differ, same_draws


class Baked(StepError):
    """A trace holds as a constant what Python read from a tensor."""

    def __init__(self, origin: Origin, stack: lines.Stack) -> None:
        super().__init__(f"the trace bakes in a {origin}: {' '.join(lines.describe(stack))}")
        self.origin = origin
        self.stack = stack
        """Where it was read. It is empty if that is not known."""


def require_faithful(trial: Trial, traceable: Traceable, is_chosen: bool, job: Job[object]) -> None:
    """Raises Baked. If the spec chose this exporter, what is only suspect is left to a warning and to the check."""
    found = _reads(trial, trial.sizes, traceable, job)
    if value := next((read for read in found if read.origin == "value"), None):
        raise Baked("value", value.stack)
    if count := next((read for read in found if read.origin == "count"), None):
        if not is_chosen:
            raise Baked("count", count.stack)
        job.warn(
            f"{', '.join(lines.describe(count.stack))} may read a size that depends on the data. "
            "TorchScript keeps the example's, so give `samples` for which it differs"
        )
    if is_chosen or (larger := trial.larger_sizes()) is None:
        return
    if not _holds_at(trial, larger):
        pairs = zip(found, _reads(trial, larger, traceable, job), strict=False)
        raise Baked("size", next((read.stack for read, other in pairs if not read.is_like(other)), ()))


def _reads(trial: Trial, sizes: Sizes, traceable: Traceable, job: Job[object]) -> list[Read]:
    def export(model: torch.nn.Module) -> None:
        exporters.torchscript(replace(traceable, model=model, tensors=trial.tensors(sizes)), job.scratch)

    trial.reset()
    with warnings.catch_warnings(), same_draws(trial.flat.device):
        warnings.simplefilter("ignore")
        return reads.find(export, traceable.model)


def _holds_at(trial: Trial, sizes: Sizes) -> bool:
    """Whether a trace at the example's sizes computes what the model does at these."""
    trial.reset()
    expected = trial.run(sizes)
    trial.reset()
    with warnings.catch_warnings(), same_draws(trial.flat.device):
        warnings.simplefilter("ignore")
        traced = torch.jit.trace(trial.flat, (trial.tensors(trial.sizes),), check_trace=False)
    try:
        with same_draws(trial.flat.device), torch.jit.optimized_execution(False):
            tensors = traced(trial.tensors(sizes))
    except RuntimeError as error:
        faults.raise_if_machine_fault(error)
        print(f"the trace fails at {sizes}: {error}")
        return False
    actual: Arrays = dict(zip(expected, map(call.to_array, tensors), strict=True))
    return not differ(expected, actual)
