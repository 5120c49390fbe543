"""The scheduler, with the real cache, store and journal. The workers are fakes: Python functions in this process."""

import threading

import pytest

from enginebuild.core import toolchain
from enginebuild.core.cache import Cache
from enginebuild.core.discovery.observe import Observer
from enginebuild.core.journal import Journal
from enginebuild.core.report import Listener
from enginebuild.core.run_queue import Queued, RunQueue
from enginebuild.core.runner import Ran, Runner
from enginebuild.core.scheduler import Scheduler
from enginebuild.core.step import Name, Step
from enginebuild.core.task import Skip, Task, ordered
from enginebuild.errors import Crash, StepError, Unavailable
from enginebuild.store.local import Store
from enginebuild.store.result import Result

PYTHON = toolchain.own()


class Builds:
    """Runs tasks in one output folder, again and again. A step writes its `text` and its inputs to one file."""

    def __init__(self, folder, monkeypatch):
        self.root = folder
        self.store = Store(folder / "cache", pytest.fail)
        self.ran = []
        self.before = {}
        """By a step's text, what to do when it runs."""
        monkeypatch.setattr(Runner, "run", lambda runner, step, log, listener, reads: self._fake_worker(step))

    def run(self, *goals, force=False, **options):
        self.ran = []
        journal = Journal(self.root / "journal.json")
        cache = Cache(self.root, self.store, Observer(self.root, self.store, ()), force, False)
        scheduler = Scheduler(cache, journal, Listener(), **options)
        scheduler.run(ordered(goals))
        journal.save()
        return scheduler

    def _fake_worker(self, step):
        text = step.params["text"]
        inputs = [self.store.need(each.files["out"]).read_text() for each in step.inputs.values()]
        self.ran.append(text)
        self.before.get(text, lambda: None)()
        with self.store.scratch() as folder:
            (folder / "out").write_text(" ".join([*inputs, text]))
            return Ran(Result({"out": self.store.add(folder / "out")}, {}), {})


@pytest.fixture
def builds(tmp_path, monkeypatch):
    builds = Builds(tmp_path, monkeypatch)
    yield builds
    builds.store.close()


def step(text, *inputs, reads=(), **params):
    return Step("fake", 1, PYTHON, {}, {"text": text, **params}, dict(zip("abc", inputs, strict=False)), reads)


def task(name, *needs, text=None, reads=(), cost=1.0, **params):
    def recipe(*inputs):
        return step(text or name, *inputs, reads=reads, **params).result()

    return Task(Name("do", name), needs, recipe, cost)


def statuses(scheduler):
    return {report.name.model: report.status for report in scheduler.reports.values()}


def failing(*errors):
    """Raises each of the errors in turn, and then nothing."""
    left = list(errors)

    def fail():
        if left:
            raise left.pop(0)

    return fail


def test_a_task_runs_after_its_needs_and_only_once(builds):
    last = task("c", task("b", task("a")))
    assert builds.store.need(builds.run(last).value(last).files["out"]).read_text() == "a b c"
    assert builds.ran == ["a", "b", "c"]
    assert set(statuses(builds.run(last)).values()) == {"fresh"}
    assert builds.ran == []
    builds.run(last, force=True)
    assert builds.ran == ["a", "b", "c"]


def test_a_step_that_gives_the_same_file_stops_the_rebuild(builds):
    builds.run(task("b", task("a", unused=1)))
    again = builds.run(task("b", task("a", unused=2)))
    assert statuses(again) == {"a": "built", "b": "fresh"}
    assert again.reports["do:a"].reasons == ["unused: 1 -> 2"]


def test_a_reason_names_the_first_cause_and_a_revert_is_restored(builds):
    builds.run(task("b", task("a", text="one")))
    assert builds.run(task("b", task("a", text="two"))).reports["do:b"].reasons == ["text: one -> two"]
    assert statuses(builds.run(task("b", task("a", text="one")))) == {"a": "restored", "b": "restored"}


def test_two_tasks_that_come_to_one_step_share_its_run(builds):
    scheduler = builds.run(task("a", text="same"), task("b", text="same"), jobs=2)
    assert builds.ran == ["same"]
    assert scheduler.reports["do:b"].source == "do:a, which is the same step"


def test_the_longest_path_starts_first(builds):
    builds.run(task("short", cost=5), task("end", task("start", cost=1), cost=10))
    assert builds.ran == ["start", "end", "short"]


def test_steps_run_side_by_side_up_to_the_limit(builds):
    both_running = threading.Barrier(2, timeout=60)
    builds.before = {"a": both_running.wait, "b": both_running.wait}
    assert set(statuses(builds.run(task("a"), task("b"), jobs=2)).values()) == {"built"}


@pytest.mark.parametrize(("keep_going", "other"), [(False, "skipped"), (True, "built")])
def test_a_failure_skips_what_follows_and_is_not_cached(builds, keep_going, other):
    builds.before["a"] = failing(StepError("no"))
    goals = (task("b", task("a", cost=9)), task("other"))
    scheduler = builds.run(*goals, keep_going=keep_going)
    assert statuses(scheduler) == {"a": "failed", "b": "skipped", "other": other}
    assert scheduler.reports["do:b"].reasons == ["do:a failed"]
    assert scheduler.journal.failure("do:a")["error"] == "no"
    assert builds.run(*goals).journal.failure("do:a") is None


def test_a_recipe_can_take_another_step_after_a_failure(builds):
    def recipe():
        first = step("first")
        first.name = Name("try", "first")
        try:
            yield first
        except StepError:
            return (yield step("second"))

    builds.before["first"] = failing(StepError("no"))
    assert statuses(builds.run(Task(Name("do", "a"), (), recipe), keep_going=True)) == {"first": "failed", "a": "built"}


@pytest.mark.parametrize(("crashes", "status"), [(1, "built"), (2, "failed")])
def test_a_crash_is_tried_once_more(builds, crashes, status):
    builds.before["a"] = failing(*[Crash("segfault")] * crashes)
    report = builds.run(task("a")).reports["do:a"]
    assert (builds.ran, report.status) == (["a", "a"], status)
    assert report.warnings == ["tried once more after a crash: segfault"]


def test_an_input_that_is_edited_during_its_step_starts_it_again(builds):
    path = builds.root / "input"
    path.write_text("old")
    builds.before["a"] = lambda: path.read_text() == "old" and path.write_text("new")
    builds.run(task("a", reads=("file:input",)))
    assert builds.ran == ["a", "a"]
    path.write_text("old")  # the first run was never recorded
    assert statuses(builds.run(task("a", reads=("file:input",)), dry=True)) == {"a": "stale"}


def test_a_lost_blob_is_made_again(builds):
    first = task("a")
    builds.store.blob(builds.run(first).value(first).files["out"]).unlink()
    assert statuses(builds.run(task("b", first))) == {"a": "built", "b": "built"}


def test_a_dry_run_tells_a_failure_from_a_reason_that_ends_in_that_word(builds):
    builds.run(task("b", task("a", text="passed")))
    scheduler = builds.run(task("b", task("a", text="it failed")), task("d", task("c", reads=("file:no",))), dry=True)
    assert statuses(scheduler) == {"a": "stale", "b": "stale", "c": "failed", "d": "skipped"}
    assert builds.ran == []


def test_a_skipped_task_hands_on_its_value_and_a_blocked_one_fails_at_once(builds):
    def skipping():
        raise Skip("not here", (yield step("a")))

    assert statuses(builds.run(task("b", Task(Name("do", "a"), (), skipping)))) == {"a": "skipped", "b": "built"}
    blocked = task("d", task("c"))
    blocked.blocked = Unavailable("no GPU")
    assert statuses(builds.run(blocked)) == {"c": "skipped", "d": "failed"}
    assert builds.ran == []


def test_a_result_under_a_retired_parameter_is_found(builds):
    def recipe():
        current = step("a")
        current.retired_params = [{"retired": False}, {"retired": True}]
        return current.result()

    builds.run(task("a", retired=True))
    assert statuses(builds.run(Task(Name("do", "a"), (), recipe), Task(Name("do", "b"), (), recipe))) == {
        "a": "fresh",
        "b": "restored",
    }


@pytest.mark.parametrize(
    ("queued", "started"),
    [
        ([{"gpus": ("x",)}, {"gpus": ("x",)}, {}], [0, 2]),
        ([{"gpus": ("x",), "most_on_gpu": 2}, {"gpus": ("x",)}, {"gpus": ("x",), "most_on_gpu": 2}], [0, 2]),
        ([{}, {"alone": True}, {}], [1]),
        ([{}, {}, {}, {"on_cluster": True}], [3, 0, 1]),
    ],
)
def test_the_queue_starts_only_what_there_is_room_for(queued, started):
    queue = RunQueue(2)
    for index, needs in enumerate(queued):
        queue.add(Queued(index, -index, **{"gpus": (), "alone": False, "on_cluster": False} | needs))
    queue.start(lambda each: lambda: None)
    assert [each.item for each in queue.running] == started
