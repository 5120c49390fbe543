"""`lock`: record a build in the lock file, check the file against a checkout, or merge other runners' files into it."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from enginebuild.commands import pull, unchecked
from enginebuild.commands.make import Make, Outcome
from enginebuild.commands.provenance import Provenances, fetched_source
from enginebuild.common import urls, words
from enginebuild.errors import Error, UsageError
from enginebuild.outputs import artifact, file_sets, judge, merge, previous_lock
from enginebuild.outputs.file_sets import with_inputs
from enginebuild.outputs.lock import Lock, blobs_of
from enginebuild.plan.engine import EngineTasks
from enginebuild.plan.graph import GraphTasks
from enginebuild.plan.tuning.best import BestTasks
from enginebuild.store.local import Lost

if TYPE_CHECKING:
    from enginebuild.commands.session import Session
    from enginebuild.core.scheduler import Taken
    from enginebuild.outputs.formats import LockRecord, PinnedStep
    from enginebuild.plan.planner import Output
    from enginebuild.store.remotes.remote import Remote


class Locked(NamedTuple):
    """What `lock` or `lock --merge` came to."""

    outcome: Outcome
    lock: Lock
    unpullable: list[str]
    """The locked artifacts that the remote has no sound copy of."""


class _MakeForLock(Make):
    """A build that uploads only the files that `pull` and `--from onnx` need, and the results that need no others."""

    def upload_results(self, remote: Remote) -> None:
        from enginebuild.store import sharing

        needed: set[str] = set()
        for output in self.outputs:
            if not self.scheduler.is_done(output.task) or (isinstance(output, GraphTasks) and output.locked):
                continue
            needed.update(output.artifact(self.scheduler.value(output.task)).files.values())
            if isinstance(output, GraphTasks) and (reference := self.scheduler.value(output.task).reference):
                needed.update(reference.files.values())
        sharing.upload_all(self.session.store, remote, needed)
        complete = [(key, result) for key, result in self.results() if needed.issuperset(result.files.values())]
        sharing.push_results(self.session.store, remote, complete)


def update(session: Session) -> Locked:
    """Build the goals and record them. Other artifacts keep their records while they are in the spec."""
    try:
        return _build_and_record(session)
    except Lost:  # a step looked current, but its files are gone everywhere; the store has noted that, so it runs again
        return _build_and_record(session)


def _build_and_record(session: Session) -> Locked:
    make = Make(session) if session.options.upload_all else _MakeForLock(session)
    outcome = make.run()
    if not outcome.ok:
        return Locked(outcome, session.lock, [])
    provenances = Provenances(session, make.planner, make.scheduler)
    made = [output for output in make.outputs if make.scheduler.is_done(output.task)]
    outputs = [output for output in made if not (isinstance(output, GraphTasks) and output.locked)]
    records = {output.path: _record(make, provenances, output) for output in outputs}
    fetches = [taken for taken in make.scheduler.taken.values() if taken.keyed.step.cache == "pin"]
    pins = {fetched_source(taken): _pinned_step(taken) for taken in fetches}
    unpullable = _secure_remote(session, records, pins)
    with session.folder.locked():
        now = session.judge_now()  # another `lock` may have written the file meanwhile
        lock = now.lock
        lock.pins |= pins
        changed = now.locked(list(records), judge.CHECKING)
        for path, record in records.items():
            lock.put(path, _with_earlier_verification(record, lock.artifacts.get(path), path not in changed))
        _note_data_files(now, records)
        if stale := now.locked(list(records), judge.FROM_ONNX):
            raise Error(f"{lock.path.name} was not written, as this changed during the build:\n{judge.describe(stale)}")
        unchecked.warn_or_fail(session, [record["manifest"] for record in records.values()])
        _write(session, now, lock)
    return Locked(outcome._replace(notes=[*outcome.notes, *_unpullable_notes(session, unpullable)]), lock, unpullable)


def check(session: Session) -> dict[str, list[judge.Cause]]:
    """Each artifact whose record does not hold, and why."""
    departed = sorted(session.existing_lock().artifacts.keys() - session.judge.expected.keys())
    return session.judge.locked([*pull.wanted(session), *departed], judge.CHECKING)


def never_checked(session: Session) -> dict[str, str]:
    """Those of the goals' locked artifacts that were never checked, each with why."""
    locked = session.lock.artifacts
    return artifact.never_checked(locked[path]["manifest"] for path in pull.wanted(session) if path in locked)


def merge_files(session: Session, paths: list[Path]) -> Locked:
    """Join other runners' lock files to this one."""
    if missing := [path for path in paths if not path.is_file()]:
        raise UsageError(f"{missing[0]} does not exist")
    others = [Lock.read(path) for path in paths]
    with session.folder.locked():
        now = session.judge_now()
        merged = merge.merge(now, others)
        unchecked.warn_or_fail(session, [record["manifest"] for record in merged.artifacts.values()])
        _write(session, now, merged)
    stale = now.with_lock(merged).locked(list(merged.artifacts), judge.SERVING)
    notes = [f"still to be locked again, or merged:\n{judge.describe(stale)}"] if stale else []
    return Locked(Outcome([], [], notes), merged, [])


def _write(session: Session, now: judge.Judge, lock: Lock) -> None:
    """Needs the output folder's lock."""
    replaced = lock.path.read_bytes() if lock.path.exists() else None
    lock.values.update(now.checkout.spec_values(now.expected.values()))
    lock.write(now.expected)
    if replaced:
        previous_lock.keep(session.folder.private, lock.path, replaced)


def _record(make: Make, provenances: Provenances, output: Output) -> LockRecord:
    made = output.artifact(make.scheduler.value(output.task))
    provenance = provenances.of(output, made)
    record: LockRecord = {
        "spec": provenance["spec"],
        "inputs": provenance["inputs"],
        "tools": provenance["tools"],
        "manifest": made.entry(make.session.folder.entries[made.path]["size"]),
    }
    if "sets" in provenance:
        record["sets"] = provenance["sets"]
    if "sizes" in provenance:
        record["sizes"] = provenance["sizes"]
    if isinstance(output, GraphTasks):
        checked = make.scheduler.value(output.task)
        reference = checked.reference
        record["adaptable"] = checked.prepared.result.facts["adaptable"]
        record["reference"] = {"files": reference.files, "facts": reference.facts} if reference else None
        if made.beside:
            record["weights_size"] = make.session.folder.size_of(made.beside)
    elif isinstance(output, EngineTasks):
        result = make.scheduler.value(output.task).built.result
        record["step"] = next(_pinned_step(each) for each in provenances.steps_behind(output) if each.result is result)
    if isinstance(output, BestTasks):
        choice = make.scheduler.value(output.tune_task)
        steps = provenances.steps_behind(output)
        record["choice"] = next(_pinned_step(each) for each in reversed(steps) if each.result is choice)
    return record


def _pinned_step(taken: Taken) -> PinnedStep:
    return {"key": taken.keyed.key, "files": taken.result.files, "facts": taken.result.facts}


def _note_data_files(now: judge.Judge, records: dict[str, LockRecord]) -> None:
    """Records of release 91e2b92 list each sample file. Let a serving host see which of those records are behind."""
    checkout = now.checkout
    for model in {record["manifest"]["model"] for record in records.values()} & checkout.spec.models.keys():
        for name, observations in checkout.matched(checkout.spec.models[model]).items():
            if now.lock.latest.get(name) == checkout.look(name):
                old = (record for record in now.lock.artifacts.values() if name not in record.get("sets", {}))
                once_there = {each for record in old for each in file_sets.listed(record, name)}
                now.lock.latest |= {each: checkout.look(each) for each in (*observations, *once_there)}


def _with_earlier_verification(record: LockRecord, earlier: LockRecord | None, is_current: bool) -> LockRecord:
    """Keep what a GPU found of this very engine, if it was held to the same samples and tolerance.

    `is_current` is about `earlier`, which an older release may have written in other terms.
    """
    if not earlier or record["manifest"].get("verified") or not earlier["manifest"].get("verified"):
        return record
    then = earlier["manifest"]
    is_same_file = then["sha256"] == record["manifest"]["sha256"]
    has_same_basis = earlier["spec"] == record["spec"] and with_inputs(earlier) == with_inputs(record)
    if not is_same_file or not (is_current or has_same_basis):
        return record
    entry = record["manifest"].copy()
    entry["verified"] = True
    entry["verification"] = then["verification"]
    entry["beside"] = then["beside"]
    return {**record, "manifest": entry}


def _secure_remote(session: Session, new: dict[str, LockRecord], pins: dict[str, PinnedStep]) -> list[str]:
    """See that the remote has a sound copy of all that the artifacts need. Returns those that it lacks.

    Raises Error if it lacks a new one that it should have taken, or Lost if building that again may help.
    """
    remote = session.store.remote
    if not remote:
        return []
    from enginebuild.store import sharing

    kept = {path: record for path, record in session.lock.artifacts.items() if path in session.judge.expected}
    blobs = {path: blobs_of(record) for path, record in (kept | new).items()}
    pinned = {digest for pin in pins.values() for digest in pin["files"].values()}
    needed = set[str]().union(*blobs.values(), pinned if session.options.upload_all else ())
    lacking = sharing.secure(session.store, remote, needed, also_pinned=pinned)
    unpullable = sorted(path for path in blobs if not lacking.isdisjoint(blobs[path]))
    new_unpullable = [path for path in unpullable if path in new]
    if not remote.read_only and (remote.trouble or new_unpullable):
        cause = remote.trouble or f"the remote has no sound copy of {words.few(new_unpullable)}, and nor has the cache"
        gone = lacking.intersection(digest for path in new_unpullable for digest in blobs[path]) - session.store.lost
        if gone and not remote.trouble:
            session.store.lost |= gone
            raise Lost(cause)
        raise Error(f"{cause}\nNothing could be pulled, so {session.lock_path.name} was not written")
    return unpullable


def _unpullable_notes(session: Session, unpullable: list[str]) -> list[str]:
    remote = session.store.remote
    if not remote:
        return ["no remote is set, so no other machine can pull them: add --remote URL"]
    if not unpullable:
        return []
    fix = (
        "it is read-only here, so lock where it can be written"
        if remote.read_only
        else "lock again where they were built"
    )
    return [f"warning: {words.few(unpullable)} can't be pulled, as {urls.public(remote.url)} has no sound copy: {fix}"]
