"""What comes before a mend, and after one that fails, through the real command and the real builder."""

import re
import shutil

import numpy as np
import pytest

from enginebuild.cli import progress
from enginebuild.core.report import Report
from enginebuild.core.step import Name
from tests.e2e.test_interpreters import OLD
from tests.models import ADA
from tests.precision.bench import mlp, model
from tests.project import wait_until

GRAPH = "m/m.fp16.onnx"
MEND = "mend:m:fp16"
OVERFLOW = "a = Mul(x, k) b = Mul(a, k) c = Div(b, k) d = Div(c, k)"
NONZERO = model(
    f"""(float[batch, 4] x) => (float[batch, 4] d, int64[2, n] where) {{ {OVERFLOW}
    positive = Greater(x, zero) where = NonZero(positive) }}""",
    k=1e3,
    zero=0.0,
)


def set_up(project, source, targets=None, **keys):
    project.write("m.onnx", source)
    m = {"onnx": "m.onnx", "profiles": {"default": {"batch": [1, 2, 4]}}, "precisions": ["fp16"], **keys}
    project.spec({"m": m}, targets=targets or {"ada": ADA})


@pytest.mark.parametrize(
    "python", [{}, pytest.param({"python": str(OLD)}, marks=pytest.mark.skipif(not OLD.exists(), reason="no RTX 1.4"))]
)
def test_a_graph_that_the_builder_refuses_is_not_mended(project, python):
    set_up(project, NONZERO, {"ada": {**ADA, **python}})
    run = project.make("-k", code=1)
    assert run.having("failed") == {"parse:m:fp16:ada", "check:m:fp16"}
    # RTX 1.4 parses NonZero, and then can't build it. Its interpreter has no onnx, so only its own words are shown.
    words = "where has no runners" if python else "NonZero's result depends on the data"
    assert words in run.steps["parse:m:fp16:ada"]["error"]
    assert "tolerance" not in run.error
    assert MEND not in run.steps


def test_the_graph_is_mended_for_a_target_that_cannot_be_asked_and_for_none(project):
    set_up(project, NONZERO, {"ada": ADA, "big": {"builder": "tensorrt", "gpu": "B300"}})
    run = project.make("-k", code=1)
    assert MEND in run.built
    assert "parse:m:fp16:ada" in run.having("failed")
    first = project.manifest[GRAPH]["sha256"]
    alone = project.make("--until", "onnx", "-B")
    assert not [name for name in alone.steps if name.startswith("parse")]
    assert project.manifest[GRAPH]["sha256"] == first


def test_a_refusal_that_adapting_cures_is_no_obstacle(project, tmp_path):
    text = f"""(float[batch, 1, 8, 8] x) => (float[batch, 1, 3, 3] y) {{ {OVERFLOW}
        y = Resize<mode="linear", antialias=1, axes=[2, 3]>(d, "", "", size) }}"""
    set_up(project, model(text, k=1e3, size=np.array([3, 3])))
    run = project.run("lock", "--json", "--remote", tmp_path / "remote")
    assert {"parse:m:fp16:ada", MEND, "engine:m:fp16:ada"} <= run.built
    assert run.err.count("built    engine:m:fp16:ada") == 1
    assert "nothing to do" in project.run("make").out

    # The lock file pins the engine and not the refusal before it, which is asked for again.
    shutil.rmtree(tmp_path / "remote/v1/records")
    again = project.clone(tmp_path / "other", tmp_path / "other-cache").run("make", "--remote", tmp_path / "remote")
    assert "tried    engine:m:fp16:ada" in again.err
    assert "restored engine:m:fp16:ada from the lock file" in again.err
    assert re.search(r"m\.fp16\.ada\.engine +restored", again.out)


def test_a_failed_mend_is_not_repeated_until_something_changes(project):
    set_up(project, mlp(), tolerance=1e-5)
    first = project.make(code=1)
    assert first.having("failed") == {MEND, "check:m:fp16"}
    assert f"built    {MEND}" not in first.err
    again = project.make(code=1)
    assert (again.error, again.having("failed")) == (first.error, first.having("failed"))
    assert "started" not in again.err
    assert "trial 1: " in project.run("log", MEND).out
    assert f"started  {MEND}" in project.make("-B", "--until", "onnx", code=1).err
    set_up(project, mlp(), tolerance=2e-5)
    assert f"started  {MEND}" in project.make(code=1).err


IN_MEND = """
    import os, sys, time

    def error(expected, actual):
        if "enginebuild.steps.mend" in sys.modules:
            {action}
        return 1.0
"""
"""A measure by which every graph misses, and that does something more when mending calls it."""


@pytest.mark.plain
def test_a_fault_of_the_machine_is_not_a_failed_mend(project):
    project.write("checks.py", IN_MEND.format(action="raise OSError(28, 'No space left on device')"))
    set_up(project, mlp(), compare="checks.py:error")
    for _ in range(2):
        run = project.make("--until", "onnx", code=1)
        assert "the disk is full" in run.error
        assert f"started  {MEND}" in run.err


@pytest.mark.plain
def test_the_log_of_a_mend_can_be_read_while_it_runs(project):
    project.write("checks.py", IN_MEND.format(action="print('waiting'); time.sleep(600)"))
    set_up(project, mlp(), compare="checks.py:error")
    process = project.start("make", "--until", "onnx")
    try:
        assert any(f"started  {MEND}" in line for line in process.stderr)
        wait_until(lambda: "waiting" in project.run("log", "mend").out)
        printed = project.run("log", MEND).out
    finally:
        process.kill()
        process.communicate()
    assert "trial 1: fp16 with 0 nodes kept" in printed
    assert "has not ended" in printed


def test_without_a_terminal_a_long_step_has_a_line_now_and_then(monkeypatch, capsys):
    seconds = iter(range(0, 1000, progress.SECONDS_BETWEEN_LINES // 2))
    listener = progress.Progress(live=False)
    report = Report(Name("mend", "m", "fp16"), reasons=["a miss"])
    with monkeypatch.context() as patch:
        patch.setattr(progress.time, "monotonic", lambda: next(seconds))
        listener.started(report)
        for trial in range(1, 6):
            listener.phase(report, f"trial {trial}")
    assert capsys.readouterr().err.splitlines()[1:] == [f"running  {MEND}: trial 2", f"running  {MEND}: trial 4"]
