"""What the parent (process.py) and a worker (worker.py) say to each other: one JSON object a line.

The parent sends an Order. The worker answers with any number of Phases and Offers, and then one Reply. Both run the
same copy of this package and no message is stored, so these types may change freely. Tuples arrive as lists.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, TypedDict

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    from enginebuild.common.contracts import Context
    from enginebuild.store.stamps import Stamp


class TracedPlaces(TypedDict):
    """The absolute paths that tell the tracer which reads are inputs."""

    declared: list[str]
    """The files that the step is known to read. What it reads beside them counts too."""
    ignored: list[str]
    """Folders in which nothing counts: the cache."""
    unlisted: list[str]
    """What we write ourselves, such as the output folder, and so leave out of a folder's listing."""


class WarmUp(TypedDict, total=False):
    """A first part of a step, which other steps have too. It has `imports` or `function`.

    Steps that begin with the same warm-ups are forked from one process that has done them (see warm.py).
    """

    imports: Sequence[str]
    """Modules to import. One that is missing is left for the step to report."""
    function: str
    """`module:name`, which is called with a Job. What it returns is the step's `Job.warmed`."""
    params: Any
    """The `params` of the Job that `function` is given."""
    traced: bool
    """Whether the tracer watches it. What it sees is then in the trace of every step that begins so."""
    owner: Any
    """Whose code it runs, if it runs the user's. Warm-ups with different owners are never shared."""
    reads: Sequence[str]
    """Those of the step's declared inputs that it may read. It is shared only while their values are the same."""


class Order(TypedDict):
    """Run one step. The first six keys are the Step's fields (see step.py), and the next four the Job's (job.py)."""

    function: str
    params: Mapping[str, Any]
    warm_ups: Sequence[WarmUp]
    banned: Sequence[str]
    traced: bool
    isolated: bool
    inputs: dict[str, str]
    out: str
    scratch: str
    context: Context
    log: str
    """The file to which the worker appends all that the step prints."""
    places: TracedPlaces
    copy_after: list[int]
    """The indices of the warm-ups after which the worker is to leave a copy of itself."""


class Witness(TypedDict, total=False):
    """The state in which a step met one of its inputs. By it, the parent notices an edit made while the step ran.

    It has at most one key. With none, the input's state after the step is taken on trust.
    """

    stamp: tuple[str, Stamp | None]
    """A file's absolute path, and its stamp when the step first looked; None if the file was missing."""
    value: str
    """The answer that the observation must still have."""


Witnesses = dict[str, Witness]
"""The observations (see discovery/observe.py) that a step's trace will hold, each with its witness."""


class Phase(TypedDict):
    """What the step is doing now."""

    kind: Literal["phase"]
    text: str


class Offer(TypedDict):
    """The worker has tried to leave a copy of itself. If it could, a socket to the copy was sent before this."""

    kind: Literal["offer"]
    warm_up: int
    """The index, among the order's `warm_ups`, of the one that has just ended."""
    size: int | None
    """The bytes of memory that the warm-up added. None if no copy was left."""


class Success(TypedDict):
    """The step returned. Its files are in the order's `out`."""

    kind: Literal["success"]
    facts: Any
    """common/contracts.py has the type for each kind of step."""
    observations: Witnesses
    warnings: list[str]
    retire: bool
    """Whether the step has asked that its process serve no other."""


class Failure(TypedDict):
    """The step raised an exception."""

    kind: Literal["failure"]
    error: str
    """The message for the user."""
    memory: bool
    """Whether the step ran out of memory."""
    of_machine: bool
    """Whether the fault is the machine's, in that way or another."""
    warnings: list[str]


class Unfit(TypedDict):
    """The worker was forked from a process whose tracer would have seen other things, had it run this step."""

    kind: Literal["unfit"]


Reply = Success | Failure
