"""`make`: plan the goals, run what is stale, and publish."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from enginebuild.commands.publish import Publisher
from enginebuild.common import urls, words
from enginebuild.common.tuples import NamedTuple
from enginebuild.core import task
from enginebuild.core.report import Report, Status
from enginebuild.errors import Error, UsageError
from enginebuild.plan import goals
from enginebuild.plan.machine import Builder
from enginebuild.store import files
from enginebuild.store.local import Lost

if TYPE_CHECKING:
    from enginebuild.commands.session import Session
    from enginebuild.core.step import Name
    from enginebuild.outputs.artifact import Artifact
    from enginebuild.plan.planner import Output
    from enginebuild.store.remotes.remote import Remote
    from enginebuild.store.result import Result

LAST_BUILD = "last.json"
"""In the output folder's private one: the steps of the last build that ran any, for the report."""
_MOST_ROUNDS = 5


class Outcome(NamedTuple):
    """What a command that makes or restores artifacts came to."""

    reports: list[Report]
    artifacts: list[Artifact]
    notes: Sequence[str] = ()
    """Lines for the user that belong to no step."""

    @property
    def ok(self) -> bool:
        return all(report.status != "failed" for report in self.reports)

    def having(self, *statuses: Status) -> list[Report]:
        return [report for report in self.reports if report.status in statuses]

    def to_json(self) -> dict[str, object]:
        return {"version": 1, "ok": self.ok, "steps": [report.to_json() for report in self.reports]}


class Interrupted(KeyboardInterrupt):
    """A build was stopped by Ctrl-C or SIGTERM. What had been made by then is published."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__()
        self.outcome = outcome


class Make:
    """One build of a session's goals. With the option `dry_run`, it only works out what a build would do."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.options = session.options
        engines = goals.select(session.spec, self.options.goals, self.options.targets)
        _refuse_artifacts_as_sources(session)
        if not self.options.dry_run:
            session.folder.require_own_manifest()
            session.connect()
            session.join_cluster()
        self.planner = session.planner()
        self.scheduler = session.scheduler(self.options.dry_run)
        self.outputs = self._outputs(engines)
        self.tasks = task.ordered(output.task for output in self.outputs)
        self.publisher = Publisher(session, self.planner, self.scheduler, self.outputs)

    def run(self) -> Outcome:
        session = self.session
        if session.store.remote and not self.options.dry_run:
            from enginebuild.store import timing_sharing

            gpus = [card.identity for card in session.machine.gpus]
            timing_sharing.pull_timing(session.store, session.store.remote, gpus)
        if not self.options.start:
            models = (session.spec.models[output.name.model] for output in self.outputs)
            session.cache.observer.prefetch(model.file["url"] for model in models if model.file)
        artifacts = self._run_and_publish()
        self._fail_if_no_engine_is_left()
        self._warn_of_slow_engines(artifacts)
        outcome = Outcome(self._reports(), artifacts)
        if not self.options.dry_run:
            self._remember(outcome)
            self._share()
        return outcome._replace(notes=self._notes())

    def _run_and_publish(self) -> list[Artifact]:
        """One round is the rule. Another follows if a blob was lost, or if a model reads what has just been placed."""
        for rounds_left in reversed(range(_MOST_ROUNDS)):
            try:
                self.scheduler.run(self.tasks)
            except KeyboardInterrupt:
                self.session.cache.close()
                artifacts = self.publisher.run()
                raise Interrupted(Outcome(self._reports(), artifacts, self._notes())) from None
            try:
                artifacts = self.publisher.run()
            except Lost:  # the store has noted which blob, so its step now misses
                if not rounds_left:
                    raise
                continue
            if not self.publisher.read_back:
                return artifacts
            self.session.cache.observer.forget()
        path = self.session.shown(self.publisher.read_back[0])
        raise Error(f"the code of a model reads {path}, which every build then changes: have it read a copy")

    def _fail_if_no_engine_is_left(self) -> None:
        """`--skip-unavailable` must leave an engine. Whether one of `best` is available shows only during the build."""
        abandoned = self.scheduler.abandoned
        engines = [output for output in self.outputs if output.name.kind == "engine"]
        if not abandoned or any(abandoned.keys().isdisjoint(task.ordered([each.task])) for each in engines):
            return
        for gave_up, reasons in abandoned.items():
            report = self.scheduler.reports[gave_up.name.id]
            report.status = "failed"
            report.error = reasons[0]
            self.scheduler.listener.finished(report)

    def _warn_of_slow_engines(self, artifacts: list[Artifact]) -> None:
        timed = [made for made in artifacts if made.kind == "engine" and made.details["verified"]]
        if not timed or self.options.dry_run or not self.options.warn_of_speed:
            return
        from enginebuild.outputs import speed

        entries = self.session.folder.entries
        for made in timed:
            if warning := speed.no_faster_than_fp16(entries[made.path], entries):
                self.scheduler.reports[made.name.id].warnings.append(warning)
                self.session.listener.warn(f"{made.name.id}: {warning}")

    def _outputs(self, names: list[Name]) -> list[Output]:
        if self.options.until:
            return list({graph.path: graph for graph in map(self.planner.graph, names)}.values())
        engines = [self.planner.engine(name) for name in names]
        able = [engine for engine in engines if not engine.unavailable]
        if not self.options.skip_unavailable or not able:
            return self.planner.outputs(engines)
        for engine in engines:
            if engine.unavailable:
                report = Report(engine.name, "skipped", [str(engine.unavailable)], path=self.session.shown(engine.path))
                self.scheduler.reports[engine.name.id] = report
        return self.planner.outputs(able)

    def _reports(self) -> list[Report]:
        """In the order of the tasks. A step that has no task of its own follows the task that took it."""
        for output in self.outputs:
            self.scheduler.reports[output.name.id].path = self.session.shown(output.path)
        order = {each.name.id: index for index, each in enumerate(self.tasks)}
        for step_id, taker in self.scheduler.task_of.items():
            order.setdefault(step_id, order[taker.name.id])
        return sorted(self.scheduler.reports.values(), key=lambda report: order.get(report.name.id, len(order)))

    def _notes(self) -> list[str]:
        notes = list(self.publisher.notes)
        reports = self.scheduler.reports.values()
        busy_targets = {report.name.target for report in reports if report.status in ("built", "restored")}
        builders = {name: each for name, each in self.planner.builders.items() if isinstance(each, Builder)}
        for name, builder in builders.items():
            if name in busy_targets and self.session.spec.targets[name].builder == "auto":
                gpus = builder.gpu if builder.capabilities else "any RTX GPU from Ampere on (portable)"
                notes.append(f"target {name}: builder auto is {builder.name} {builder.version}, for {gpus}")
        if 0 < len(builders) < len(self.planner.builders) and not self.options.skip_unavailable:
            notes.append("--skip-unavailable builds just the targets that this machine can")
        remote = self.session.store.remote
        if remote and remote.sent:
            notes.append(f"uploaded {words.counted(len(remote.sent), 'file')} to {urls.public(remote.url)}")
        return notes

    def _remember(self, outcome: Outcome) -> None:
        """Keep how long steps took, for the scheduler and the report."""
        if not outcome.having("built", "failed"):
            return
        from enginebuild.store import timing

        taken = self.scheduler.taken
        built = (report.name.id for report in outcome.having("built"))
        seconds = {step_id: taken[step_id].result.seconds for step_id in built if step_id in taken}
        timing.record_durations(self.session.store.folder, self.session.gpu_identity, seconds)
        steps = [{**report.to_json(), "started": report.started} for report in outcome.reports]
        files.write(self.session.folder.private / LAST_BUILD, json.dumps({"version": 1, "steps": steps}).encode())

    def _share(self) -> None:
        """Upload the results and the timing data to the remote, if there is one."""
        store = self.session.store
        if not store.remote:
            return
        from enginebuild.store import timing_sharing

        if not self.results():
            return  # it has only read, so it does not create a folder whose name was mistyped
        self.upload_results(store.remote)
        timing_sharing.push_timing(store, store.remote)

    def results(self) -> list[tuple[str, Result[Any]]]:
        """Each step's key and result, but for those that came from the lock file."""
        return [(each.keyed.key, each.result) for each in self.scheduler.taken.values() if not each.keyed.step.given]

    def upload_results(self, remote: Remote) -> None:
        from enginebuild.store import sharing

        sharing.push_results(self.session.store, remote, self.results())


def _refuse_artifacts_as_sources(session: Session) -> None:
    """A source at an artifact's path would be overwritten, or would be built from before it is up to date."""
    spec = session.spec
    readers = {file["url"]: model.name for model in spec.models.values() if (file := model.file)}
    for url, reader in readers.items():
        source = os.path.realpath(spec.root / url)
        name = os.path.basename(source)
        model = spec.models.get(name.partition(".")[0])
        if not model or name not in {f"{model.name}.{precision}.onnx" for precision in model.precisions}:
            continue
        if os.path.realpath(spec.output / model.name / name) == source:
            raise UsageError(
                f"{url} is the source of the model {reader}, and also where the graph of {model.name} is published. "
                "Set another `output`, or copy the file elsewhere and name that"
            )
