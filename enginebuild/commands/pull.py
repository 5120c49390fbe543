"""`pull` and `make --locked`: restore the artifacts that the lock file pins. No step runs."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from enginebuild.commands import unchecked
from enginebuild.commands.make import Outcome
from enginebuild.commands.publish import departure, left_notes, protected_inputs
from enginebuild.common import urls
from enginebuild.core.report import Report
from enginebuild.errors import Error
from enginebuild.outputs import artifact, judge
from enginebuild.outputs.artifact import Artifact
from enginebuild.outputs.folder import Change
from enginebuild.plan import goals
from enginebuild.store import threads
from enginebuild.store.local import Lost

if TYPE_CHECKING:
    from enginebuild.commands.session import Session

ENGINES = ("engine", "package")
"""The kinds of step whose artifacts a serving host needs."""
GRAPHS = ("convert",)


def wanted(session: Session, kinds: Collection[str] = ()) -> list[str]:
    """The paths of the goals' artifacts that steps of these kinds make. By default, all that `make` would."""
    kinds = kinds or (GRAPHS if session.options.until else GRAPHS + ENGINES)
    engines = goals.select(session.spec, session.options.goals, session.options.targets)
    chosen = {(name.model, name.precision, target) for name in engines for target in (name.target, None)}
    every = artifact.expected(session.spec).items()
    return [path for path, name in every if name.kind in kinds and (name.model, name.precision, name.target) in chosen]


def pull(session: Session, with_graphs: bool, for_gpu: str | None = None) -> Outcome:
    """For a serving host, where inputs may be absent. `for_gpu` is a GPU's name, or empty for this machine's."""
    paths = wanted(session, ENGINES + GRAPHS if with_graphs else ENGINES)
    if for_gpu is not None:
        from enginebuild.commands import for_gpu as choice

        paths = choice.suitable(session, paths, for_gpu)
    return _restore(session, paths, judge.SERVING)


def make_locked(session: Session) -> Outcome:
    return _restore(session, wanted(session), judge.SERVING if session.options.start else judge.RESTORING)


def pinned(session: Session, paths: list[str], standard: judge.Standard) -> list[Artifact]:
    """The lock file's artifacts at `paths`. Raises Error unless all are current, and are what the flags require."""
    session.existing_lock()
    artifacts = _current(session.judge, paths, standard)
    unverified = [made.path for made in artifacts if made.details.get("verified") is False]
    if session.options.require_verified and unverified:
        raise Error(f"{unverified[0]} was never run on a GPU, and --require-verified was given")
    unchecked.warn_or_fail(session, [session.lock.artifacts[path]["manifest"] for path in paths])
    return artifacts


def fetch(session: Session, needed: Mapping[str, str]) -> dict[str, Path]:
    """For each path of the output folder, a file with its digest. Raises Error if one can't be had."""
    found = threads.each(lambda path: _fetch(session, path, needed[path]), list(needed))
    return dict(zip(needed, found, strict=True))


def _restore(session: Session, paths: list[str], standard: judge.Standard) -> Outcome:
    """Unless every artifact is current and can be had, nothing is placed."""
    folder = session.folder
    artifacts = pinned(session, paths, standard)
    for causes in session.judge.locked(paths, standard - {"builder", "runtime"}).values():
        session.listener.warn(f"{causes[0].text}: its engines will not load under that version")
    reports = [_report(session, made) for made in artifacts]
    departed = folder.departed(session.judge.expected)
    if session.options.dry_run:
        for path in departed:
            reason = departure(session, path)
            reports.append(Report(artifact.name_of(folder.entries[path]), "stale", [reason], path=session.shown(path)))
        return Outcome(reports, artifacts)

    folder.refuse_obstacles(artifacts, session.judge.checkout.declared_inputs())
    session.connect(only_reads=True)
    needed = {path: made.files[path] for made in artifacts for path in folder.misplaced(made.files)}
    fetch(session, needed)
    is_listed = all(folder.is_listed(made) and made.path not in folder.records for made in artifacts)
    if is_listed and not needed and not departed and not session.judge.stale_published(folder, paths):
        return Outcome(reports, artifacts)
    with folder.locked():
        now = session.judge_now()  # a download takes time, and a newer release may have been pulled meanwhile
        if _current(now, paths, standard) != artifacts:
            raise Error(f"{session.lock_path.name} changed meanwhile, so nothing was placed: run this again")
        departed = folder.departed(now.expected)
        change = Change(
            artifacts=artifacts,
            outdated=now.stale_published(folder, paths),
            departed=departed,
            inputs=protected_inputs(session, now, departed),
            durable=True,
            single_copy=not session.options.locked,
        )
        left = folder.apply(change)
        folder.mark_outdated(now.stale_published(folder, paths))  # some may be made from what was replaced
    return Outcome(reports, artifacts, left_notes(session, left, departed))


def _current(current: judge.Judge, paths: list[str], standard: judge.Standard) -> list[Artifact]:
    """The lock file's artifacts at `paths`. Raises Error unless all are current."""
    if stale := current.locked(paths, standard):
        raise Error(judge.complaint(current.lock, stale))
    return [Artifact.from_entry(current.lock.artifacts[path]["manifest"]) for path in paths]


def _report(session: Session, made: Artifact) -> Report:
    report = Report(made.name, "fresh", path=session.shown(made.path))
    for path, digest in session.folder.misplaced(made.files).items():
        report.reasons.append(f"{session.shown(path)} {'is not the pinned file' if digest else 'is missing'}")
    if report.reasons:
        report.status = "stale" if session.options.dry_run else "restored"
        report.source = "the lock file"
    elif session.options.dry_run and not session.folder.is_listed(made):
        report.status = "stale"
        report.reasons.append("its entry in the manifest is out of date")
    return report


def _fetch(session: Session, path: str, digest: str) -> Path:
    try:
        return session.store.need(digest)
    except Lost:
        remote = session.store.remote
        where = "no remote is set (--remote URL)"
        if remote:
            fix = "check that address, and that `enginebuild lock` was given it"
            if remote.url.startswith("oci://"):
                fix = "check that the image was pushed from this lock file, with this goal. It has no ONNX files"
            where = remote.trouble or f"the remote {urls.public(remote.url)} has no sound copy: {fix}"
        raise Error(f"can't restore {session.shown(path)}: it is not in the cache, and {where}") from None
