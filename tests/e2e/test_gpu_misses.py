"""An engine that misses on the GPU is built again from another graph. The builder is real, and the GPU is a FAKE."""

import json
import os
import shutil

import numpy as np
import onnx
import pytest

from enginebuild.plan.remending import MAX_ROUNDS
from tests.models import ADA
from tests.precision.bench import model, rand

GRAPH = "m/m.fp16.onnx"
ENGINE = "m/m.fp16.ada.engine"
BUILD = "engine:m:fp16:ada"
VERIFY = "verify:m:fp16:ada"
MEND = "mend:m:fp16:ada"

FAKE_GPU = """
import json, os, pathlib, sys
if "FAKE_FIGURES" in os.environ:
    from enginebuild.common import gpu
    gpu.visible = lambda: [gpu.Gpu(os.environ["FAKE_UUID"], "NVIDIA L4", 89, 7424, 24, "580.0", "13.0")]
    if "enginebuild.core.worker" in " ".join(sys.orig_argv):
        from enginebuild.steps import verify

        def run(job):
            with open("runs.txt", "a") as runs:
                facts = json.loads(os.environ["FAKE_FIGURES"])[runs.tell()]
                runs.write(".")
            if job.params["keep_outputs"]:  # the engine's outputs are the source model's, plus the error
                for case in verify.cases.read(job.inputs["reference"]):
                    outputs = {"y": case.outputs["y"] + facts["errors"]["y"]}
                    verify._write_for_compare(job.out, case, outputs)
                return {"latency": {}}
            return {"worst": {"y": "batch=1"}, "problems": [], "cases": 1, "latency": {}, **facts}

        verify.run = run
"""
"""Each run of an engine gives the next facts in $FAKE_FIGURES."""


def gpu(*figures):
    """The environment of a machine whose GPU finds these errors, or these facts, one for each run."""
    return {
        "FAKE_FIGURES": json.dumps([each if isinstance(each, dict) else {"errors": {"y": each}} for each in figures]),
        "FAKE_UUID": f"GPU-fake-{os.getpid()}",
    }


def with_part(part, error=0.01):
    return {"errors": {"y": error}, "parts": {"y": {"error": part, "where": "index 4 of axis 1"}}}


def set_up(project, **keys):
    m = {"onnx": "m.onnx", "profiles": {"default": {"batch": [1, 2, 4]}}, "precisions": ["fp16"], "samples": "x.npz"}
    project.spec({"m": {**m, **keys}}, targets={"ada": ADA})


@pytest.fixture(autouse=True)
def graded_losses(project, tmp_path):
    """Each offset that is added and taken away loses twice as much in fp16 as the one before: 0.01 in all."""
    offsets = {f"k{index}": 6.0 * 2**index for index in range(4)}
    body = " ".join(f"a{i} = Add(t{i}, k{i}) t{i + 1} = Sub(a{i}, k{i})" for i in range(4))
    text = f"(float[batch, 64] x) => (float[batch, 64] y) {{ t0 = Identity(x) {body} y = MatMul(t4, w) }}"
    project.write("m.onnx", model(text, w=rand(64, 64, scale=0.125), **offsets))
    np.savez(project / "x.npz", x=rand(4, 64))
    set_up(project)
    project.run_at_start(FAKE_GPU, tmp_path / "site")


def test_an_engine_with_noise_of_its_own_is_published_unverified_unless_it_has_a_problem(project):
    project.write(
        "m.onnx", model("(float[batch, 64] x) => (float[batch, 64] y) { r = RandomNormalLike(x) y = Add(x, r) }")
    )
    assert "has NaN" in project.make(env=gpu({"errors": {}, "problems": ["y has NaN"]}), code=1).error
    (project / "runs.txt").unlink()
    project.make("-B", env=gpu(0.9))
    assert "its own random numbers (RandomNormalLike)" in project.manifest[ENGINE]["verification"]["reason"]


def test_the_engine_gets_a_graph_of_its_own_and_keeps_it_everywhere(project, tmp_path):
    env = gpu(0.0206, 0.012)
    remote = ("--remote", tmp_path / "remote")
    assert MEND in project.make(env=env).built
    graph = project.manifest[GRAPH]
    engine = project.manifest[ENGINE]
    assert (graph["kept"], engine["kept"]) == ([], ["a3", "t4"])
    assert engine["onnx_sha256"] == graph["sha256"]
    assert engine["check"]["errors"]["y"] < 0.8 * graph["check"]["errors"]["y"]
    assert engine["verification"]["metrics"] == {"y": {"l2": {"value": 0.012, "max": 0.02}}}
    assert [miss["values"] for miss in engine["gpu_misses"]] == [{"y": {"l2": 0.0206}}]
    for has_lock in (False, True):
        if has_lock:
            project.run("lock", *remote, env=env)
        project.assert_nothing_to_do(env=env)
        project.assert_nothing_to_do("--no-check", env=env)
        project.assert_nothing_to_do("--require-verified")
    project.run("lock", "--check")

    shutil.rmtree(tmp_path / "remote/v1/records")  # so that only the lock file says which engine is which
    other = other_checkout(project, tmp_path)
    for flags in (["--no-check"], ["--from", "onnx"]):
        assert "make --locked" in other.make(*flags, *remote, code=1).error
        assert not (other / "build" / ENGINE).exists()
    assert other.make(*remote).steps[BUILD]["status"] == "restored"
    assert other.digest(f"build/{ENGINE}") == engine["sha256"]
    other.assert_nothing_to_do()

    set_up(project, tolerance=0.03)
    assert BUILD not in project.make(env=env).built
    assert project.manifest[ENGINE]["kept"] == []
    assert "gpu_misses" not in project.manifest[ENGINE]


def test_the_rounds_are_limited_and_no_wrong_engine_is_published(project):
    env = gpu(*[0.0206] * (MAX_ROUNDS + 1))
    run = project.make(env=env, code=1)
    assert run.having("failed") == {VERIFY}
    assert f"built again {MAX_ROUNDS} times" in run.error
    assert run.err.count(f"built    {BUILD}") == MAX_ROUNDS + 1
    for flags, machine in ([], env), (["--no-check"], env), ([], None), (["--no-check"], None):
        again = project.make(*flags, env=machine, code=1)
        assert (again.error, again.built) == (run.error, set())
    assert not (project / "build" / ENGINE).exists()


@pytest.mark.parametrize(
    "keys", [{"compare": "checks.py:gap"}, {"accuracy": {"*": {"y": {"checks.py:gap": {"max": 0.1}}}}}]
)
def test_a_miss_by_the_users_own_measure_counts_without_a_gpu(project, tmp_path, keys):
    measure = """
        def gap(expected, actual, labels=None):
            difference = expected["y"] - actual["y"] if isinstance(actual, dict) else expected - actual
            return float(abs(difference).max()) * {}
        """
    project.write("checks.py", measure.format(1))
    set_up(project, precisions=["fp32"], **keys)
    run = project.make(env=gpu(0.5), code=1)
    assert "the engine is wrong" in run.error
    assert project.make(code=1).error == run.error
    assert project.make("--no-check", env={"ENGINEBUILD_CACHE_DIR": str(tmp_path / "other")}, code=1).error == run.error
    shutil.rmtree(project / "build")
    assert project.make(code=1).error == run.error
    assert not (project / "build/m/m.fp32.ada.engine").exists()

    project.write("checks.py", measure.format(0))  # what the old measure found says nothing of the new one
    project.make()
    assert not project.manifest["m/m.fp32.ada.engine"]["verified"]


def other_checkout(project, folder):
    other = project.clone(folder / "other", folder / "other-cache")
    other.env["PYTHONPATH"] = project.env["PYTHONPATH"]
    return other


def test_a_miss_counts_for_a_teammate_without_a_gpu_until_the_bound_is_relaxed(project, tmp_path):
    remote = ("--remote", tmp_path / "remote")
    set_up(project, precisions=["fp32"])
    error = project.make(*remote, env=gpu(0.5), code=1).error
    other = other_checkout(project, tmp_path)
    assert other.make(*remote, code=1).error == error
    assert not (other / "build/m/m.fp32.ada.engine").exists()
    set_up(other, precisions=["fp32"], tolerance=0.6)
    other.make(*remote)
    assert not other.manifest["m/m.fp32.ada.engine"]["verified"]


def test_from_onnx_says_what_to_do_instead(project):
    project.run("lock", "--until", "onnx")
    assert "without that flag" in project.make("--from", "onnx", env=gpu(0.0206), code=1).error


def test_nan_is_not_mended(project):
    run = project.make(env=gpu({"errors": {"y": 0.5}, "problems": ["'y' has NaN"]}), code=1)
    assert "has NaN" in run.error
    assert MEND not in run.steps


def test_a_hidden_part_that_no_mend_saves_is_a_warning(project):
    env = gpu(with_part(0.9, error=0.0206), *[with_part(0.9)] * MAX_ROUNDS)
    run = project.make("--require-verified", env=env)
    assert run.err.count(f"built    {BUILD}") > 2
    engine = project.manifest[ENGINE]
    assert len(engine["gpu_misses"]) == 1  # it is the first engine that met the user's own bound
    (caveat,) = engine["verification"]["caveats"]
    assert "index 4 of axis 1" in caveat
    assert f"warning: {VERIFY}: {caveat}" in run.err
    project.assert_nothing_to_do(env=env)
    project.assert_nothing_to_do()


def with_trilu(project, precision):
    """The graph of `graded_losses`, followed by an operator that has an equal rewrite."""
    graph = onnx.load(project / "m.onnx")
    graph.graph.node[-1].output[0] = "full"
    graph.graph.node.append(onnx.helper.make_node("Trilu", ["full"], ["y"], "triangle"))
    project.write("m.onnx", graph)
    set_up(project, precisions=[precision])
    return f"m/m.{precision}.ada.engine"


def test_an_engine_that_gives_nan_is_built_again_with_other_operators(project, tmp_path):
    path = with_trilu(project, "fp32")
    env = gpu({"errors": {"y": 0.0}, "problems": ["'y' has NaN"]}, 0.0)
    project.run("lock", env=env)
    engine = project.manifest[path]
    assert ([each["name"] for each in engine["rewrites"]], engine["verified"]) == (["trilu"], True)
    assert [(miss["problem"], miss["rewritten"]) for miss in engine["gpu_misses"]] == [("'y' has NaN", True)]
    assert project.manifest["m/m.fp32.onnx"]["rewrites"] == []
    project.assert_nothing_to_do(env=env)
    project.assert_nothing_to_do("--require-verified")

    other = project.clone(tmp_path / "other")  # with no GPU, and only the lock file to tell of the miss
    other.make("--from", "onnx")
    assert other.digest(f"build/{path}") == engine["sha256"]


@pytest.mark.slow
def test_rewriting_starts_again_from_the_graph_that_was_not_mended(project):
    path = with_trilu(project, "fp16")
    env = gpu(*[0.0206] * (MAX_ROUNDS + 2), 0.012)  # the first rewritten engine misses too, and mending then helps
    project.make(env=env)
    engine = project.manifest[path]
    assert ([each["name"] for each in engine["rewrites"]], engine["kept"]) == (["trilu"], ["a3", "t4"])
    assert [miss.get("rewritten") for miss in engine["gpu_misses"]] == [True, None]
    project.assert_nothing_to_do(env=env)
    project.assert_nothing_to_do()


def test_an_engine_that_is_wrong_with_other_operators_too_is_not_published(project):
    path = with_trilu(project, "fp32")
    run = project.make(env=gpu(0.5, 0.4), code=1)
    assert "with other operators too" in run.error
    assert project.make(code=1).error == run.error
    assert not (project / "build" / path).exists()
