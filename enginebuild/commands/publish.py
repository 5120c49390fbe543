"""Bring the output folder into line with a build: what to place, to mark as out of date, and to remove.

A build can take hours, and the spec or an input may change meanwhile. Another build may even have published newer
artifacts. So with the folder locked, the judge looks at everything again, and only what is still current is placed.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from enginebuild.core import task
from enginebuild.core.report import Report
from enginebuild.errors import MissingInput, Unavailable, UsageError
from enginebuild.outputs import artifact
from enginebuild.outputs.folder import Change, Left
from enginebuild.plan import goals
from enginebuild.plan.planner import Planner

if TYPE_CHECKING:
    from enginebuild.commands.session import Session
    from enginebuild.core.scheduler import Scheduler
    from enginebuild.outputs.artifact import Artifact
    from enginebuild.outputs.formats import Provenance, Record
    from enginebuild.outputs.judge import Cause, Judge
    from enginebuild.plan.planner import Output


class Publisher:
    """Publishes what a scheduler has made of some outputs. In a dry run, it says in the reports what would change."""

    def __init__(self, session: Session, planner: Planner, scheduler: Scheduler, outputs: list[Output]) -> None:
        self._session = session
        self._folder = session.folder
        self._planner = planner
        self._scheduler = scheduler
        self._outputs = outputs
        self._expected = artifact.expected(session.spec)
        self.notes: list[str] = []
        """What the user should know of files that were removed, kept or copied."""
        self.read_back: list[str] = []
        """The files that the last `run` changed, and that the code behind one of the outputs reads."""

    def run(self) -> list[Artifact]:
        """Returns the artifacts that are, or in a dry run would be, published."""
        scheduler = self._scheduler
        self.read_back = []
        self._made = {
            output.path: (output, output.artifact(scheduler.value(output.task)))
            for output in self._outputs
            if scheduler.is_done(output.task)
        }
        artifacts = [made for _, made in self._made.values()]
        self._session.store.digests.recall(self._folder.path)
        changed = [made for made in artifacts if self._report_difference(made)]
        if self._session.options.dry_run:
            self._report_other_changes()
            return artifacts
        if not changed and not self._has_other_work():
            return artifacts  # the keys of their steps have just been held against the spec and the inputs
        with self._folder.locked():
            try:
                return self._publish()
            finally:
                self._session.journal.save()

    def _has_other_work(self) -> bool:
        if self._session.journal.changed or (self._is_complete and self._folder.departed(self._expected)):
            return True
        others = self._folder.vouched_for(besides=self._made)
        failed = self._failed()
        return any(path in failed or self._session.judge.published(path, self._folder) for path in others)

    @property
    def _is_complete(self) -> bool:
        """Whether every goal was made. If not, what has left the spec is kept: it may be all there is to serve."""
        return len(self._made) == len(self._outputs)

    def _publish(self) -> list[Artifact]:
        from enginebuild.commands.provenance import Provenances

        session = self._session
        now = session.judge_now()
        provenances = Provenances(session, self._planner, self._scheduler)
        provenance = {path: provenances.of(output, made) for path, (output, made) in self._made.items()}
        current = self._still_current(now, [made for _, made in self._made.values()], provenance)
        if len(current) < len(self._made):
            session.journal.give_way()
        placed = {made.path for made in current}
        provenance = {path: each for path, each in provenance.items() if path in placed and self._is_made_here(path)}
        departed = self._removable(self._folder.departed(now.expected), current)
        touched = [path for made in current for path in self._folder.misplaced(made.files)]
        for made in current:
            self._warn_of_other_owner(made)

        # What is about to be replaced is judged too, as replacing it may fail.
        unchanged = {made.path for made in current if self._is_published(made)}
        failed = self._failed()
        listed = self._folder.vouched_for(besides=unchanged)
        stale = [path for path in listed if path in failed or now.published(path, self._folder)]
        renewed = self._renewed(now, [path for path in stale if path not in failed])
        change = Change(
            artifacts=current,
            provenance=provenance | renewed,
            outdated=[path for path in stale if path not in renewed],
            departed=departed,
            inputs=protected_inputs(session, now, departed, provenance.values()),
        )
        self.notes += left_notes(session, self._folder.apply(change), departed)

        # Another artifact may have been made from a file that has just changed, or its code may read one.
        self.read_back = self._reads_any(provenance.values(), touched)
        affected = self._folder.vouched_for(besides=() if self.read_back else placed)
        if touched and affected:
            after = session.judge_now()
            self._folder.mark_outdated([path for path in affected if after.published(path, self._folder)])
        return current

    def _removable(self, departed: list[str], current: list[Artifact]) -> list[str]:
        """After a failure, only an old version of a Triton model goes: it would be served with the new config."""
        if len(current) == len(self._outputs):
            return departed
        triton_folders = {artifact.folder_of(made.path) for made in current if made.name.kind == "package"}
        return [path for path in departed if artifact.folder_of(path) in triton_folders]

    def _still_current(
        self, now: Judge, artifacts: list[Artifact], provenance: dict[str, Provenance]
    ) -> list[Artifact]:
        """Those of the new artifacts that nothing has outdated during the build. Each of the rest is a failure."""
        current = []
        for made, causes in zip(artifacts, self._causes(now, artifacts, provenance), strict=True):
            if not causes:
                current.append(made)
                continue
            report = self._scheduler.reports[made.name.id]
            report.status = "failed"
            report.error = f"during the build, {causes[0].text}. What is out of date was not published: build again"
            report.log = None
            self._session.listener.finished(report)
        return current

    def _causes(self, judge: Judge, artifacts: list[Artifact], provenance: dict[str, Provenance]) -> list[list[Cause]]:
        """For each artifact that is not yet published, why it is not current."""
        from enginebuild.outputs.judge import FROM_ONNX

        made_here = [made for made in artifacts if self._is_made_here(made.path)]
        records: dict[str, Record] = {
            made.path: {**provenance[made.path], "manifest": made.entry(0)} for made in made_here
        }
        known = judge.over_lock(records)
        return [
            judge.causes(made.path, known, FROM_ONNX)
            if made.path in records
            else judge.as_locked(made.path, made.files)
            for made in artifacts
        ]

    def _is_made_here(self, path: str) -> bool:
        """Under `--from onnx`, graphs are not: they come from the lock file."""
        return not self._session.options.start or self._expected[path].target is not None

    def _failed(self) -> set[str]:
        """The published artifacts that a step has just failed for, with those that were made from them.

        Their records may well hold: a check can fail what an earlier build published unchecked. A lack of tools or
        inputs says nothing against an artifact, so that is left to the judge.
        """
        errors = self._scheduler.errors
        real = {step_id for step_id, error in errors.items() if not isinstance(error, Unavailable | MissingInput)}
        if not real:
            return set()
        unmade = (output for output in self._outputs if output.path not in self._made)
        failed = {output.path for output in unmade if any(each.name.id in real for each in task.ordered([output.task]))}
        entries = self._folder.entries.items()
        return failed | {path for path, entry in entries if not failed.isdisjoint(artifact.made_from(entry))}

    def _renewed(self, now: Judge, paths: list[str]) -> dict[str, Provenance]:
        """New records for those artifacts outside the goals that the cache shows to be the same after a change.

        That is usual after an edit of code that several precisions share, and which leaves the graph as it was.
        """
        from enginebuild.commands.provenance import Provenances

        session = self._session
        in_goals = {output.path for output in self._outputs}
        names = {self._expected[path] for path in paths if path in self._expected and path not in in_goals}
        if not names or session.options.start:
            return {}
        planner = Planner(session.spec, session.machine, session, check=False)
        planner.builders = dict(self._planner.builders)
        engines = [planner.engine(name) for name in names if name.target]
        outputs = [each for each in (*planner.outputs(engines), *map(planner.graph, names)) if each.path in paths]
        session.journal.save()  # so that the dry run sees what this build has made
        look = session.scheduler(dry=True)
        force = session.cache.force
        session.cache.force = False
        try:
            look.run(task.ordered(output.task for output in outputs))
        except UsageError:
            return {}
        finally:
            session.cache.force = force
        provenances = Provenances(session, planner, look)
        made = [(output, output.artifact(look.value(output.task))) for output in outputs if look.is_done(output.task)]
        same = [(output, each) for output, each in made if self._is_published(each)]
        found = {output.path: provenances.of(output, each) for output, each in same}
        causes = self._causes(now, [each for _, each in same], found)
        return {each.path: found[each.path] for (_, each), stale in zip(same, causes, strict=True) if not stale}

    def _is_published(self, made: Artifact) -> bool:
        return self._folder.is_listed(made) and not self._folder.misplaced(made.files)

    def _reads_any(self, provenances: Iterable[Provenance], paths: list[str]) -> list[str]:
        """Those of `paths` in the output folder that are among the inputs."""
        read = {os.path.realpath(self._session.spec.root / file) for file in _input_files(provenances)}
        return [path for path in paths if os.path.realpath(self._folder.path / path) in read]

    def _warn_of_other_owner(self, made: Artifact) -> None:
        other = self._folder.other_owner(made.path)
        if other and self._folder.misplaced(made.files):
            what = f"what {Path(other).name} built in {self._session.shown(made.name.model)}"
            self._session.listener.warn(f"this replaces {what}: give one of the two specs another `output`")

    def _report_difference(self, made: Artifact) -> bool:
        """Whether publishing `made` changes anything. If its step was fresh, its report now says so."""
        misplaced = self._folder.misplaced(made.files)
        if not misplaced and self._folder.is_listed(made):
            return False
        report = self._scheduler.reports[made.name.id]
        is_dry = self._session.options.dry_run
        entry = self._folder.entries.get(made.path)
        if report.status == "fresh" and misplaced:
            listed = artifact.files_of(entry) if entry else {}
            for path, digest in misplaced.items():
                state = "was edited" if listed.get(path) == made.files[path] else "is out of date"
                report.reasons.append(f"{self._session.shown(path)} {state if digest else 'is missing'}")
            report.status = "stale" if is_dry else "restored"
            if not is_dry or all(map(self._session.store.has_locally, made.files.values())):
                report.source = "the cache"
            self._scheduler.listener.finished(report)
        elif report.status == "fresh" and is_dry:
            report.status = "stale"
            report.reasons = [
                "its entry in the manifest is out of date" if entry else "it is missing from the manifest"
            ]
        return True

    def _report_other_changes(self) -> None:
        """For a dry run: what a build would remove, and which goals that it skips it would mark as out of date."""
        session = self._session
        changes = {}
        for path in self._folder.departed(self._expected):
            changes[path] = [departure(session, path)]
        if session.options.skip_unavailable and not session.options.until:
            chosen = {name.goal for name in goals.select(session.spec, session.options.goals, session.options.targets)}
            chosen |= {goal.rpartition(":")[0] for goal in chosen}
            for path in self._folder.vouched_for(besides={*changes, *(output.path for output in self._outputs)}):
                if self._expected[path].goal in chosen and (causes := session.judge.published(path, self._folder)):
                    changes[path] = [f"{cause.text}, and it can't be built here" for cause in causes]
        for path, reasons in changes.items():
            name = artifact.name_of(self._folder.entries[path])
            report = self._scheduler.reports.setdefault(name.id, Report(name, path=session.shown(path)))
            if report.status != "failed":
                report.reasons = [*report.reasons, *reasons] if report.status == "stale" else reasons
                report.status = "stale"


def protected_inputs(session: Session, judge: Judge, departed: list[str], new: Iterable[Provenance] = ()) -> set[str]:
    """The files that no change of the output folder may touch, from the spec's folder.

    Those are all that the spec names; and a file that has left the spec, if the code of a model still reads it.
    """
    folder = session.folder
    found = judge.checkout.declared_inputs()
    leaving = [path for path in departed if path not in judge.expected and folder.entries[path]["kind"] != "triton"]
    if leaving:
        files = {
            os.path.realpath(folder.path / file) for path in leaving for file in artifact.files_of(folder.entries[path])
        }
        staying = [record for path, record in folder.records.items() if path in judge.expected]
        found |= {
            file for file in _input_files([*new, *staying]) if os.path.realpath(session.spec.root / file) in files
        }
    return found


def departure(session: Session, path: str) -> str:
    """For a dry run: what is to become of an artifact that has left the spec."""
    entry = session.folder.entries[path]
    model = session.spec.models.get(entry["model"])
    settings = model.builds.get(str(entry["target"])) if model and entry["kind"] == "triton" else None
    if settings and settings.triton and "keep" in settings.triton:
        return f"{session.shown(path)} is no longer the current version"
    return f"{session.shown(path)} has left the spec, and is to be removed"


def left_notes(session: Session, left: Left, departed: Collection[str]) -> list[str]:
    """What became of the artifacts that left the spec, and of files that had been edited."""
    listed = {path for entry in session.folder.entries.values() for path in entry["beside"]}
    kept = {*left.edited, *left.inputs, *listed}
    return [
        *(f"removed {session.shown(path)}, which has left the spec" for path in departed if path not in kept),
        *(f"kept {session.shown(path)} as an earlier version" for path in departed if path in listed),
        *(f"left {session.shown(path)}, as it was edited" for path in left.edited),
        *(f"left {session.shown(path)}, as it is an input" for path in left.inputs),
        *(
            f"{session.shown(path)} had been edited; that version is now {copy}"
            for path, copy in left.edited_copies.items()
        ),
        *(
            f"{session.shown(path)} was not in the manifest, and Triton could have served it; it is now {copy}"
            for path, copy in left.unlisted_copies.items()
        ),
    ]


def _input_files(provenances: Iterable[Provenance]) -> set[str]:
    observations = {observation for each in provenances for observation in each["inputs"]}
    return {os.path.expanduser(each.removeprefix("file:")) for each in observations if each.startswith("file:")}
