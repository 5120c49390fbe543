"""What a step's function sees in its worker.

A step is `def run(job: Job) -> Facts`. It writes its files into `job.out`, returns JSON facts, and raises
StepError for a failure that it can explain. Its working folder is the spec's, and what it prints is its log.
Both files and facts are cached, so they may depend on `params`, `inputs` and tracked reads, and nothing else.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Facts = dict[str, Any]


@dataclass(frozen=True)
class Job:
    params: dict[str, Any]
    inputs: dict[str, Path]
    """For each named result of an earlier step, a read-only folder with its files."""
    out: Path
    """An empty folder. The files left directly in it are the step's result."""
    scratch: Path
    """An empty folder that is removed afterwards."""
    context: dict[str, Any] = field(default_factory=dict)
    """What the step may use although it is in no key: names for messages, where timing data is kept."""
    phase: Callable[[str], None] = print
    """Say what is being done now. It is shown live, and reported if the process dies."""
    warn: Callable[[str], None] = print
    """Tell the user something. Warnings are kept with the result."""
    uses: Callable[[str], None] = lambda module: None
    """Name an installed module whose content, and not just its package's version, decides the result."""
