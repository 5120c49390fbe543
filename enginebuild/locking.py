"""Write the lock file from a build, merge lock files, and restore what one pins."""

from pathlib import Path

from enginebuild import plan
from enginebuild.build import Make, Outcome
from enginebuild.core.step import Name, Report
from enginebuild.deploy import artifact, drift
from enginebuild.deploy.lock import Json, Lock, pin_value
from enginebuild.errors import Error, UsageError
from enginebuild.plan import Output, machine
from enginebuild.plan.engine import Engine
from enginebuild.plan.graph import Graph
from enginebuild.session import Session
from enginebuild.store import threads
from enginebuild.store.local import Lost


def update(session: Session) -> tuple[Outcome, Lock]:
    """Build the goals and record them. Other artifacts keep their records while they are in the spec."""
    make = Make(session)
    outcome, lock = make.run(), session.lock
    if not outcome.ok:
        return outcome, lock
    for output in make.outputs:
        if not (isinstance(output, Graph) and output.pinned):
            lock.artifacts[output.path] = _record(session, make, output, lock)
    if (remote := session.store.remote) and not remote.read_only and remote.trouble:
        raise Error(f"{remote.trouble}\nNothing could be pulled, so {lock.path.name} was not written")
    _tidy(session, lock)
    return outcome, lock


def _record(session: Session, make: Make, output: Output, lock: Lock) -> Json:
    scheduler, behind = make.scheduler, set(plan.ordered([output.task]))
    pinned = session.options.start and lock.artifacts[artifact.onnx_path(output.name.model, str(output.name.precision))]
    observed, tools, step = dict[str, str](), dict(pinned["tools"] if pinned else {}), None
    pins = dict(pinned["inputs"] if pinned else {})
    for slot, (keyed, result) in scheduler.used.items():
        step_id = slot.partition("#")[0]
        if scheduler.takers[step_id] not in behind:
            continue
        observed |= keyed.record["reads"] | result.trace
        tools |= keyed.record["tools"] if not step_id.startswith("verify:") else {}
        made = {"key": keyed.key, "files": result.files, "facts": result.facts}
        if keyed.step.cache == "pin":
            params = keyed.step.params
            source = params.get("url") or f"{params['repo']}@{params['revision']}"
            lock.pins[source], pins[f"pin:{source}"] = made, pin_value(made)
        elif isinstance(output, Engine) and step_id == output.name.id and result.files:
            step = made
    entry = {k: v for k, v in session.publisher.entries[output.path].items() if k not in ("spec", "up_to_date")}
    earlier = lock.artifacts.get(output.path, {}).get("manifest", {})
    if earlier.get("sha256") == entry["sha256"] and earlier.get("verified") and not entry["verified"]:
        entry |= {key: earlier[key] for key in ("verified", "verification", "beside")}  # a GPU has run this very file
    record = {
        "spec": drift.normalised(session.spec, output.name),
        "inputs": dict(sorted((pins | session.checkout.inputs(output.name, observed)).items())),
        "tools": dict(sorted(tools.items())),
        "manifest": entry,
    }
    if isinstance(output, Graph):
        checked = scheduler.values[output.task]
        reference = checked.reference and {"files": checked.reference.files, "facts": checked.reference.facts}
        return record | {"adaptable": bool(checked.prepared.result.facts.get("adaptable")), "reference": reference}
    return record | ({"step": step} if step else {})


def merge(session: Session, paths: list[Path]) -> Lock:
    """Join other runners' files to this one. Of two records, the one that fits this checkout wins; then the newer."""
    lock, expected = session.lock, artifact.expected(session.spec)
    if missing := [path for path in paths if not path.is_file()]:
        raise UsageError(f"{missing[0]} does not exist")
    others, old_pins = [Lock.read(path) for path in paths], dict(lock.pins)
    for source in {source for other in others for source in other.pins}:
        moved = {
            pin_value(o.pins[source]): o.pins[source]
            for o in others
            if o.pins.get(source) not in (None, old_pins.get(source))
        }
        if len(moved) > 1:
            raise Error(
                f"the files pin {source} differently ({', '.join(moved)}): pin it once, then build from that lock"
            )
        if moved:
            lock.pins[source] = moved.popitem()[1]
    for path in expected.keys() & {path for other in others for path in other.artifacts}:
        old = lock.artifacts.get(path)

        def rank(record: Json, path: str = path, old: Json | None = old) -> tuple[bool, bool, bool]:
            drifted = session.checkout.drift(Lock(lock.path, lock.pins, {path: record}), path, expected[path], True)
            return bool(drifted), not record["manifest"].get("verified"), record == old

        lock.artifacts[path] = min(
            (each.artifacts[path] for each in (*others, lock) if path in each.artifacts), key=rank
        )
    _tidy(session, lock)
    return lock


def _tidy(session: Session, lock: Lock) -> None:
    expected = artifact.expected(session.spec)
    lock.artifacts = {path: record for path, record in lock.artifacts.items() if path in expected}
    named = {name for record in lock.artifacts.values() for name in record["inputs"]}
    lock.pins = {source: pin for source, pin in lock.pins.items() if f"pin:{source}" in named}
    lock.write()


def wanted(session: Session, kinds: tuple[str, ...] = ("convert", "engine", "package")) -> dict[str, Name]:
    """The artifacts of the goals."""
    engines = plan.select(session.spec, session.options.goals, session.options.targets)
    chosen = {(name.model, name.precision, target) for name in engines for target in (name.target, None)}
    every = artifact.expected(session.spec).items()
    return {path: n for path, n in every if n.kind in kinds and (n.model, n.precision, n.target) in chosen}


def check(session: Session) -> dict[str, list[str]]:
    """Each artifact whose record no longer holds, and why."""
    lock = session.existing_lock()
    names = wanted(session, ("convert",)) if session.options.until else wanted(session)
    departed = lock.artifacts.keys() - artifact.expected(session.spec).keys()
    return session.checkout.drifts(lock, names) | {path: ["it has left the spec"] for path in sorted(departed)}


def restore(session: Session, names: dict[str, Name], partial: bool) -> Outcome:
    """Publish the pinned artifacts and run no step. Unless all can be had, nothing is placed."""
    lock, publisher, options = session.existing_lock(), session.publisher, session.options
    drifts = session.checkout.drifts(lock, names, partial)
    for path, other in _other_builders(session, lock, [path for path in names if path not in drifts]).items():
        if partial:
            session.listener.warn(f"{other}: its engines will not load under that version")
        else:
            drifts[path] = [other]
    if drifts:
        raise Error(f"{lock.path.name} no longer holds; `enginebuild lock` renews it:\n{drift.describe(drifts)}")
    artifacts = [lock.artifact(path) for path in names]
    if options.require_verified and (bad := [a.path for a in artifacts if a.details.get("verified") is False]):
        raise Error(f"{bad[0]} was never run on a GPU, and --require-verified was given")
    reports = [Report(made.name, "fresh", path=session.shown(made.path)) for made in artifacts]
    needed: dict[str, str] = {}
    for made, report in zip(artifacts, reports, strict=True):
        for path, fate in publisher.misplaced(made.files).items():
            needed[path], report.source = made.files[path], "the lock file"
            report.status = "stale" if options.dry_run else "restored"
            report.reasons.append(
                f"{session.shown(path)} {'is missing' if fate == 'is missing' else 'is not the pinned file'}"
            )
    if options.dry_run:
        return Outcome(reports, artifacts)
    threads.each(lambda path: _fetch(session, path, needed[path]), list(needed))
    departed = publisher.departed(artifact.expected(session.spec))
    others = {p: e for p, e in publisher.entries.items() if p not in names and p in lock.artifacts and e["up_to_date"]}
    outdated = [p for p, entry in others.items() if entry["sha256"] != lock.artifacts[p]["manifest"]["sha256"]]
    if needed or departed or outdated or not all(map(publisher.is_listed, artifacts)):
        with publisher.locked():
            publisher.publish(artifacts, outdated, departed)
    return Outcome(reports, artifacts)


def _fetch(session: Session, path: str, digest: str) -> None:
    try:
        session.store.need(digest)
    except Lost:
        remote = session.store.remote
        where = (remote.trouble or "the remote has no sound copy") if remote else "no remote is set (--remote URL)"
        raise Error(f"can't restore {session.shown(path)}: it is not in the cache, and {where}") from None


def _other_builders(session: Session, lock: Lock, paths: list[str]) -> dict[str, str]:
    """The pinned engines whose builder is installed here in another version."""
    found = {}
    for path in paths:
        entry = lock.artifacts[path]["manifest"]
        if entry["target"] and not session.spec.targets[entry["target"]].python:
            here = machine.installed(session.machine.python(), entry["builder"])
            if here not in (None, entry["builder_version"]):
                found[path] = f"the lock pins {entry['builder']} {entry['builder_version']}, and {here} is installed"
    return found


def make_locked(session: Session) -> Outcome:
    session.connect()
    names = wanted(session, ("convert",)) if session.options.until else wanted(session)
    return restore(session, names, partial=bool(session.options.start))
