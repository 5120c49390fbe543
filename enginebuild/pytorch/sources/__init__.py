"""One module for each kind of PyTorch source. loading.py imports the one that a description names, so none is listed.

Each module has:

    class Description(TorchModel)                                   the keys that the plan gives this source
    def load(description: Description, job: Job[object]) -> Loaded  make the module, with its weights

`load` need not seed, apply `wrap` or set eval mode: loading.py does that for every source. The files that `load`
reads and the modules that it imports are traced, so they need no declaring.

adapters.py and tasks/ are parts of the source `huggingface`.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from enginebuild.common.filenames import CHECKPOINT
from enginebuild.core.job import Job


@dataclass
class Loaded:
    """A model with its weights, and what its source knows about it."""

    module: torch.nn.Module
    program: torch.export.ExportedProgram | None = None
    """The exported program behind the module, as long as the program's inputs are still the module's."""
    untrained: list[str] = field(default_factory=list)
    """The weights that the checkpoint lacks. They are filled with NaN, so an output that uses one shows it."""


class SourceFile(NamedTuple):
    """A checkpoint or a program on this disk."""

    path: Path
    label: str
    """What messages call the file."""


def source_file(path: str | None, job: Job[object]) -> SourceFile:
    """The user's file at `path`. If `path` is None, the file that the fetch step downloaded."""
    if path:
        return SourceFile(Path(path), path)
    return SourceFile(job.inputs["file"] / CHECKPOINT, "the fetched file")
