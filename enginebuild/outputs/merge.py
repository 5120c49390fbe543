"""Join the lock files of runners that each locked their own targets.

Each runner's file also has the records that it left alone, which may be older than another runner's. The job that
merges often lacks the inputs, and clocks can't be trusted. So a record names the records that it replaced, and that
history decides which is newer. Where it does not, the merge stops.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from enginebuild.core.discovery.observe import ABSENT
from enginebuild.errors import Error
from enginebuild.outputs import artifact
from enginebuild.outputs.file_sets import with_inputs
from enginebuild.outputs.judge import CHECKING, SERVING, Judge, Standard
from enginebuild.outputs.lock import Lock, ancestors, is_file_input, pin_value, record_id

if TYPE_CHECKING:
    from enginebuild.outputs.formats import LockRecord

_FIX = "Merge in a checkout that has the inputs, or have the runners start from the same lock file"


def merge(judge: Judge, others: list[Lock]) -> Lock:
    """The judge's lock file, with the newest record of each artifact from `others`. Raises Error if it can't tell."""
    files = [*others, judge.lock]
    merged = Lock(judge.lock.path)
    outdated: set[tuple[str, str]] = set()
    """Each input, with a value that it is known to have had before another."""
    for path in judge.expected:
        candidates = {record_id(each.artifacts[path]): each.artifacts[path] for each in files if path in each.artifacts}
        if not candidates:
            continue
        merged.artifacts[path] = chosen = _choose(judge, path, list(candidates.values()), files)
        newer = with_inputs(chosen)
        for loser in candidates.values():
            outdated |= {(name, value) for name, value in with_inputs(loser).items() if newer.get(name, value) != value}
    _settle_inputs(judge, merged, files, outdated)
    for each in files:
        merged.values.update(each.values)
    return merged


def _choose(judge: Judge, path: str, candidates: list[LockRecord], files: list[Lock]) -> LockRecord:
    if len(candidates) == 1:
        return candidates[0]
    replaced = {ancestor for record in candidates for ancestor in ancestors(record)}
    newest = [record for record in candidates if record_id(record) not in replaced]
    fitting = [record for record in newest if _fits(judge, path, record, files, SERVING)]
    if not fitting:
        # The checkout may be older than every new record. Then the record that it has is the one to keep.
        ours = judge.lock.artifacts.get(path)
        if ours and _fits(judge, path, ours, files, SERVING):
            return ours
    best = fitting or newest
    if len({_basis(record) for record in best}) > 1:
        best = [record for record in best if _fits(judge, path, record, files, CHECKING)] or best
    if len({_basis(record) for record in best}) > 1:
        raise Error(f"can't tell which record of {path} is newer, so nothing was merged. {_FIX}")
    return max(best, key=lambda record: _evidence(record, files))


def _fits(judge: Judge, path: str, record: LockRecord, files: list[Lock], standard: Standard) -> bool:
    """Whether a record fits this checkout, taken alone and with the pins of its own file."""
    alone = Lock(judge.lock.path)
    alone.pins = next(each.pins for each in files if each.artifacts.get(path) is record)
    return not judge.with_lock(alone).causes(path, {path: record}, standard)


def _basis(record: LockRecord) -> str:
    """Records with the same basis are as current as each other. They differ only in who made and checked them."""
    builder = record["manifest"].get("builder_version")
    return repr([sorted(record["spec"].items()), sorted(with_inputs(record).items()), record.get("sizes"), builder])


def _evidence(record: LockRecord, files: list[Lock]) -> tuple[bool, bool, int]:
    """Of records that are equally current, the verified wins; then the checked; then the one most was made from."""
    entry = record["manifest"]
    entries = (other["manifest"] for each in files for other in each.artifacts.values())
    made_from_it = {
        other["path"] for other in entries if artifact.made_from(other).get(entry["path"]) == entry["sha256"]
    }
    return entry.get("verified", False), entry["check"]["status"] == "passed", len(made_from_it)


def _settle_inputs(judge: Judge, merged: Lock, files: list[Lock], outdated: set[tuple[str, str]]) -> None:
    """Give `merged` the newest value of each pin, and of each input file on which its records disagree."""
    values: dict[str, set[str]] = {}
    for record in merged.artifacts.values():
        for observation, value in with_inputs(record).items():
            if is_file_input(observation) or observation.startswith("pin:"):
                values.setdefault(observation, set()).add(value)
    for observation, locked in values.items():
        newest = _newest_value(judge, observation, locked, files, outdated)
        kind, _, source = observation.partition(":")
        if kind != "pin":
            merged.latest[observation] = newest
            continue
        pins = (each.pins[source] for each in files if pin_value(each.pins.get(source)) == newest)
        if pin := next(pins, None):
            merged.pins[source] = pin


def _newest_value(
    judge: Judge, observation: str, locked: set[str], files: list[Lock], outdated: set[tuple[str, str]]
) -> str:
    """`locked` are the values that the merged records have."""
    kind, _, subject = observation.partition(":")
    claimed = {pin_value(each.pins.get(subject)) if kind == "pin" else each.latest.get(observation) for each in files}
    candidates = locked | {value for value in claimed if value}
    if len(candidates) == 1:
        return min(candidates)
    if kind != "pin" and (here := judge.checkout.look(observation)) != ABSENT and here in candidates:
        return here
    newer = {value for value in candidates if (observation, value) not in outdated}
    if len(newer) > 1:  # a file that has both values says which is its latest
        for each in files:
            latest = pin_value(each.pins.get(subject)) if kind == "pin" else each.latest.get(observation)
            if latest in newer:
                newer -= {with_inputs(record).get(observation) for record in each.artifacts.values()} - {latest}
    if len(newer) == 1:
        return min(newer)
    if kind == "pin":
        raise Error(f"the files pin {subject} differently: pin it once, then build from that lock")
    raise Error(f"the files were locked from different versions of {subject}, so nothing was merged. {_FIX}")
