"""The nodes of the build graph. A task decides which steps to take, and a step does the work."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from typing import Any, Generic, TypeVar

from enginebuild.core.step import Name, Step
from enginebuild.core.trials import Trials

Value = TypeVar("Value")
Value_co = TypeVar("Value_co", covariant=True)

Recipe = Generator[Step[object] | Trials[Any], Any, Value]
"""The body of a task. It yields steps, is sent each one's Result or thrown its StepError, and returns a value."""


class Task(Generic[Value_co]):
    """A node of the build graph, generic in the value that it comes to.

    Its recipe is called with the values of `needs` once they are ready. As the recipe sees each result before it goes
    on, it can take another step after a miss.
    """

    def __init__(
        self,
        name: Name,
        needs: tuple[Task[object], ...],
        recipe: Callable[..., Recipe[Value_co]],
        cost: float = 1.0,
        blocked: Exception | None = None,
        idle: str | None = None,
        warnings: Callable[[Any], list[str]] | None = None,
    ) -> None:
        self.name = name
        self.needs = needs
        self.recipe = recipe
        self.cost = cost
        """A guess at its seconds, until it has been timed."""
        self.blocked = blocked
        """Why it can't run on this machine, where that is known before anything starts."""
        self.idle = idle
        """Why it will run no step, whatever its inputs. A dry run then does not call it stale."""
        self.warnings = warnings
        """Given its value, what the user must be told of it in every build."""


class Skip(Exception):
    """Raised by a recipe that can't take its step here. That is no failure: later tasks go on with `value`."""

    def __init__(self, reason: str, value: object = None) -> None:
        super().__init__(reason)
        self.value = value


class Abandon(Exception):
    """Raised by a recipe that can't go on here. That is no failure, but the tasks that need it are skipped too."""


def ordered(goals: Iterable[Task[object]]) -> list[Task[object]]:
    """`goals` and all that they need, each after its needs."""
    found: dict[Task[object], None] = {}

    def visit(tasks: Iterable[Task[object]]) -> None:
        for task in tasks:
            if task not in found:
                visit(task.needs)
                found[task] = None

    visit(goals)
    return list(found)


def longest_paths(tasks: list[Task[object]], durations: dict[str, float]) -> dict[Task[object], float]:
    """The seconds from the start of each task to the end of the build. `tasks` are listed after their needs."""
    after = dict.fromkeys(tasks, 0.0)
    found = {}
    for task in reversed(tasks):
        found[task] = durations.get(task.name.id, task.cost) + after[task]
        for need in task.needs:
            after[need] = max(after[need], found[task])
    return found
