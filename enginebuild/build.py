"""`make`: plan the goals, run what is stale, and publish."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from enginebuild import plan, urls, words
from enginebuild.core.scheduler import Scheduler
from enginebuild.core.step import Name, Report
from enginebuild.deploy import artifact
from enginebuild.deploy.artifact import Artifact
from enginebuild.errors import Unavailable, UsageError
from enginebuild.plan import Output, Planner
from enginebuild.plan.machine import Builder
from enginebuild.session import Session
from enginebuild.store import files
from enginebuild.store.local import Lost

LAST_BUILD = "last.json"
_PUBLISHING_TRIES = 5


class Outcome(NamedTuple):
    reports: list[Report]
    artifacts: list[Artifact]
    notes: Sequence[str] = ()

    @property
    def ok(self) -> bool:
        return all(report.status != "failed" for report in self.reports)

    def having(self, *statuses: str) -> list[Report]:
        return [report for report in self.reports if report.status in statuses]

    def to_json(self) -> dict[str, Any]:
        return {"version": 1, "ok": self.ok, "steps": [report.to_json() for report in self.reports]}


class Make:
    def __init__(self, session: Session) -> None:
        self.session, self.options = session, session.options
        if not self.options.dry_run:
            session.connect()
            session.join_cluster()
        self.planner: Planner = session.planner()
        self.scheduler: Scheduler = session.scheduler(self.options.dry_run)
        self.outputs = self._outputs(plan.select(session.spec, self.options.goals, self.options.targets))
        self.tasks = plan.ordered([output.task for output in self.outputs])
        self._expected = artifact.expected(session.spec)
        self._removed: list[str] = []

    def run(self) -> Outcome:
        if (remote := self.session.store.remote) and not self.options.dry_run:
            from enginebuild.store import sharing

            sharing.pull_timing(self.session.store, remote, [card.identity for card in self.session.machine.gpus])
        models = (self.session.spec.models[output.name.model] for output in self.outputs if not self.options.start)
        self.session.cache.observer.prefetch(model.file["url"] for model in models if model.file)
        for tries_left in reversed(range(_PUBLISHING_TRIES)):
            try:
                self.scheduler.run(self.tasks)
            except KeyboardInterrupt:
                self.session.cache.close()
                self._publish()
                raise
            try:
                artifacts = self._publish()
                break
            except Lost:  # the store has noted which blob, so its step now misses
                if not tries_left:
                    raise
        outcome = Outcome(self._reports(), artifacts)
        if not self.options.dry_run:
            self._remember(outcome)
        return outcome._replace(notes=self._notes())

    def _outputs(self, names: list[Name]) -> list[Output]:
        if self.options.until:
            return list({graph.path: graph for graph in map(self.planner.graph, names)}.values())
        engines = [self.planner.engine(name) for name in names]
        able = [engine for engine in engines if not isinstance(engine.where, Unavailable)]
        if self.options.skip_unavailable and able:
            for engine in (engine for engine in engines if isinstance(engine.where, Unavailable)):
                path = self.session.shown(engine.path)
                self.scheduler.reports[engine.name.id] = Report(engine.name, reasons=[str(engine.where)], path=path)
            engines = able
        return self.planner.outputs(engines)

    def _publish(self) -> list[Artifact]:
        session, publisher, values = self.session, self.session.publisher, self.scheduler.values
        artifacts = [output.artifact(values[output.task]) for output in self.outputs if output.task in values]
        changed = [made for made in artifacts if self._note_placing(made)]
        if self.options.dry_run:
            return artifacts
        for made in changed:
            if (other := publisher.other_owner(made.path)) and publisher.misplaced(made.files):
                fix = "give one of the two specs another `output`"
                session.listener.warn(
                    f"this replaces what {Path(other).name} built in {session.shown(made.name.model)}: {fix}"
                )
        unmade = [output for output in self.outputs if output.task not in values]
        left = publisher.departed(self._expected)
        # After a failure, what has left the spec may be all that there is in place of what failed.
        doubted = [output.path for output in unmade if not self._is_only_unavailable(output)] + left * bool(unmade)
        outdated = [
            path
            for path in doubted + self._outdated_elsewhere()
            if publisher.entries.get(path, {}).get("up_to_date") and not publisher.other_owner(path)
        ]
        if changed or outdated or (left and not unmade) or session.journal.changed:
            with publisher.locked():
                departed = [] if unmade else publisher.departed(self._expected)
                try:
                    publisher.publish(artifacts, outdated, departed, files.swap_in)
                finally:
                    session.journal.save()
            self._removed += departed
        return artifacts

    def _is_only_unavailable(self, output: Output) -> bool:
        """Whether this machine can't build it, and what it has is what the lock file pins."""
        tasks = plan.ordered([output.task])
        failed = [task for task in tasks if self.scheduler.reports[task.name.id].status == "failed"]
        return (
            bool(failed)
            and all(task.blocked for task in failed)
            and self.session.is_as_pinned(output.path, output.name)
        )

    def _note_placing(self, made: Artifact) -> bool:
        """Whether publishing `made` changes anything. If its step was fresh, that is news for its report."""
        publisher, report = self.session.publisher, self.scheduler.reports[made.name.id]
        misplaced = publisher.misplaced(made.files)
        if report.status == "fresh" and misplaced:
            entry = publisher.entries.get(made.path)
            ours = artifact.files_of(entry) if entry else {}
            dry, store = self.options.dry_run, self.session.store
            report.status = "stale" if dry else "restored"
            report.source = "the cache" if not dry or all(map(store.has_locally, made.files.values())) else None
            for path, fate in misplaced.items():
                fate = fate if ours.get(path) == made.files[path] or fate == "is missing" else "is out of date"
                report.reasons.append(f"{self.session.shown(path)} {fate}")
            self.scheduler.listener.finished(report)
        elif report.status == "fresh" and self.options.dry_run and made.path not in publisher.entries:
            report.status, report.reasons = "stale", ["it is missing from the manifest"]
        return bool(misplaced) or not publisher.is_listed(made)

    def _outdated_elsewhere(self) -> list[str]:
        """Published artifacts outside the goals whose inputs have changed: the manifest must not vouch for them."""
        entries, chosen = self.session.publisher.entries, {output.path for output in self.outputs}
        others = {p for p, entry in entries.items() if p not in chosen and p in self._expected and entry["up_to_date"]}
        if not others or self.options.start:
            return []
        session, names = self.session, {self._expected[path] for path in others}
        planner = Planner(session.spec, session.machine, session.recall, check=False)
        planner.builders = self.planner.builders
        engines = [planner.engine(name) for name in names if name.target]
        outputs = [*planner.outputs(engines), *map(planner.graph, names)]
        force, session.cache.force = session.cache.force, False
        look = session.scheduler(dry=True)
        tasks = plan.ordered([output.task for output in outputs])
        try:
            look.run(tasks)
        except UsageError:
            return list(others)
        finally:
            session.cache.force = force
        return [output.path for output in outputs if output.path in others and self._is_outdated(output, look)]

    def _is_outdated(self, output: Output, look: Scheduler) -> bool:
        entries = self.session.publisher.entries
        if output.task in look.values:
            return bool(output.artifact(look.values[output.task]).sha256 != entries[output.path]["sha256"])
        if not any(task.blocked for task in plan.ordered([output.task])):
            return True
        # This machine can't work out its key, but can tell whether the graph behind it is still the same.
        graph = artifact.onnx_path(output.name.model, str(output.name.precision))
        made = next((o for o in self.outputs if o.path == graph and o.task in self.scheduler.values), None)
        sha256 = made and made.artifact(self.scheduler.values[made.task]).sha256
        return bool(sha256 and sha256 != entries[output.path].get("onnx_sha256"))

    def _reports(self) -> list[Report]:
        for output in self.outputs:
            self.scheduler.reports[output.name.id].path = self.session.shown(output.path)
        order = {task.name.id: index for index, task in enumerate(self.tasks)}
        for slot, task in self.scheduler.takers.items():
            order.setdefault(slot, order[task.name.id])
        return sorted(self.scheduler.reports.values(), key=lambda report: order.get(report.name.id, len(order)))

    def _notes(self) -> list[str]:
        notes = [f"removed {self.session.shown(path)}, which has left the spec" for path in self._removed]
        for name, builder in self.planner.builders.items():
            ran = any(
                r.name.target == name and r.status in ("built", "restored") for r in self.scheduler.reports.values()
            )
            if ran and self.session.spec.targets[name].builder == "auto" and isinstance(builder, Builder):
                gpus = builder.gpu if builder.capabilities else "any RTX GPU from Ampere on (portable)"
                notes.append(f"target {name}: builder auto is {builder.name} {builder.version}, for {gpus}")
        able = {isinstance(builder, Builder) for builder in self.planner.builders.values()}
        if able == {True, False} and not self.options.skip_unavailable:
            notes.append("--skip-unavailable builds just the targets that this machine can")
        if (remote := self.session.store.remote) and remote.sent:
            notes.append(f"uploaded {words.counted(len(remote.sent), 'file')} to {urls.public(remote.url)}")
        return notes

    def _remember(self, outcome: Outcome) -> None:
        """Keep how long steps took, for the scheduler and the report, and share what was made."""
        session, used = self.session, self.scheduler.used
        if outcome.having("built", "failed"):
            from enginebuild.store import timing

            seconds = {r.name.id: used[r.name.id][1].seconds for r in outcome.having("built") if r.name.id in used}
            timing.record_durations(session.store.folder, session.gpu_identity, seconds)
            steps = [{**report.to_json(), "started": report.started} for report in outcome.reports]
            files.write(session.publisher.private / LAST_BUILD, json.dumps({"version": 1, "steps": steps}).encode())
        if session.store.remote:
            from enginebuild.store import sharing

            shared = [(keyed.key, result) for keyed, result in used.values() if not keyed.step.given]
            session.store.remote.push(shared, session.store)
            sharing.push_timing(session.store, session.store.remote)
