"""A step is data, and its key is the hash of one record of named fields.

The same record, compared with the last one, says why a step runs. It holds no absolute path, time or
enginebuild version, so that a new checkout or an upgrade builds nothing.
"""

from collections.abc import Callable, Generator, Iterable
from typing import Any, Literal, NamedTuple

from enginebuild.core.toolchain import Python
from enginebuild.store.result import Result

Record = dict[str, Any]
Status = Literal["built", "fresh", "restored", "failed", "skipped", "stale"]


class Name:
    """What a step is for, as people and the JSON report call it."""

    def __init__(self, kind: str, model: str, precision: str | None = None, target: str | None = None) -> None:
        self.kind, self.model, self.precision, self.target = kind, model, precision, target
        self.id = ":".join(filter(None, (kind, model, precision, target)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Name) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    @property
    def goal(self) -> str:
        """As the command line names it."""
        return self.id.partition(":")[2]


class Step(NamedTuple):
    function: str
    """The module whose `run` does the work. If empty, the step hands on its one input."""
    revision: int
    """Raised when the function would give another result for the same inputs."""
    python: Python
    tools: dict[str, str] = {}
    params: dict[str, Any] = {}
    inputs: dict[str, Result] = {}
    reads: tuple[str, ...] = ()
    """Inputs known beforehand, as observations (see observe.py)."""

    # The rest says how to run the step, and is in no key.
    name: Name | None = None
    """If not its task's."""
    context: dict[str, Any] = {}
    aliases: dict[str, str] = {}
    """The user's names for fields of the record, for explanations."""
    preload: tuple[str, ...] = ()
    """Modules that its worker imports before anything else."""
    banned: tuple[str, ...] = ()
    """Modules that its worker must never import."""
    traced: bool = False
    """Whether it discovers inputs."""
    isolated: bool = False
    """Whether it runs the user's code, and so needs a process that serves nothing else."""
    gpus: tuple[str, ...] = ()
    """Interchangeable GPUs, one of which it needs to itself."""
    timeout: float | None = None
    cause: str = "never built here"
    """Its reason, if it has never run in this output folder."""
    after_crash: str = ""
    """What to try if it crashes twice."""
    cache: Literal["record", "pin", "only", "never"] = "record"
    """A `pin` is kept for good, even under -B. With `only`, a miss gives None and nothing runs."""
    given: Result | None = None
    """Its result, where that comes from the lock file and the step could not run here."""

    def record(self, observe: Callable[[str], str]) -> Record:
        return {
            "function": self.function.rpartition(".")[2],
            "revision": self.revision,
            "tools": self.tools,
            "params": self.params,
            "inputs": {name: result.files for name, result in self.inputs.items()},
            "reads": {observation: observe(observation) for observation in self.reads},
        }


Recipe = Generator[Step, Any, Any]
"""Yields steps, and is sent each one's Result, or thrown its StepError."""


class Task:
    """A node of the build graph.

    Its recipe is called with the values of `needs` once they are ready. It yields steps, is sent their results,
    and returns its own value; so it can judge a result, and take another step after a miss.
    """

    def __init__(
        self,
        name: Name,
        needs: tuple["Task", ...],
        recipe: Callable[..., Recipe],
        cost: float = 1.0,
        blocked: Exception | None = None,
        idle: str | None = None,
    ) -> None:
        self.name, self.needs, self.recipe = name, needs, recipe
        self.cost = cost
        """A guess at its seconds, until it has been timed."""
        self.blocked = blocked
        """Why it can't run here, where that is known before anything starts."""
        self.idle = idle
        """Why it will run no step, whatever its inputs. A dry run then does not call it stale."""


class Skip(Exception):
    """Raised by a recipe that can't take its step here, which is no failure: what follows goes on with `value`."""

    def __init__(self, reason: str, value: Any = None) -> None:
        super().__init__(reason)
        self.value = value


class Report:
    """What became of one step."""

    def __init__(
        self,
        name: Name,
        status: Status = "skipped",
        reasons: Iterable[str] = (),
        error: str | None = None,
        path: str | None = None,
    ) -> None:
        self.name, self.status, self.reasons = name, status, list(reasons)
        self.warnings: list[str] = []
        self.error = error
        self.source: str | None = None
        """Where a restored result came from."""
        self.path = path
        self.log: str | None = None
        self.started: float | None = None
        self.seconds = 0.0

    def to_json(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name not in ("name", "started")}
        return {"id": self.name.id, **vars(self.name), **own, "seconds": round(self.seconds, 3)}


class Listener:
    """Is told what happens during a build. `phase` and `transfer` may be called from any thread."""

    def started(self, report: Report) -> None: ...

    def phase(self, report: Report, text: str) -> None: ...

    def stopped(self, report: Report) -> None:
        """It is no longer running."""

    def finished(self, report: Report) -> None:
        """Its status is now other than fresh."""

    def transfer(self, label: str, done: int, total: int) -> None: ...

    def warn(self, text: str) -> None: ...
