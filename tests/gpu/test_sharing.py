"""Verifications share a GPU, and each has it alone to time. On the real GPU and on the FAKE one."""

import pytest

from tests.gpu.test_make import MODEL, machine
from tests.project import linux_only
from tests.trt.graphs import LINEAR, model

__all__ = ["machine"]

pytestmark = [linux_only, pytest.mark.plain]

NAMES = ("a", "b", "c")

WATCHED = """
import os, pathlib, sys, time
if "enginebuild.core.worker" in " ".join(sys.orig_argv):
    from enginebuild.steps import verify
    from enginebuild.trt import latency
    from enginebuild.trt.runtime.context import ExecutionContext

    def note(event):
        with open(os.environ["EVENTS"], "a") as events:
            events.write(f"{os.getpid()} {event}\\n")

    def verify_once_all_are_loaded(job, harness, honest=verify._verify):
        pathlib.Path(f"loaded-{job.context['model']}").touch()
        deadline = time.monotonic() + 60
        while len(list(pathlib.Path().glob("loaded-*"))) < 3:
            assert time.monotonic() < deadline, "the others were never loaded beside it"
            time.sleep(0.01)
        return honest(job, harness)

    def run(*arguments, honest=ExecutionContext.run):
        note("runs")
        return honest(*arguments)

    def measure(*arguments, honest=latency.measure):
        note("times")
        found = honest(*arguments)
        note("timed")
        return found

    verify._verify = verify_once_all_are_loaded
    ExecutionContext.run = run
    latency.measure = measure
"""

CRAMPED = """
import os, sys
if "enginebuild.core.worker" in " ".join(sys.orig_argv):
    from enginebuild.errors import StepError
    from enginebuild.steps import verify
    from enginebuild.trt.runtime.cuda import Device

    def lack_memory(*_):
        raise StepError("CUDA failed to allocate: CUDA_ERROR_OUT_OF_MEMORY")

    def run(job, honest=verify.run):
        if job.context.get("shares_gpu"):
            if job.context["model"] == "a":
                os.environ["FAKE_ERROR"] = "load: words that name no cause"
            else:
                setattr(Device, {"b": "capture", "c": "time"}[job.context["model"]], lack_memory)
        return honest(job)

    verify.run = run
"""
"""Stands for a GPU whose memory suffices for one step: beside others, loading, capturing or timing fails."""


def three_models(project):
    for index, name in enumerate(NAMES):
        project.write(f"{name}.onnx", model(LINEAR.replace("{1,2,3,", f"{{{index},2,3,")))
    project.spec({name: {**MODEL, "onnx": f"{name}.onnx"} for name in NAMES})


def test_engines_are_loaded_side_by_side_and_timed_alone_even_across_builds(project, machine, tmp_path):
    machine.write_text(machine.read_text() + WATCHED)
    three_models(project)
    project.env["EVENTS"] = str(tmp_path / "events")
    other = project.clone(tmp_path / "other", tmp_path / "other-cache")
    other.env |= {name: project.env[name] for name in ("PYTHONPATH", "EVENTS")}
    builds = [each.start("make", "-j3", "--require-verified") for each in (project, other)]
    for build in builds:
        _, printed = build.communicate()
        assert build.returncode == 0, printed

    events = [line.split() for line in (tmp_path / "events").read_text().splitlines()]
    assert sum(event == "timed" for _, event in events) == 2 * len(NAMES) * len(MODEL["profiles"])
    timing = None
    for process, event in events:
        assert timing in (None, process)
        if event != "runs":
            timing = process if event == "times" else None


@pytest.mark.parametrize("machine", ["faked"], indirect=True)
def test_a_step_that_lacks_memory_beside_others_runs_alone_and_leaves_no_mark(project, machine):
    machine.write_text(machine.read_text() + CRAMPED)
    three_models(project)
    run = project.make("-j3", "--require-verified")
    assert "warning" not in run.err
    for name in NAMES:
        verification = project.manifest[f"{name}/{name}.fp32.default.engine"]["verification"]
        assert (verification["cuda_graphs"], list(verification["latency"])) == ("right", ["small", "large"])
