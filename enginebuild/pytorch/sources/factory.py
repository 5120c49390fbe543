"""`torch: {factory: ..., weights: ...}`: a module that the user's code makes, or that a checkpoint holds whole."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from enginebuild.common import usercode
from enginebuild.common.contracts import TorchModel
from enginebuild.core.job import Job
from enginebuild.errors import StepError
from enginebuild.pytorch import checkpoint, devices, modules, state_dicts
from enginebuild.pytorch.sources import Loaded, source_file, untraced

if TYPE_CHECKING:
    from typing_extensions import NotRequired


class Description(TorchModel):
    """It has `factory`, or `weights`, or both."""

    factory: NotRequired[str]
    """`file.py:name` or `package.module:name`. Without it, the checkpoint holds the whole module."""
    args: NotRequired[dict[str, Any]]
    weights: NotRequired[str | None]
    """The checkpoint's path, or None if it was fetched. Without the key, the model keeps the factory's weights."""
    key: NotRequired[str]
    allow_pickle: NotRequired[bool]


def load(description: Description, job: Job[object]) -> Loaded:
    factory = usercode.load(description["factory"]) if "factory" in description else None
    # A second try does not import the user's file again, so it starts from the seed that the file has left.
    return devices.with_cpu_fallback(lambda: _load(factory, description, job), before_retry=modules.saved_generators())


def _load(factory: Any, description: Description, job: Job[object]) -> Loaded:
    module = None
    if "factory" in description:
        module = _make(factory, description["factory"], description.get("args", {}))
    if "weights" not in description:
        return Loaded(module)

    path, label = source_file(description["weights"], job)
    key = description.get("key")
    job.phase(f"loading {label}")
    allow_pickle = description.get("allow_pickle", False)
    content = checkpoint.read(untraced(path, job), label, allow_pickle)
    if module is None:
        pickled_module = checkpoint.whole_module(content, label, key)
        return Loaded(modules.unwrap(pickled_module, label).float())
    transcript = state_dicts.load_into(module, content, label, key)
    return Loaded(module, transcript=None if allow_pickle else transcript)


def _make(factory: Any, reference: str, args: dict[str, Any]) -> torch.nn.Module:
    """Call `factory`, unless it is an nn.Module already. `reference` is its name in the spec, for errors."""
    if isinstance(factory, torch.nn.Module):
        return modules.unwrap(factory, reference)
    try:
        made = factory(**args)
    except TypeError as error:
        if usercode.own_traceback(error) or "argument" not in str(error):
            raise  # from inside the factory, and not from calling it wrongly
        given = ", ".join(args) or "none"
        raise StepError(f"{reference} can't be called with these `args` ({given}): {error}") from error
    return modules.unwrap(made, reference)
