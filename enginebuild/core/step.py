"""A step is data, and its key is the hash of one record of named fields.

The same record, compared with the last one, says why a step runs. It holds no absolute path, time or version of
enginebuild, so that a new checkout or an upgrade builds nothing.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

if TYPE_CHECKING:
    from typing import TypedDict

    from enginebuild.common.contracts import Context
    from enginebuild.core.messages import WarmUp
    from enginebuild.core.toolchain import Python
    from enginebuild.store.result import Result

    class KeyRecord(TypedDict):
        """All that is known beforehand to decide a step's result. Its hash is the step's key."""

        function: str
        revision: int
        tools: dict[str, str]
        params: Mapping[str, object]
        inputs: dict[str, dict[str, str]]
        """The names and digests of each input's files."""
        reads: dict[str, str]
        """The value of each declared input."""


Facts_co = TypeVar("Facts_co", covariant=True)

CacheMode = Literal["record", "pin", "only", "never"]
"""How a step uses the cache.

record: its result is looked up and stored, and -B runs it again.
pin:    its result is kept for good, even under -B.
only:   its result is looked up, and after a miss nothing runs.
never:  it always runs, and nothing is stored.
"""


class Name:
    """What a step is for, as people and the JSON report call it. Its attributes are fields of that JSON."""

    def __init__(self, kind: str, model: str, precision: str | None = None, target: str | None = None) -> None:
        self.kind = kind
        self.model = model
        self.precision = precision
        self.target = target
        self.id = ":".join(filter(None, (kind, model, precision, target)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Name) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    @property
    def goal(self) -> str:
        """`model:precision:target`, as the command line names it."""
        return self.id.partition(":")[2]


class Step(Generic[Facts_co]):
    """One call of a worker's function: the unit that is cached. It is generic in the facts that it reports.

    The arguments of the constructor are in its key, apart from `python`. The attributes below are not: they say how
    to run it, and are set where the default does not suit.
    """

    name: Name | None = None
    """What to report it as, if not as its task."""
    context: Context = {}
    aliases: Mapping[str, str] = {}
    """The spec's names for its parameters, for explanations. An empty name hides a parameter from them."""
    warm_ups: Sequence[WarmUp] = ()
    """What its worker does first, unless another has done the same in this build. Only for an isolated step."""
    banned: tuple[str, ...] = ()
    """Modules that its worker must never import."""
    traced: bool = False
    """Whether its worker watches for inputs that were not declared."""
    isolated: bool = False
    """Whether it runs the user's code, and so needs a process that serves nothing else."""
    gpus: tuple[str, ...] = ()
    """The UUIDs of interchangeable GPUs. It needs one of them, to itself unless `shares_gpu`."""
    most_on_gpu: int = 1
    """How many steps that share a GPU may be on it, this one included. If it fails beside others, it runs alone."""
    times_alone: bool = False
    """Whether its worker takes a shared GPU for itself in order to time: see gpu_locks.py."""
    timeout: float | None = None
    deadline: float | None = None
    """By `time.monotonic`, when it is stopped, or not started."""
    first_reason: str = "never built here"
    """Why it runs, if it has never run in this output folder."""
    crash_advice: str = ""
    """What to try if it crashes twice."""
    cache: CacheMode = "record"
    given: Result[Any] | None = None
    """Its result, where that comes from the lock file and the step could not run here."""
    computed: Result[Any] | None = None
    """Its result, where the parent has worked that out. It is stored as if the step had run."""
    replaces: bool = False
    """Whether it runs although it has a result, as under -B."""
    retired_params: Sequence[Mapping[str, object]] = ()
    """Each set of further parameters that an earlier release gave this step, without changing its result.

    Results that were stored under those keys are still found.
    """
    by_product: Step[object] | None = None
    """The same step without some of its inputs. It never runs: its key is that of this step's by-product."""
    attempt: str = ""
    """Tells it apart in the journal from the steps of the same name that a build takes for another purpose."""
    setback: Callable[[Any], str | None] | None = None
    """Given its facts, says why they are not what it was run for. Its recipe goes on, and may try another way."""
    failure: Callable[[Any], str | None] | None = None
    """Given its facts, says why it has failed. Unlike an error of its worker, such a failure is cached."""
    is_advice: bool = False
    """Whether it only decides if other steps are worth running, so that no artifact is made from what it reads."""
    is_peek: bool = False
    """See `peek`."""

    def __init__(
        self,
        function: str,
        revision: int,
        python: Python,
        tools: dict[str, str],
        params: Mapping[str, object],
        inputs: Mapping[str, Result[object]],
        reads: tuple[str, ...] = (),
    ) -> None:
        self.function = function
        """The module whose `run` does the work. If empty, the step hands on `computed`, or its one input."""
        self.revision = revision
        self.python = python
        self.tools = tools
        self.params = params
        self.inputs = inputs
        self.reads = reads
        """The files and variables that it is declared to read, as observations (see discovery/observe.py)."""

    @property
    def shares_gpu(self) -> bool:
        return self.most_on_gpu > 1

    @property
    def declared_files(self) -> list[str]:
        """The data files among `reads`, as paths from the spec's folder."""
        return [read.removeprefix("file:") for read in self.reads if read.startswith("file:")]

    def is_late(self) -> bool:
        return self.deadline is not None and time.monotonic() >= self.deadline

    def record(self, observe: Callable[[str], str]) -> KeyRecord:
        return {
            "function": self.function.rpartition(".")[2],
            "revision": self.revision,
            "tools": self.tools,
            "params": self.params,
            "inputs": {name: result.files for name, result in self.inputs.items()},
            "reads": {observation: observe(observation) for observation in self.reads},
        }

    def result(self) -> Generator[Step[object], Any, Result[Facts_co]]:
        """For a recipe: `result = yield from step.result()`. Raises StepError if the step fails."""
        result: Result[Facts_co] = yield self
        return result

    def result_if_any(self) -> Generator[Step[object], Any, Result[Facts_co] | None]:
        """As `result`, for a step whose cache mode may be `only`. After a miss, that gives None."""
        result: Result[Facts_co] | None = yield self
        return result

    def peek(self) -> Generator[Step[object], Any, Result[Facts_co] | None]:
        """The result that this machine has for it, if any. The step is not taken, so nothing is run or reported."""
        self.is_peek = True
        result: Result[Facts_co] | None = yield self
        self.is_peek = False
        return result
