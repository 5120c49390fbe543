"""Decide whether a step that ended without a result is run again.

One more kind of second try never gets here: the pool repeats in a new interpreter what failed in a fork.
"""

from collections.abc import Sequence
from typing import Literal

from enginebuild.core.cache import Edited
from enginebuild.core.step import Step
from enginebuild.errors import Crash, MachineFailure, StepError

Retry = Literal["alone on the GPU", "alone", "once more", "from its key"]
"""How a step is run again.

alone on the GPU: it failed beside others. They may have taken the GPU's memory, whatever the error says.
alone:            it ran out of memory, so nothing else runs on the machine this time.
once more:        it crashed for another reason.
from its key:     an input was edited while it ran, so it has another key now.
"""

_MAX_EDITS = 2


def after(ending: object, step: Step[object], earlier: Sequence[Retry]) -> Retry | None:
    """None if `ending` is the step's last. `earlier` has the retries that it has had."""
    if isinstance(ending, Edited):
        return "from its key" if earlier.count("from its key") < _MAX_EDITS else None
    if isinstance(ending, StepError) and step.shares_gpu and not step.is_late():
        return "alone on the GPU"
    if isinstance(ending, Crash) and "alone" not in earlier and "once more" not in earlier:
        return "alone" if ending.memory else "once more"
    return None


def last_crash(crash: Crash, step: Step[object]) -> StepError:
    """The error for a crash that is not followed by another try."""
    if crash.memory:
        return MachineFailure(f"{crash}\nIt had no other step beside it, so it needs more memory.")
    return StepError(f"{crash}\n{step.crash_advice}".rstrip())
