"""One module for each kind of PyTorch source. loading.py imports the one that a description names, so none is listed.

Each module has:

    class Description(TorchModel)                                   the keys that the plan gives this source
    def load(description: Description, job: Job[object]) -> Loaded  make the module, with its weights

`load` need not seed, apply `wrap` or set eval mode: loading.py does that for every source. The files that `load`
reads and the modules that it imports are traced, so they need no declaring.

adapters.py and tasks/ are parts of the source `huggingface`.
"""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from enginebuild.common.filenames import CHECKPOINT
from enginebuild.core.job import Job
from enginebuild.pytorch.transcript import Transcript

Value = TypeVar("Value")


@dataclass
class Loaded:
    """A model with its weights, and what its source knows about it."""

    module: torch.nn.Module
    program: torch.export.ExportedProgram | None = None
    """The exported program behind the module, as long as the program's inputs are still the module's."""
    untrained: list[str] = field(default_factory=list)
    """The weights that the checkpoint lacks. They are filled with NaN, so an output that uses one shows it."""
    transcript: Transcript | None = None
    """What Python has learnt from the weights. None unless they came from a checkpoint that runs no code."""
    threads: int | None = None
    """If a warm-up has loaded it on one thread: how many torch had before, or how many the model's code asked for."""

    def watch(self, action: Callable[[], Value]) -> Value:
        """Call `action`, which runs the user's code on the model, and add to the transcript."""
        return self.transcript.watch(action) if self.transcript else action()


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


def untraced(path: Path, job: Job[object]) -> Path:
    """A link by which to read a checkpoint that is in the step's key. The tracer ignores the scratch folder.

    So if it sees the checkpoint read all the same, the user's code has read it, and no traced program is kept.
    """
    link = Path(tempfile.mkdtemp(dir=job.scratch), path.name)
    try:
        link.symlink_to(os.path.join(os.getcwd(), path))
    except OSError:  # Windows allows links to few users
        return path
    return link
