"""Pair the artifacts of two lock files, and say what became of each."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple

from enginebuild.commands.diff import alerts, measures, reasons
from enginebuild.common import words
from enginebuild.outputs import artifact
from enginebuild.outputs.spec_values import SpecValues

if TYPE_CHECKING:
    from enginebuild.commands.diff.locks import Side
    from enginebuild.outputs.formats import ArtifactEntry, LockRecord

Status = Literal["added", "removed", "changed", "same file", "unchanged"]
"""`same file` is for an artifact whose files are as they were, while its inputs, its settings or its checks are not."""


class ArtifactChange(NamedTuple):
    """What became of one artifact."""

    entry: ArtifactEntry
    """The new one, unless it was removed."""
    status: Status
    reasons: list[reasons.Reason]
    alerts: list[alerts.Alert]
    measures: list[measures.Measure]

    @property
    def path(self) -> str:
        return self.entry["path"]


class Comparison(NamedTuple):
    """Every artifact of either side, by path."""

    old_name: str
    new_name: str
    artifacts: list[ArtifactChange]
    notes: list[str]
    """What the lock files can't tell."""

    @property
    def changed(self) -> list[ArtifactChange]:
        return [each for each in self.artifacts if each.status != "unchanged"]


def compare(old: Side, new: Side) -> Comparison:
    values = SpecValues()
    values.update(old.lock.values)
    values.update(new.lock.values)
    before = _by_identity(old.lock.artifacts)
    after = _by_identity(new.lock.artifacts)
    found = [_change(before.get(key), after.get(key), values) for key in before.keys() | after.keys()]
    found.sort(key=lambda each: (each.entry["model"], each.entry["precision"], each.entry["target"] or "", each.path))
    notes = [] if old.exists else [f"{old.name} has no {old.lock.path.name}, so every artifact is new"]
    changed = {artifact.identity(each.path) for each in found if each.status in ("changed", "same file")}
    notes += _blind_spots(old.name, [(before[key], after[key]) for key in changed], values)
    notes += _blind_spots(new.name, [(after[key], before[key]) for key in changed], values)
    return Comparison(old.name, new.name, found, notes)


def _by_identity(records: Mapping[str, LockRecord]) -> dict[str, LockRecord]:
    return {artifact.identity(path): record for path, record in records.items()}


def _change(old: LockRecord | None, new: LockRecord | None, values: SpecValues) -> ArtifactChange:
    measured = measures.between(old, new)
    if new is None:
        assert old
        return ArtifactChange(old["manifest"], "removed", [], [], measured)
    alerted = alerts.between(old, new, values)
    if old is None:
        return ArtifactChange(new["manifest"], "added", [], alerted, measured)
    why = reasons.between(old, new, values)
    status: Status = "unchanged"
    if artifact.files_of(old["manifest"]) != artifact.files_of(new["manifest"]):
        status = "changed"
    elif why or alerted or any(each.old != each.new for each in measured if each.kind != "size"):
        status = "same file"
    return ArtifactChange(new["manifest"], status, why, alerted, measured)


def _blind_spots(name: str, pairs: list[tuple[LockRecord, LockRecord]], values: SpecValues) -> list[str]:
    """What one side does not say of the artifacts that changed. Each pair has its record, and then the other side's."""
    lacking = []
    changed = ((own, key) for own, other in pairs for key in own["spec"] if own["spec"][key] != other["spec"].get(key))
    if keys := sorted({key for own, key in changed if reasons.value_of(own, key, values) is None}):
        lacking.append(f"the spec's {words.joined(keys, 'or')}, of which it has only a digest")
    checks = [own["manifest"]["check"] for own, _ in pairs]
    if any(check["status"] == "passed" and "metrics" not in check for check in checks):
        lacking.append("the bounds that its errors were held to, or on how many samples")
    if any(measures.size_of(own) is None for own, _ in pairs):
        lacking.append("the size of a graph whose weights are in a file beside it")
    return [f"{name} does not record {each}" for each in lacking]
