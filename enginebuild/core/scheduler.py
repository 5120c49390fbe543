"""Drive tasks to their end. Cache hits are settled at once, and misses run side by side, longest path first.

Recipes run in the calling thread alone. Each running step has a thread, which waits on its worker.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from enginebuild.common.tuples import NamedTuple
from enginebuild.core import explaining
from enginebuild.core.cache import Cache, Keyed, Obtained
from enginebuild.core.journal import Journal, entry_id
from enginebuild.core.report import Listener, Report, Status, StepListener
from enginebuild.core.reporter import Reporter
from enginebuild.core.step import Name, Step
from enginebuild.core.task import Abandon, Recipe, Skip, Task, longest_paths
from enginebuild.core.trials import Trial, Trials
from enginebuild.errors import Crash, Error, StepError, UsageError
from enginebuild.store.local import Lost
from enginebuild.store.result import Result

if TYPE_CHECKING:
    from enginebuild.core.retries import Retry
    from enginebuild.core.run_queue import Queued, RunQueue

Value = TypeVar("Value")

Answer = Result[Any] | Error | None
"""What a recipe is sent or thrown for a step."""

_MAX_PASSES = 12


class Taken(NamedTuple):
    """A step that a task took, with its result."""

    task: Task[object]
    name: Name
    keyed: Keyed
    result: Result[Any]


class _Running:
    """A recipe that has begun, and the step that it is at. It is a task's own, or one of that task's trials."""

    keyed: Keyed
    report: Report
    entry_id: str
    """The step's place in the journal."""
    retries: list[Retry]
    """Those that the step has had."""

    def __init__(self, task: Task[object], recipe: Recipe[object], trial: Trial[_Running] | None = None) -> None:
        self.task = task
        self.recipe = recipe
        self.trial = trial
        self.steps: list[tuple[str, str]] = []
        """The id and the attempt of each step that it has come to."""

    def next_entry_id(self, step: Step[object]) -> str:
        step_id = (step.name or self.task.name).id
        return entry_id(step_id, self.steps.count((step_id, step.attempt)) + 1, step.attempt)


class Scheduler:
    """Runs a graph of tasks. In a dry run, a task stops at its first miss."""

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
        self.cache = cache
        self.journal = journal
        self.listener = listener
        self.keep_going = keep_going
        self.dry = dry
        self._reporter = Reporter(cache, journal, listener, dry)
        self.reports = self._reporter.reports
        self.errors = self._reporter.errors
        self.taken: dict[str, Taken] = {}
        """Each step that has a result, by its place in the journal."""
        self.task_of: dict[str, Task[object]] = {}
        """The task that came to each step, by the step's id."""
        self._durations = durations
        self._values: dict[Task[object], Any] = {}
        self._jobs = jobs
        self._lost_a_blob = False

    def run(self, tasks: list[Task[object]]) -> None:
        """Run `tasks`, which are listed after their needs. If a blob is lost, the step that made it runs again."""
        for task in tasks:
            if task.blocked:
                self._reporter.fail(self._reporter.of(task.name), None, task.blocked)
        for _ in range(_MAX_PASSES):
            self._lost_a_blob = False
            self._pass(tasks)
            if not self._lost_a_blob:
                return
        raise Error("a file that the build needs keeps vanishing from the cache, or is not in the remote")

    def is_done(self, task: Task[object]) -> bool:
        return task in self._values

    def value(self, task: Task[Value]) -> Value:
        """What a task that is done came to."""
        value: Value = self._values[task]
        return value

    @cached_property
    def _queue(self) -> RunQueue[_Running, Obtained]:
        from enginebuild.core.run_queue import RunQueue

        return RunQueue(self._jobs)

    def _pass(self, tasks: list[Task[object]]) -> None:
        self._tasks = tasks
        self._values = {}
        self._priorities: dict[Task[object], float] = {}
        self._followers: dict[Task[object], list[Task[object]]] = {task: [] for task in tasks}
        for task in tasks:
            for need in task.needs:
                self._followers[need].append(task)
        self._unmet_needs = {task: len(task.needs) for task in tasks}
        self._ready = deque(task for task in tasks if not task.needs)
        self._stopped_at_miss: dict[Task[object], list[str]] = {}
        """In a dry run, the reasons of the step that each task stopped at."""
        self.abandoned: dict[Task[object], list[str]] = {}
        """The tasks whose recipes raised Abandon, each with its reason."""
        self._waiting_for: dict[str, list[_Running]] = {}
        """By the key of each queued or running step, the other tasks that have come to the same step."""
        try:
            while True:
                while self._ready:
                    self._begin(self._ready.popleft())
                if not self._waiting_for:
                    break
                if self.keep_going or not self.errors:
                    self._queue.start(self._start)
                if not self._queue.running:
                    break
                self._on_ended(*self._queue.wait())
        finally:
            unfinished = [task for task in tasks if task not in self._values]
            explaining.mark_unfinished(
                unfinished, self._reporter.of, self._stopped_at_miss, self.abandoned, self.dry, self._lost_a_blob
            )

    def _begin(self, task: Task[object]) -> None:
        if self._reporter.of(task.name).status != "failed":
            recipe = task.recipe(*(self._values[need] for need in task.needs))
            self._resume(_Running(task, recipe), None)

    def _resume(self, running: _Running, answer: Answer) -> None:
        """Give a recipe its step's answer, and run it until it ends or comes to a step that must be waited for."""
        recipe = running.recipe
        try:
            while True:
                step = recipe.throw(answer) if isinstance(answer, Error) else recipe.send(answer)
                if isinstance(step, Trials):
                    for trial in step.begin(running):
                        self._resume(_Running(running.task, trial.recipe, trial), None)
                    return
                if step.is_peek:
                    answer = self.cache.find(self.cache.keyed(step), self.journal.last(running.next_entry_id(step)))
                    continue
                self._enter(running, step)
                is_settled, answer = self._look_up(running)
                if not is_settled:
                    return
        except StopIteration as stop:
            if running.trial:
                self._end_trial(running.trial, stop.value)
            else:
                self._finish(running, stop.value)
        except Abandon as reason:
            self.abandoned[running.task] = [str(reason)]
        except Skip as skip:
            report = self._reporter.of(running.task.name)
            report.status = "skipped"
            report.reasons = [str(skip)]
            self._finish(running, skip.value)
        except UsageError:
            raise
        except Lost:
            self._lost_a_blob = True
        except Error as error:
            if running.trial:
                self._end_trial(running.trial, error)
            else:
                last_step = running.keyed if running.steps else None
                self._reporter.fail(self._reporter.of(running.task.name), last_step, error)

    def _end_trial(self, trial: Trial[_Running], ending: object) -> None:
        if trial.end(ending):
            self._resume(trial.waiting, None)

    def _enter(self, running: _Running, step: Step[object]) -> None:
        running.report = self._reporter.of(step.name or running.task.name)
        running.keyed = self.cache.keyed(step)
        step_id = running.report.name.id
        running.entry_id = running.next_entry_id(step)
        running.steps.append((step_id, step.attempt))
        running.retries = []
        self.task_of[step_id] = running.task
        running.keyed.require_inputs()

    def _look_up(self, running: _Running, source: str = "the cache") -> tuple[bool, Answer]:
        """Whether a step is settled without waiting, and its result if so. If it is not, it is queued."""
        keyed = running.keyed
        report = running.report
        last = self.journal.last(running.entry_id)
        found = self.cache.find(keyed, last)
        if found and last and not report.reasons and keyed.has_key(last["key"]) and last["result"] == found.to_json():
            return True, self._settle(running, found, "fresh")
        if not found and keyed.step.cache == "only" and (self.dry or not self.cache.store.remote):
            return True, None
        self._reporter.not_fresh(report, keyed, last)
        if found:
            self._reporter.found_in(report, "the lock file" if found is self.cache.given(keyed) else source)
            return True, self._settle(running, found, "stale" if self.dry else "restored")
        if self.dry:
            report.status = "stale"
            self._stopped_at_miss[running.task] = report.reasons
        elif keyed.key in self._waiting_for:
            self._waiting_for[keyed.key].append(running)
        else:
            self._waiting_for[keyed.key] = []
            self._enqueue(running)
        return False, None

    def _enqueue(self, running: _Running, alone: bool = False) -> None:
        from enginebuild.core.run_queue import Queued

        step = running.keyed.step
        self._queue.add(
            Queued(running, self._priority(running.task), step.gpus, alone, bool(step.python.node), step.most_on_gpu)
        )

    def _start(self, queued: Queued[_Running]) -> Callable[[], Obtained]:
        keyed = queued.item.keyed
        report = queued.item.report
        runner = self.cache.runner  # made in this thread, so that there is only one
        if queued.alone:
            runner.pool.retire_idle()
            runner.pool.retire_warm()
        self._reporter.started(report, keyed)
        return lambda: self.cache.obtain(keyed, StepListener(self.listener, report))

    def _on_ended(self, running: _Running, ending: Obtained | BaseException) -> None:
        from enginebuild.core import retries

        self._reporter.stopped(running.report)
        step = running.keyed.step
        if retry := retries.after(ending, step, running.retries):
            self._retry(running, retry, str(ending))
            return
        if isinstance(ending, Crash):
            ending = retries.last_crash(ending, step)
        others = self._waiting_for.pop(running.keyed.key)
        if isinstance(ending, Obtained):
            self._on_obtained(running, ending, others)
        elif isinstance(ending, Lost):
            self._lost_a_blob = True
        elif isinstance(ending, Error | OSError):
            # A step may have failed only because of its deadline, which the others need not have.
            had_deadline = step.deadline is not None
            for each in (running,) if had_deadline else (running, *others):
                if answer := self._fail_step(each, ending):
                    self._resume(each, answer)
            if had_deadline:
                self._look_up_again(others, running.report.name)
        else:
            raise ending

    def _retry(self, running: _Running, retry: Retry, cause: str) -> None:
        running.retries.append(retry)
        report = running.report
        if retry == "from its key":
            self.listener.warn(f"{report.name.id}: {cause}, so it starts again")
            self.cache.observer.forget()
            self.cache.runner.pool.retire_warm()  # a warm process may have read the input before the edit
            self._look_up_again([running, *self._waiting_for.pop(running.keyed.key)], report.name)
        elif retry == "alone on the GPU":
            running.keyed.step.most_on_gpu = 1
            self._enqueue(running)
        else:
            self._reporter.warn(report, f"tried {retry} after a crash: {cause}")
            self._enqueue(running, alone=retry == "alone")

    def _on_obtained(self, running: _Running, obtained: Obtained, others: list[_Running]) -> None:
        report = running.report
        report.source = obtained.source
        if obtained.result is None:
            for each in (running, *others):
                self._resume(each, None)
            return
        self._resume(running, self._settle(running, obtained.result, "restored" if obtained.source else "built"))
        self._look_up_again(others, report.name)

    def _look_up_again(self, waiting: list[_Running], waited_for: Name) -> None:
        for running in waiting:
            running.keyed = self.cache.keyed(running.keyed.step)
            is_settled, answer = self._look_up(running, source=f"{waited_for.id}, which is the same step")
            if is_settled:
                self._resume(running, answer)

    def _settle(self, running: _Running, result: Result[Any], status: Status) -> Answer:
        """Note that a step has its result. If its facts say that it failed, the answer is an error."""
        keyed = running.keyed
        step = keyed.step
        report = running.report
        if not step.is_advice and not running.trial:
            self.taken[running.entry_id] = Taken(running.task, report.name, keyed, result)
        self._reporter.has_result(report, keyed, result, status)
        if status != "fresh" and not self.dry:
            self.journal.note_result(running.entry_id, keyed.key, keyed.record, result)
            self.journal.note_ended(report.name.id)  # in case an earlier build was stopped while it ran
        if status == "restored" and keyed.step.cache in ("record", "only") and result is not self.cache.given(keyed):
            self.cache.store.keep(keyed.key, result)  # so that gc counts it as used
        if step.failure and (failure := step.failure(result.facts)):
            return self._fail_step(running, StepError(failure))
        self._reporter.announce(report, status, step.setback(result.facts) if step.setback else None)
        return result

    def _finish(self, running: _Running, value: object) -> None:
        task = running.task
        self._values[task] = value
        report = self._reporter.of(task.name)
        for warning in task.warnings(value) if task.warnings else ():
            self._reporter.warn(report, warning)
        if self.journal.has_failures and not self.dry:
            for step_id in {task.name.id, *(step_id for step_id, _ in running.steps)} - self.errors.keys():
                self.journal.note_success(step_id)
        for follower in self._followers[running.task]:
            self._unmet_needs[follower] -= 1
            if not self._unmet_needs[follower]:
                self._ready.append(follower)

    def _fail_step(self, running: _Running, error: Exception) -> Error | None:
        """Note that a recipe's step has failed. Returns what to throw into it, or None if it is not to go on."""
        report = running.report
        if running.trial and (lost := running.trial.lose(report, error, self.listener)):
            report.log = self._reporter.log(running.keyed)
            return lost
        self._reporter.fail(report, running.keyed, error)
        if running.trial:  # what the trials came to would depend on the state of the machine
            self._reporter.fail(self._reporter.of(running.task.name), None, StepError(f"{report.name.id} failed"))
            return None
        return StepError(f"{report.name.id} failed")

    def _priority(self, task: Task[object]) -> float:
        self._priorities = self._priorities or longest_paths(self._tasks, self._durations())
        return self._priorities[task]
