"""Give the reports of a build their reasons: why a step was not fresh, and why a task never finished."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from enginebuild.core import reasons

if TYPE_CHECKING:
    from enginebuild.core.cache import Cache, Keyed
    from enginebuild.core.journal import JournalEntry
    from enginebuild.core.report import Report
    from enginebuild.core.step import Name
    from enginebuild.core.task import Task


def why_not_fresh(
    keyed: Keyed, last: JournalEntry | None, cache: Cache, reasons_of_result: Mapping[int, list[str]]
) -> list[str]:
    """`last` is the step's entry in the journal. `reasons_of_result` has those of earlier steps, by a result's id()."""
    step = keyed.step
    if cache.force and step.cache == "record":
        return ["-B was given"]
    if last is None:
        return [step.first_reason]

    def upstream(name: str) -> list[str]:
        return reasons_of_result.get(id(step.inputs.get(name)), [])

    found = reasons.differences(last["record"], keyed.record, step.aliases, upstream)
    for observation, old in last["result"]["trace"].items():
        new = cache.observer.value(observation, step.python)
        if new != old:
            found.append(reasons.observed(observation, old, new))
    if found:
        return list(dict.fromkeys(found))
    if cache.given(keyed):
        return ["the lock file pins another result"]
    return ["its result is missing from the cache, or damaged"]


def mark_unfinished(
    unfinished: list[Task[object]],
    report_of: Callable[[Name], Report],
    stopped_at_miss: Mapping[Task[object], list[str]],
    abandoned: Mapping[Task[object], list[str]],
    dry: bool,
    will_run_again: bool,
) -> None:
    """Give a status and reasons to each task that was never reached, or never had its turn.

    Tasks are listed after their needs.
    In a dry run, `stopped_at_miss` has the reasons of the step that each stopped at.
    `abandoned` has those of each task that gave up.
    """
    handed_on: dict[Task[object], list[str]] = {}
    after_failure: set[Task[object]] = set()
    for task in unfinished:
        report = report_of(task.name)
        if report.status == "failed":
            handed_on[task] = [f"{report.name.id} failed"]
            after_failure.add(task)
            continue
        inherited = list(dict.fromkeys(reason for need in task.needs for reason in handed_on.get(need, ())))
        inherited = abandoned.get(task, inherited)
        if task in abandoned or not after_failure.isdisjoint(task.needs):
            after_failure.add(task)
        if dry and task not in after_failure:
            handed_on[task] = inherited or report.reasons or stopped_at_miss.get(task, [])
            report.status = "skipped" if task.idle else "stale"
            report.reasons = [task.idle] if task.idle else handed_on[task]
        elif not will_run_again:
            handed_on[task] = inherited or ["the build stopped"]
            report.status = "skipped"
            report.reasons = handed_on[task]
