"""Warm processes, with real workers and a warm-up that needs no library. tests/e2e/test_warm.py has those of torch."""

import os
import random
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from enginebuild.core import toolchain, warm
from enginebuild.core.report import Listener, Report, StepListener
from enginebuild.core.runner import Runner
from enginebuild.core.step import Name, Step
from enginebuild.errors import Crash, StepError
from enginebuild.store.local import Store
from tests.project import REPO, is_running, linux_only, wait_until

pytestmark = linux_only

SCRIPTED = """
import mmap, os, random, subprocess, sys, threading, time

def warm_up(job):
    with open("loads", "a") as loads:
        loads.write(".")
    state = {"loaded_in": os.getpid(), "warn": job.warn}
    exec(compile(job.params, __file__, "exec"), globals(), state)
    return state

def run(job):
    exec(job.params["code"], globals(), job.warmed)
    return {"answer": job.warmed.get("answer"), "pid": os.getpid(), "forked": job.warmed["loaded_in"] != os.getpid()}
"""


class Steps:
    """Runs steps whose warm-up and body are lines of Python. The two share their variables."""

    def __init__(self, root):
        self.root = root
        self.runner = Runner(root, Store(root.parent / "cache", print))
        own = toolchain.own()
        self._python = toolchain.Python(own.executable, own.version, own.platform, [str(root), *own.path])

    def run(self, warm_up="", code="", name="step", reads=None, timeout=None):
        step = Step("scripted", 1, self._python, {}, {"code": code}, {}, tuple(reads or ()))
        step.traced = step.isolated = True
        step.timeout = timeout
        step.warm_ups = [
            {"function": "scripted:warm_up", "params": warm_up, "traced": True, "owner": "m", "reads": ["env:A"]}
        ]
        listener = StepListener(Listener(), Report(Name(name, "")))
        return self.runner.run(step, self.root / f"{name}.log", listener, {"env:A": "1", **(reads or {})})

    def facts(self, *args, **options):
        return self.run(*args, **options).result.facts

    @property
    def loads(self):
        return len((self.root / "loads").read_text())


@pytest.fixture
def steps(tmp_path):
    root = tmp_path / "project"
    root.mkdir()
    (root / "scripted.py").write_text(SCRIPTED)
    made = Steps(root)
    yield made
    made.runner.pool.close()
    wait_until(lambda: not processes_in(root))


def processes_in(folder):
    pids = (int(name) for name in os.listdir("/proc") if name.isdigit())
    return [pid for pid in pids if is_running(pid) and working_folder(pid) == str(folder)]


def working_folder(pid):
    try:
        return os.readlink(f"/proc/{pid}/cwd")
    except OSError:
        return None


def test_steps_that_start_together_warm_up_once(steps):
    with ThreadPoolExecutor(4) as threads:
        facts = list(threads.map(lambda n: steps.facts("time.sleep(0.2)", name=f"step{n}"), range(4)))
    assert steps.loads == 1
    assert sorted(each["forked"] for each in facts) == [False, True, True, True]


def test_what_a_step_changes_reaches_no_other(steps):
    code = "answer = [seen[:], os.environ.get('LEAK')]; seen.append(1); os.environ['LEAK'] = '1'"
    assert [steps.facts("seen = []", code)["answer"] for _ in range(3)] == [[[], None]] * 3


def test_a_fork_draws_the_same_random_numbers(steps):
    answers = [steps.facts("random.seed(5)", "answer = random.random()")["answer"] for _ in range(2)]
    assert answers == [random.Random(5).random()] * 2


def test_a_fork_has_the_trace_and_the_warnings_of_the_warm_up_and_its_own(steps):
    for name in "abc":
        (steps.root / name).write_text(name)
    warm_up = "open('a').read(); os.environ.get('WIDTH')"
    first = steps.run(warm_up, "open('b').read()")
    second = steps.run(warm_up, "open('c').read()")
    assert second.result.facts["forked"]
    assert {"file:a", "env:WIDTH"} <= first.observations.keys()
    assert first.observations.keys() ^ second.observations.keys() == {"file:b", "file:c"}
    warned = [steps.run("warn('careful')").result.warnings for _ in range(2)]
    assert warned == [["careful"]] * 2


def test_a_warm_up_is_not_shared_once_a_declared_input_has_changed(steps):
    forked = [steps.facts(reads={"env:A": value})["forked"] for value in "121"]
    assert forked == [False, False, True]


def test_a_step_is_not_forked_if_its_tracer_would_have_seen_more(steps, tmp_path):
    """A library's read outside the project counts only beside a declared file."""
    (tmp_path / "data").mkdir()
    (tmp_path / "data/table.json").write_text("1")
    warm_up = f"open({str(tmp_path / 'data/table.json')!r}).read()"
    assert not steps.facts(warm_up)["forked"]
    assert steps.facts(warm_up, reads={"file:../other/x.npz": "1"})["forked"]
    assert not steps.facts(warm_up, reads={"file:../data/x.npz": "1"})["forked"]


@pytest.mark.parametrize(
    ("warm_up", "reason"),
    [
        ("threading.Thread(target=time.sleep, args=(99,)).start()", "it has threads"),
        ("file = open('scripted.py')", "scripted.py open"),
        ("memory = mmap.mmap(-1, 8)", "it has shared memory"),
        ("child = subprocess.Popen(['sleep', '99'])", "it has a child process"),
    ],
)
def test_a_process_that_a_fork_would_differ_from_is_not_copied(steps, warm_up, reason):
    assert [steps.facts(warm_up)["forked"] for _ in range(2)] == [False, False]
    assert reason in (steps.root / "step.log").read_text()


def test_a_fork_that_dies_is_explained_and_its_second_try_is_no_fork(steps):
    steps.run(name="first")
    with pytest.raises(Crash, match=r"(?s)SIGSEGV.*most recent call first"):
        steps.run(code="import ctypes; ctypes.string_at(0)")
    assert not steps.facts()["forked"]
    with pytest.raises(Crash, match="exited with status 3"):
        steps.run(code="os._exit(3)", name="other")
    assert steps.loads == 2


def test_a_fork_that_hangs_is_stopped_with_its_children(steps):
    steps.run()
    code = "open('child', 'w').write(str(subprocess.Popen(['sleep', '99']).pid)); time.sleep(99)"
    with pytest.raises(StepError, match=r"(?s)timed out after 1 s.*most recent call first"):
        steps.run(code=code, timeout=1)
    assert steps.loads == 1
    wait_until(lambda: not is_running(int((steps.root / "child").read_text())))


def test_a_step_that_fails_only_as_a_fork_is_tried_in_a_new_interpreter(steps):
    steps.run()
    assert not steps.facts(code="assert loaded_in == os.getpid()")["forked"]
    with pytest.raises(StepError, match="ZeroDivisionError"):
        steps.run(code="1 / 0")
    assert steps.loads == 3


def test_the_copy_of_a_step_that_failed_is_not_used(steps):
    with pytest.raises(StepError, match="ZeroDivisionError"):
        steps.run(code="1 / 0")
    assert not steps.facts()["forked"]


def test_a_warm_process_that_was_killed_is_done_without(steps):
    steps.run()
    (copy,) = processes_in(steps.root)
    os.kill(copy, signal.SIGKILL)
    wait_until(lambda: not is_running(copy))
    assert not steps.facts()["forked"]


def test_warm_processes_keep_to_their_share_of_memory(steps, monkeypatch):
    monkeypatch.setattr(warm, "_memory", lambda: 8 * 100_000_000)
    first, second, third = (f"weights = b'{name}' * 60_000_000" for name in "abc")
    steps.run(first)
    steps.run(second)  # there is no room, as the first has not been used
    assert [steps.facts(each)["forked"] for each in (first, second)] == [True, False]
    steps.run(third)
    assert [steps.facts(each)["forked"] for each in (third, first)] == [True, False]


def test_forks_and_warm_processes_die_with_the_parent(steps):
    program = f"""
from pathlib import Path
from tests.core.test_warm import Steps
steps = Steps(Path({str(steps.root)!r}))
steps.run()
steps.run(code="open('waiting', 'w').close(); time.sleep(99)")
"""
    parent = subprocess.Popen([sys.executable, "-c", program], cwd=REPO)
    wait_until((steps.root / "waiting").exists)
    assert len(processes_in(steps.root)) == 3  # the copy, the fork and its watcher
    parent.kill()
    parent.wait()
    wait_until(lambda: not processes_in(steps.root), seconds=30)


def test_a_step_that_ends_leaves_the_promise_of_another_alone():
    processes = warm.WarmProcesses()
    first = processes.plan(["torch"])
    processes.add("torch", warm.WarmProcess(socket.socket(socket.AF_UNIX), 0))
    processes.retire()
    second = processes.plan(["torch"])
    processes.finish(first, succeeded=True)
    processes.add("torch", warm.WarmProcess(socket.socket(socket.AF_UNIX), 0))
    processes.finish(second, succeeded=True)
    assert processes.plan(["torch"]).done == 1
    processes.retire()
