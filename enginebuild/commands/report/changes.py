"""The report's section on what changed from the last lock, which is also the form of `diff`'s output."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, cast

from enginebuild.commands.diff.changes import Comparison, compare
from enginebuild.commands.diff.locks import Side
from enginebuild.outputs import artifact, previous_lock
from enginebuild.outputs.lock import Lock

if TYPE_CHECKING:
    from enginebuild.commands.session import Session
    from enginebuild.core.step import Name
    from enginebuild.outputs.formats import LockRecord

CHANGE_COLUMNS = ["artifact", "change", "why", "accuracy", "latency", "size"]


class ChangeRow(NamedTuple):
    """One artifact, under CHANGE_COLUMNS. A cell may have several lines."""

    path: str
    status: str
    why: list[str]
    accuracy: list[str]
    latency: list[str]
    size: list[str]

    @property
    def cells(self) -> list[list[str]]:
        return [[self.path], [self.status], self.why, self.accuracy, self.latency, self.size]


class ChangeSummary(NamedTuple):
    """A comparison in words, whatever its format."""

    headline: str
    breaches: list[str]
    alerts: list[str]
    rows: list[ChangeRow]
    notes: list[str]


def since_last_lock(session: Session, goals: set[Name]) -> Comparison | None:
    """Compare the published artifacts of some goals with the lock file. None if there is no lock file.

    Just after `lock` the two are the same, so they are then compared with the lock file that it replaced.
    """
    if not session.lock_path.exists():
        return None
    built = _published(session, goals)
    comparison = _compare(session, session.lock_path.name, session.lock, built)
    previous = None if comparison.changed else previous_lock.read(session.folder.private, session.lock_path)
    return _compare(session, f"the previous {session.lock_path.name}", previous, built) if previous else comparison


def _published(session: Session, goals: set[Name]) -> Lock:
    """The output folder's artifacts, as a lock file would have them. A pulled one has the lock file's record."""
    built = Lock(session.lock_path)
    built.values.update(session.lock.values)
    built.values.update(session.judge.checkout.spec_values(session.judge.expected.values()))
    chosen = {path for path, name in session.judge.expected.items() if name in goals}
    for path in chosen & session.folder.entries.keys():
        locked = session.lock.artifacts.get(path)
        entry = session.folder.entries[path]
        if path in session.folder.records:
            built.artifacts[path] = cast("LockRecord", {**session.folder.records[path]})
            if entry["kind"] == "onnx" and not session.folder.misplaced(entry["beside"]):
                built.artifacts[path]["weights_size"] = session.folder.size_of(entry["beside"])
        elif locked and artifact.files_of(locked["manifest"]) == artifact.files_of(entry):
            built.artifacts[path] = locked
    return built


def _compare(session: Session, name: str, lock: Lock, built: Lock) -> Comparison:
    """An artifact that is in the spec, and was not built here, has not been removed."""
    unbuilt = {artifact.identity(path) for path in session.judge.expected.keys() - built.artifacts.keys()}
    old = Lock(lock.path)
    old.values = lock.values
    old.artifacts = {path: record for path, record in lock.artifacts.items() if artifact.identity(path) not in unbuilt}
    return compare(Side(name, old), Side("this build", built))
