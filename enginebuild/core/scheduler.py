"""Drive tasks to their end: hits are settled at once, and misses run side by side, longest path first.

Recipes run in this thread alone. A thread for each running step waits on its worker, and posts what came of it.
"""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from enginebuild.core import reasons
from enginebuild.core.cache import Cache, Edited, Keyed
from enginebuild.core.journal import Journal
from enginebuild.core.slots import Job, Slots
from enginebuild.core.step import Listener, Name, Recipe, Report, Skip, Status, Step, Task
from enginebuild.errors import Crash, Error, StepError, Unavailable, UsageError
from enginebuild.store.local import Lost
from enginebuild.store.result import Result

_MAX_EDITS = 2
_MAX_PASSES = 12


class Progress:
    """How far one task has come."""

    def __init__(self, task: Task, recipe: Recipe) -> None:
        self.task, self.recipe = task, recipe
        self.keyed: Keyed | None = None
        self.report: Report | None = None
        self.slot = ""
        """Its step's place in the journal: the id, and a count if the task takes that id again."""
        self.slots: list[str] = []
        self.crashes = self.edits = 0


class Scheduler:
    def __init__(
        self,
        cache: Cache,
        journal: Journal,
        listener: Listener,
        jobs: int = 1,
        keep_going: bool = False,
        dry: bool = False,
        durations: Callable[[], dict[str, float]] = dict,
    ) -> None:
        self.cache, self.journal, self.listener = cache, journal, listener
        self.keep_going, self.dry, self._durations = keep_going, dry, durations
        self.reports: dict[str, Report] = {}
        self.values: dict[Task, Any] = {}
        """What each task that came to its end returned."""
        self.used: dict[str, tuple[Keyed, Result]] = {}
        """By slot, each step that has a result."""
        self.takers: dict[str, Task] = {}
        """By id, the task that took each step."""
        self._slots: Slots[Progress] = Slots(jobs)
        self._causes: dict[int, list[str]] = {}
        self._failed = self._lost = False

    def run(self, tasks: list[Task]) -> None:
        """Run `tasks`, which are listed after their needs. Whatever made a lost blob is then run again."""
        for task in tasks:
            if task.blocked:
                self._fail(self._report(task.name), None, task.blocked)
        for _ in range(_MAX_PASSES):
            self._lost = False
            self._pass(tasks)
            if not self._lost:
                return
        raise Error("a file that the build needs keeps vanishing from the cache, or is not in the remote")

    def has_failed(self, task: Task) -> bool:
        return self._report(task.name).status == "failed"

    def _pass(self, tasks: list[Task]) -> None:
        self.values, self._tasks, self._priorities = {}, tasks, dict[Task, float]()
        self._followers: dict[Task, list[Task]] = {task: [] for task in tasks}
        self._unmet = {task: len(task.needs) for task in tasks}
        self._halted: dict[Task, list[str]] = {}
        self._sharing: dict[str, list[Progress]] = {}
        for task in tasks:
            for need in task.needs:
                self._followers[need].append(task)
        self._ready = deque(task for task in tasks if not task.needs)
        try:
            while True:
                while self._ready:
                    task = self._ready.popleft()
                    if not self.has_failed(task):
                        self._resume(Progress(task, task.recipe(*(self.values[need] for need in task.needs))), None)
                if self.keep_going or not self._failed:
                    self._slots.start(self._start)
                if not self._slots.running:
                    break
                self._landed(*self._slots.wait())
        finally:
            self._explain_the_rest()

    def _resume(self, progress: Progress, result: Result | Error | None) -> None:
        """Run a recipe on until it ends, or comes to a step that has to be waited for."""
        try:
            while True:
                recipe = progress.recipe
                self._enter(progress, recipe.throw(result) if isinstance(result, Error) else recipe.send(result))
                settled, result = self._look_up(progress)
                if not settled:
                    return
        except StopIteration as stop:
            self._finish(progress, stop.value)
        except Skip as skip:
            report = self._report(progress.task.name)
            report.status, report.reasons = "skipped", [str(skip)]
            self._finish(progress, skip.value)
        except UsageError:
            raise
        except Error as error:
            self._fail(self._report(progress.task.name), progress.keyed, error)

    def _enter(self, progress: Progress, step: Step) -> None:
        progress.report = self._report(step.name or progress.task.name)
        step_id = progress.report.name.id
        earlier = progress.slots and sum(slot.partition("#")[0] == step_id for slot in progress.slots)
        progress.slot = f"{step_id}#{earlier + 1}" if earlier else step_id
        progress.slots.append(progress.slot)
        self.takers[step_id] = progress.task
        progress.keyed, progress.crashes, progress.edits = self.cache.keyed(step), 0, 0
        progress.keyed.require_inputs()

    def _look_up(self, progress: Progress, source: str = "the cache") -> tuple[bool, Result | None]:
        keyed, report = progress.keyed, progress.report
        assert keyed and report
        last = self.journal.last(progress.slot)
        found = self.cache.find(keyed, last)
        if found and last and last["key"] == keyed.key and last["result"] == found.to_json() and not report.reasons:
            return True, self._settle(progress, found, "fresh")
        if not found and keyed.step.cache == "only" and (self.dry or not self.cache.store.remote):
            return True, None
        report.reasons = report.reasons or self._why(keyed, progress.slot)
        if found:
            report.source = report.source or ("the lock file" if found is self.cache.given(keyed) else source)
            return True, self._settle(progress, found, "stale" if self.dry else "restored")
        if self.dry:
            report.status, self._halted[progress.task] = "stale", report.reasons
        elif keyed.key in self._sharing:
            self._sharing[keyed.key].append(progress)
        else:
            self._sharing[keyed.key] = []
            self._queue(progress)
        return False, None

    def _queue(self, progress: Progress, alone: bool = False) -> None:
        assert progress.keyed
        step = progress.keyed.step
        self._slots.add(Job(progress, self._priority(progress.task), step.gpus, alone, away=bool(step.python.node)))

    def _start(self, progress: Progress, alone: bool) -> Callable[[], Any]:
        keyed, report, runner = progress.keyed, progress.report, self.cache.runner
        assert keyed and report
        if alone:
            runner.pool.retire_idle()
        report.started = time.time()
        if keyed.step.function and keyed.step.cache != "only":
            self.listener.started(report)
        return lambda: self.cache.obtain(keyed, lambda text: self.listener.phase(report, text))

    def _landed(self, progress: Progress, outcome: Any) -> None:
        keyed, report = progress.keyed, progress.report
        assert keyed and report and report.started
        report.seconds += time.time() - report.started
        self.listener.stopped(report)
        if isinstance(outcome, Crash) and not progress.crashes:
            progress.crashes += 1
            again = "alone" if outcome.memory else "once more"
            report.warnings.append(f"tried {again} after a crash: {outcome}")
            self.listener.warn(f"{report.name.id}: {report.warnings[-1]}")
            self._queue(progress, alone=outcome.memory)
            return
        if isinstance(outcome, Crash):
            advice = "It had no other step beside it, so it needs more memory." if outcome.memory else None
            outcome = StepError(f"{outcome}\n{advice or keyed.step.after_crash}".rstrip())
        sharers = self._sharing.pop(keyed.key)
        if isinstance(outcome, Edited) and progress.edits < _MAX_EDITS:
            progress.edits += 1
            self.listener.warn(f"{report.name.id}: {outcome}, so it starts again")
            self.cache.observer.forget()
            sharers.insert(0, progress)
        elif isinstance(outcome, Lost):
            self._lost = True
            return
        elif isinstance(outcome, Error | OSError):
            for each in (progress, *sharers):
                assert each.report
                self._fail(each.report, keyed, outcome)
                self._resume(each, StepError(f"{each.report.name.id} failed"))
            return
        elif isinstance(outcome, BaseException):
            raise outcome
        else:
            result, report.source = outcome
            self._resume(progress, result and self._settle(progress, result, "restored" if outcome[1] else "built"))
            if result is None:
                for each in sharers:
                    self._resume(each, None)
                return
        for each in sharers:
            assert each.keyed
            each.keyed = self.cache.keyed(each.keyed.step)
            settled, result = self._look_up(each, source=f"{report.name.id}, which is the same step")
            if settled:
                self._resume(each, result)

    def _settle(self, progress: Progress, result: Result, status: Status) -> Result:
        keyed, report = progress.keyed, progress.report
        assert keyed and report
        self.used[progress.slot] = keyed, result
        self._causes[id(result)] = report.reasons
        if status != "fresh":
            report.warnings = list(dict.fromkeys(report.warnings + result.warnings))
            report.log = str(log) if (log := self.cache.store.log(keyed.key)).exists() else None
            if not self.dry:
                self.journal.note(progress.slot, keyed.key, keyed.record, result)
        if status == "restored" and keyed.step.cache in ("record", "only") and result is not self.cache.given(keyed):
            self.cache.store.keep(keyed.key, result)
        if status == "built" or report.status not in ("built", "restored"):
            report.status = status
            if status != "fresh":
                self.listener.finished(report)
        return result

    def _finish(self, progress: Progress, value: Any) -> None:
        self.values[progress.task] = value
        if self.journal.has_failures and not self.dry:
            for slot in (progress.task.name.id, *progress.slots):
                self.journal.note_outcome(slot, None, None)
        for follower in self._followers[progress.task]:
            self._unmet[follower] -= 1
            if not self._unmet[follower]:
                self._ready.append(follower)

    def _fail(self, report: Report, keyed: Keyed | None, error: Exception) -> None:
        if report.status == "failed":
            return
        self._failed = True
        report.status, report.error = "failed", str(error)
        if isinstance(error, OSError):
            report.error = f"{error.strerror}: {error.filename or self.cache.store.folder}"
        if keyed and (log := self.cache.store.log(keyed.key)).exists():
            report.log = str(log)
        if not self.dry and not isinstance(error, Unavailable):
            self.journal.note_outcome(report.name.id, keyed.key if keyed else None, report.error)
        self.listener.finished(report)

    def _why(self, keyed: Keyed, slot: str) -> list[str]:
        step, last = keyed.step, self.journal.last(slot)
        if self.cache.force and step.cache == "record":
            return ["-B was given"]
        if last is None:
            return [step.cause]

        def upstream(name: str) -> list[str]:
            return self._causes.get(id(step.inputs.get(name)), [])

        found = reasons.differences(last["record"], keyed.record, step.aliases, upstream)
        for observation, old in last["result"]["trace"].items():
            if (new := self.cache.observer.value(observation, step.python)) != old:
                found.append(reasons.observed(observation, old, new))
        if not found and self.cache.given(keyed):
            return ["the lock file pins another result"]
        return list(dict.fromkeys(found)) or ["its result is missing from the cache, or damaged"]

    def _explain_the_rest(self) -> None:
        """Give a status and a reason to each task that was never reached, or never had its turn."""
        waiting: dict[Task, list[str]] = {}
        for task in self._tasks:
            if task in self.values:
                continue
            report = self._report(task.name)
            behind = [reason for need in task.needs for reason in waiting.get(need, ())]
            if report.status == "failed":
                waiting[task] = [f"{report.name.id} failed"]
                continue
            behind = list(dict.fromkeys(behind))
            if self.dry and not any(reason.endswith(" failed") for reason in behind):
                waiting[task] = behind or report.reasons or self._halted.get(task, [])
                report.status, report.reasons = ("skipped", [task.idle]) if task.idle else ("stale", waiting[task])
            elif not self._lost:
                waiting[task] = behind or ["the build stopped"]
                report.status, report.reasons = "skipped", waiting[task]

    def _report(self, name: Name) -> Report:
        if name.id not in self.reports:
            self.reports[name.id] = Report(name)
        return self.reports[name.id]

    def _priority(self, task: Task) -> float:
        """The seconds along the longest path from `task` to the end of the build."""
        if not self._priorities:
            durations = self._durations()
            for each in reversed(self._tasks):
                after = max((self._priorities[follower] for follower in self._followers[each]), default=0.0)
                self._priorities[each] = durations.get(each.name.id, each.cost) + after
        return self._priorities[task]
