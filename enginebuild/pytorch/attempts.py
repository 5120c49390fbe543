"""Export a model in one way after another, until one works. The first takes the model as it was loaded."""

import contextlib
import shutil
import traceback
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from enginebuild.common import faults
from enginebuild.common.contracts import ExportMethod
from enginebuild.common.settings import Exporter
from enginebuild.core.job import Job
from enginebuild.errors import StepError
from enginebuild.pytorch import adjustments, exporters, failures, tracing
from enginebuild.pytorch.adjustments import Adjustment
from enginebuild.pytorch.exporters import Bounds, Traceable
from enginebuild.pytorch.trial import Trial, differ

_ZEROS_FOR_PADDING = (
    "torch's fast path for attention can't be exported, so the graph is checked against PyTorch with it turned off. "
    "The fast path leaves zeros at padded positions, where the engine has values: mask those before you use them"
)


@dataclass(frozen=True)
class Attempt:
    """One way to export a model."""

    exporter: Exporter
    adjustments: tuple[Adjustment, ...] = ()

    def __str__(self) -> str:
        names = ", ".join(each.name for each in self.adjustments)
        return f"{self.exporter} ({names})" if names else self.exporter

    @property
    def method(self) -> ExportMethod:
        return {"exporter": self.exporter, "adjustments": [each.name for each in self.adjustments]}


@dataclass(frozen=True)
class Exported:
    """An attempt that worked."""

    attempt: Attempt
    folder: Path
    bounds: Bounds
    is_plain: bool
    """Whether it was the first attempt, and had no adjustments."""


class Attempts:
    """The attempts at exporting one model."""

    def __init__(self, trial: Trial, traceable: Traceable, job: Job[object]) -> None:
        self._trial = trial
        self._traceable = traceable
        self._job = job
        self._failures: dict[Attempt, failures.Failure] = {}
        self._first_run = Adjustment("after a first run", lambda _: [trial.initialised()] if trial.is_lazy else [])

    def export(self, chosen: Exporter | None) -> Exported:
        """Export with the exporter that the spec chose, or else with either. Raises StepError if nothing works."""
        both: tuple[Exporter, ...] = ("dynamo", "torchscript")
        if exported := self._first_working([chosen] if chosen else list(both), is_chosen=bool(chosen)):
            self._warn_of_padding()
            return exported
        tried = "; ".join(map(str, self._failures))
        ending = f"Tried: {tried}. The log has each error."
        if chosen:
            other = next(name for name in both if name != chosen)
            if self._first_working([other], is_chosen=False):
                ending = f"The other exporter works on this model: set `export: {{exporter: {other}}}`."
            else:
                ending += f" The {other} exporter fails too."
        raise StepError("\n".join([*failures.explain(list(self._failures.values()), self._trial), ending]))

    def _first_working(self, names: list[Exporter], is_chosen: bool) -> Exported | None:
        for attempt in (attempt for name in names for attempt in self._attempts(name, is_chosen)):
            self._job.phase(f"exporting with {attempt}")
            folder = self._job.scratch / f"attempt-{len(self._failures)}"
            folder.mkdir()
            try:
                bounds = self._export(attempt, folder, is_chosen)
            except (exporters.UnusedInput, MemoryError, OSError):
                raise
            except Exception as error:
                faults.raise_if_machine_fault(error)
                traceback.print_exc()
                failure = failures.of(attempt.exporter, error)
                self._failures[attempt] = replace(failure, is_adjusted=bool(attempt.adjustments))
                shutil.rmtree(folder)
            else:
                return Exported(attempt, folder, bounds, is_plain=not self._failures and not attempt.adjustments)
        return None

    def _attempts(self, exporter: Exporter, is_chosen: bool) -> list[Attempt]:
        """Each adjustment that is sure to be needed comes in at once. Those that may make the engine slower follow."""
        needed = [adjustments.NO_FAST_PATH, adjustments.DENSE_EXPERTS]
        if exporter == "dynamo":
            needed.append(adjustments.SCAN)
        batched = [adjustments.BATCHED_EXPERTS if each is adjustments.DENSE_EXPERTS else each for each in needed]
        choices = [needed, [self._first_run, *needed], [*needed, adjustments.EAGER_ATTENTION]]
        choices.append(batched if exporter == "dynamo" else [*needed, adjustments.UNPACKED_OUTPUT])
        model = self._traceable.model
        if (exporter == "dynamo" or is_chosen) and not adjustments.has_grouped_experts(model):
            choices.insert(0, [])
        attempts = [Attempt(exporter, tuple(each for each in choice if each.applies_to(model))) for choice in choices]
        return list(dict.fromkeys(attempts))

    def _export(self, attempt: Attempt, folder: Path, is_chosen: bool) -> Bounds:
        model = self._traceable.model
        with torch.no_grad(), contextlib.ExitStack() as stack:
            stack.callback(self._trial.reset)
            for adjustment in attempt.adjustments:
                stack.enter_context(adjustment.applied(model))
            if attempt.adjustments:
                stack.enter_context(self._trial.starting_here())
            if attempt.exporter == "torchscript":
                tracing.require_faithful(self._trial, self._traceable, is_chosen, self._job)
            self._trial.reset()
            tensors = self._trial.tensors(self._trial.sizes)
            traceable = replace(self._traceable, tensors=tensors)
            if self._failures or attempt.adjustments:  # the weights may have a say in which attempt works
                traceable = replace(traceable, keeper=None)
            return exporters.EXPORTERS[attempt.exporter](traceable, folder)

    def _warn_of_padding(self) -> None:
        if not adjustments.NO_FAST_PATH.applies_to(self._traceable.model):
            return
        with adjustments.without_fast_path():
            if differ(self._trial.outputs, self._trial.run(self._trial.sizes)):
                self._job.warn(_ZEROS_FOR_PADDING)
