"""What a step's function is given in its worker.

A step is `def run(job: Job[Params]) -> Facts`, with both types from common/contracts.py. It writes its files into
`job.out` and returns its facts. It raises StepError for a failure that it can explain. Its working folder is the
spec's, and what it prints is its log.

Files and facts are cached. So they may depend on `params`, `inputs` and the reads that are traced, and nothing else.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from enginebuild.common.contracts import Context

Params_co = TypeVar("Params_co", covariant=True)

BY_PRODUCT = "by-product"
"""The name of an input, and of a file in `out` that is no part of the result. See by_products.py."""


@dataclass(frozen=True)
class Job(Generic[Params_co]):
    """One run of one step, as its worker sees it."""

    params: Params_co
    inputs: dict[str, Path]
    """For each named result of an earlier step, a read-only folder with its files."""
    out: Path
    """An empty folder. The files left directly in it are the step's result."""
    scratch: Path
    """An empty folder that is removed afterwards."""
    context: Context = field(default_factory=Context)
    """What the step may use although it is in no key: names for messages, where timing data is kept."""
    phase: Callable[[str], None] = print
    """Say what is being done now. It is shown live, and reported if the process dies."""
    warn: Callable[[str], None] = print
    """Tell the user something. Warnings are kept with the result."""
    uses: Callable[[str], None] = lambda module: None
    """Name an installed module whose content, and not just its package's version, decides the result."""
    warmed: object = None
    """What the function of the step's warm-up returned, if it has one."""
    retire: Callable[[], None] = lambda: None
    """Have this process serve no other step, as it may be damaged."""
