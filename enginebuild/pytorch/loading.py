"""From a model's description to an nn.Module in eval mode, the same on every run."""

import importlib
from typing import NamedTuple

import torch

from enginebuild.common import leading_imports, usercode
from enginebuild.common.contracts import TorchModel
from enginebuild.core.job import Job
from enginebuild.pytorch import devices, modules
from enginebuild.pytorch.sources import Loaded


class _Begun(NamedTuple):
    """The generators are seeded, torch is on one thread, and the libraries of the factory's file are imported."""

    threads: int
    """How many torch had before."""


def load(description: TorchModel, job: Job[object]) -> Loaded:
    """Have the description's module of sources/ load the model, and then do what every source needs."""
    if isinstance(job.warmed, Loaded):
        return job.warmed
    job.phase("loading the model")
    source = importlib.import_module(f"enginebuild.pytorch.sources.{_loader(description)}")
    if not isinstance(job.warmed, _Begun):
        modules.seed()
    loaded: Loaded = devices.with_cpu_fallback(lambda: source.load(description, job), before_retry=modules.seed)
    if reference := description["wrap"]:
        wrap = loaded.watch(lambda: usercode.load(reference))
        wrapped = devices.with_cpu_fallback(
            lambda: loaded.watch(lambda: wrap(loaded.module)), before_retry=modules.saved_generators()
        )
        loaded.module = modules.unwrap(wrapped, reference)
    if description["wrap"] or description["call"]:
        loaded.program = None  # the module may now take other inputs than the program does
    loaded.watch(lambda: modules.set_for_inference(loaded.module))  # `train` may be the user's
    if loaded.transcript:
        loaded.transcript.admit(loaded.module)
    _track_model_code(loaded.module, job)
    return loaded


def warm_up_libraries(job: Job[str]) -> _Begun:
    """Do the first part of `load` that is the same for all the factories in one file, whose path is the parameter."""
    importlib.import_module("enginebuild.pytorch.sources.factory")  # before the user's folders are on the path
    job.phase(f"importing the libraries of {job.params}")
    begun = _Begun(_go_to_one_thread())
    modules.seed()
    devices.with_cpu_fallback(lambda: leading_imports.run(job.params), before_retry=modules.seed)
    return begun


def warm_up(job: Job[TorchModel]) -> Loaded:
    """Load a model for several steps."""
    threads = job.warmed.threads if isinstance(job.warmed, _Begun) else _go_to_one_thread()
    loaded = load(job.params, job)
    loaded.threads = threads if torch.get_num_threads() == 1 else torch.get_num_threads()
    return loaded


def _go_to_one_thread() -> int:
    """A process with OpenMP's threads can't be forked. Returns how many threads torch had."""
    threads: int = torch.get_num_threads()
    torch.set_num_threads(1)
    return threads


def _loader(description: TorchModel) -> str:
    """The name of the module of sources/ that loads this model."""
    if "loader" in description:
        return description["loader"]
    # These three are known by their keys. Giving them a `loader` would change the cache key of every export.
    keys = set(description)
    if "repo" in keys:
        return "huggingface"
    if "program" in keys:
        return "program"
    return "factory"


def _track_model_code(module: torch.nn.Module, job: Job[object]) -> None:
    """Make the files that define the model's classes inputs of the step, since people patch installed ones in place."""
    classes = {base for submodule in module.modules() for base in type(submodule).__mro__}
    for name in sorted({each.__module__ for each in classes}):
        if name.partition(".")[0] != "torch":
            job.uses(name)
