"""Trials: recipes that a task runs side by side, and of which any may fail without failing the build."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from enginebuild.errors import Error, MachineFailure, StepError

if TYPE_CHECKING:
    from enginebuild.core.report import Listener, Report
    from enginebuild.core.task import Recipe

Value = TypeVar("Value")
Waiting = TypeVar("Waiting")


class Trials(Generic[Value]):
    """A recipe yields this in place of a step. Each step of a trial must have a `name`.

    The steps are cached as any others. But they only help the task to decide, so no artifact is made from them.
    A fault of the machine says nothing about a trial, so that does fail the build.
    """

    def __init__(self, recipes: Sequence[Recipe[Value]]) -> None:
        self.recipes = recipes
        self.ended: dict[int, Value | Error] = {}
        """By its place among `recipes`, how each trial has ended so far."""

    def endings(self) -> Generator[Trials[Any], Any, list[Value | Error]]:
        """For a recipe: `endings = yield from trials.endings()`. Each is what a trial returned, or why it failed."""
        if self.recipes:
            yield self
        return [self.ended[index] for index in range(len(self.recipes))]

    def begin(self, waiting: Waiting) -> list[Trial[Waiting]]:
        """For the scheduler: a Trial for each recipe. `waiting` is what goes on once all have ended."""
        return [Trial(self, place, waiting) for place in range(len(self.recipes))]


class Trial(Generic[Waiting]):
    """One recipe of some Trials, while the scheduler runs it."""

    def __init__(self, trials: Trials[Any], place: int, waiting: Waiting) -> None:
        self._trials = trials
        self._place = place
        self.recipe = trials.recipes[place]
        self.waiting = waiting

    def end(self, ending: object) -> bool:
        """Note what the recipe returned, or why it failed. Returns whether this was the last trial to end."""
        self._trials.ended[self._place] = ending
        return len(self._trials.ended) == len(self._trials.recipes)

    def lose(self, report: Report, error: Exception, listener: Listener) -> StepError | None:
        """Report a failed step as only a loss of this trial, and return its error. None if it must fail the build."""
        if not isinstance(error, StepError) or isinstance(error, MachineFailure):
            return None
        report.status = "skipped"
        report.reasons = [str(error)]
        listener.set_back(report, str(error).partition("\n")[0])
        return error
