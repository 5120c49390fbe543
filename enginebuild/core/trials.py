"""Trials: recipes that a task runs side by side, and of which any may fail without failing the build."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from enginebuild.errors import Error

if TYPE_CHECKING:
    from enginebuild.core.task import Recipe

Value = TypeVar("Value")


class Trials(Generic[Value]):
    """A recipe yields this in place of a step. Each step of a trial must have a `name`.

    The steps are cached as any others. But they only help the task to decide, so no artifact is made from them.
    A fault of the machine says nothing about a trial, so that does fail the build.
    """

    def __init__(self, recipes: Sequence[Recipe[Value]]) -> None:
        self.recipes = recipes
        self._endings: dict[int, Value | Error] = {}

    def endings(self) -> Generator[Trials[Any], Any, list[Value | Error]]:
        """For a recipe: `endings = yield from trials.endings()`. Each is what a trial returned, or why it failed."""
        if self.recipes:
            yield self
        return [self._endings[index] for index in range(len(self.recipes))]

    def end(self, index: int, ending: Value | Error) -> bool:
        """For the scheduler: note how one trial ended. Returns whether it was the last."""
        self._endings[index] = ending
        return len(self._endings) == len(self.recipes)
