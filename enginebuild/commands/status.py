"""How things stand, for the commands that only look: the state of each artifact, and the graph of steps."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, NamedTuple

from enginebuild.core import task
from enginebuild.core.report import Report, Status
from enginebuild.errors import MissingInput, Unavailable
from enginebuild.outputs import artifact

if TYPE_CHECKING:
    from enginebuild.commands.make import Make
    from enginebuild.core.step import Name
    from enginebuild.outputs.formats import ManifestEntry
    from enginebuild.plan.planner import Output

State = Status | Literal["missing", "unavailable"]
"""A step's status; or that the file is not there; or that this machine can't build it."""


class Standing(NamedTuple):
    """How one artifact stands."""

    name: Name
    path: str
    """As the user would type it."""
    status: State
    reasons: list[str]
    entry: ManifestEntry | None
    """What the manifest says of the file that is there now."""


class Node(NamedTuple):
    """A task in the graph of a build."""

    name: Name
    status: Status
    needs: list[Name]


def artifacts(make: Make) -> list[Standing]:
    """Each artifact of the goals, and then each that has left the spec. `make` is a dry run, which this runs."""
    make.run()
    session = make.session
    found = [_standing(make, output) for output in make.outputs]
    for path in session.folder.departed(artifact.expected(session.spec)):
        entry = session.folder.entries[path]
        found.append(Standing(artifact.name_of(entry), session.shown(path), "stale", ["it has left the spec"], entry))
    return [_listed(standing) for standing in found]


def nodes(make: Make) -> list[Node]:
    """Each task after its needs, once `make` has run."""
    return [Node(each.name, _report(make, each).status, [need.name for need in each.needs]) for each in make.tasks]


def _listed(standing: Standing) -> Standing:
    """The manifest knows how things stood at the last build. Its `up_to_date` is not repeated if that has changed."""
    if standing.entry and standing.entry["up_to_date"] and standing.status in ("stale", "failed"):
        return standing._replace(entry={**standing.entry, "up_to_date": False})
    return standing


def _standing(make: Make, output: Output) -> Standing:
    session = make.session
    tasks = task.ordered([output.task])
    entry = session.folder.entries.get(output.path)
    shown = session.shown(output.path)
    is_there = (session.folder.path / output.path).exists()
    reports = [_report(make, each) for each in tasks]
    errors = [f"{report.name.id}: {report.error}" for report in reports if report.error]
    reasons = list(dict.fromkeys(reason for report in reports if report.status == "stale" for reason in report.reasons))
    if not make.scheduler.is_done(output.task) and (pinned := _by_the_lock(make, output, tasks)):
        return pinned
    if any(isinstance(make.scheduler.errors.get(each.name.id), Unavailable) or each.blocked for each in tasks):
        causes = [cause.text for cause in session.judge.published(output.path, session.folder)] if entry else []
        if entry and causes:
            entry = {**entry, "up_to_date": False}
        return Standing(output.name, shown, "unavailable", causes + errors, entry)
    if errors:
        return Standing(output.name, shown, "failed", errors, entry)
    if not is_there:
        return Standing(output.name, shown, "missing", reasons, None)
    return Standing(output.name, shown, "stale" if reasons else "fresh", reasons, entry)


def _by_the_lock(make: Make, output: Output, tasks: list[task.Task[object]]) -> Standing | None:
    """How an artifact stands whose steps have no results here, if it is one that `pull` has placed or would place."""
    session = make.session
    folder = session.folder
    entry = folder.entries.get(output.path)
    shown = session.shown(output.path)
    errors = [make.scheduler.errors.get(each.name.id) for each in tasks]
    lacks_input = any(isinstance(error, MissingInput) for error in errors)
    cannot_build = lacks_input or any(isinstance(error, Unavailable) for error in errors)
    locked = session.lock.artifacts.get(output.path)
    if locked is None:
        return None
    if entry is None:
        if lacks_input and not session.judge.as_locked(output.path, artifact.files_of(locked["manifest"])):
            return Standing(output.name, shown, "missing", ["it has not been pulled"], None)
        return None
    was_made_here = output.path in folder.records or entry["sha256"] in session.journal.digests()
    if was_made_here and not cannot_build:
        return None
    causes = session.judge.published(output.path, folder)
    if not causes and entry["up_to_date"]:
        is_pinned = entry["sha256"] == locked["manifest"]["sha256"]
        reasons = [f"it is as {session.lock_path.name} pins it"]
        return Standing(output.name, shown, "fresh", reasons, entry) if is_pinned else None
    if output.path in folder.records or not cannot_build:
        return None
    reasons = [cause.text for cause in causes] or ["the manifest has it as out of date"]
    return Standing(output.name, shown, "stale" if (folder.path / output.path).exists() else "missing", reasons, entry)


def _report(make: Make, of_task: task.Task[object]) -> Report:
    """A task's report. A stale step counts as failed if it failed when it was last tried."""
    report = make.scheduler.reports[of_task.name.id]
    failure = make.session.journal.failure(report.name.id)
    return Report(report.name, "failed", error=failure["error"]) if failure and report.status == "stale" else report
