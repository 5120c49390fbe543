"""Verification through the real command."""

import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from enginebuild.core import gpu_locks
from enginebuild.store import files
from enginebuild.trt.runtime.loader import load_engine
from tests.precision.bench import rand
from tests.precision.test_mend import fragile
from tests.trt import fake
from tests.trt.fake import rtx
from tests.trt.graphs import LINEAR, model

ENGINE = "m/m.fp32.default.engine"
VERIFY = "verify:m:fp32:default"
MODEL = {"onnx": "m.onnx", "profiles": {"small": {"batch": [1, 2, 4]}, "large": {"batch": [4, 8, 16]}}}

SABOTAGE = """
import sys
if "enginebuild.core.worker" in " ".join(sys.orig_argv):
    import enginebuild.trt.build as build, pathlib
    honest = build.build
    build.build = lambda model, *rest: honest(pathlib.Path("other.onnx"), *rest)
"""
"""Stands for a builder that gets a graph wrong: it builds other weights than it was given."""

WORSE_ROUNDING = """
import sys
if "enginebuild.core.worker" in " ".join(sys.orig_argv):
    import enginebuild.steps.verify as verify
    honest = verify.run
    def run(job):
        facts = honest(job)
        return {**facts, "errors": {name: 2 * error for name, error in facts["errors"].items()}}
    verify.run = run
"""
"""Stands for a GPU that rounds worse than the CPU: each error that is measured on it counts double."""


@pytest.fixture(params=[pytest.param("real", marks=pytest.mark.gpu), "faked"])
def machine(request, project, tmp_path):
    """A project on the real GPU or the fake one, and the file that each of its processes starts with."""
    site = tmp_path / "site"
    if request.param == "faked":
        fake.site(site)
        project.env.pop("CUDA_VISIBLE_DEVICES", None)
    site.mkdir(exist_ok=True)
    (site / "sitecustomize.py").touch()
    project.env["PYTHONPATH"] = f"{site}{os.pathsep}{project.env['PYTHONPATH']}"
    project.write("m.onnx", model(LINEAR))
    project.spec({"m": MODEL})
    return site / "sitecustomize.py"


def test_a_wrong_engine_is_not_published(project, machine):
    project.write("other.onnx", model(LINEAR.replace("{1,2,3,", "{9,-9,9,")))
    machine.write_text(machine.read_text() + SABOTAGE)
    run = project.make(code=1)
    assert run.having("failed") == {VERIFY}
    assert "over the tolerance" in run.error
    assert not (project / "build" / ENGINE).exists()


@pytest.mark.parametrize("machine", ["faked"], indirect=True)
def test_an_engine_that_will_not_load_is_never_published_but_a_broken_gpu_is_no_verdict(project, machine, tmp_path):
    rtx.site(machine.parent)
    project.spec({"m": MODEL}, targets={"default": {"builder": "tensorrt-rtx"}}, remote=str(tmp_path / "remote"))
    no_gpu = {"CUDA_VISIBLE_DEVICES": ""}
    assert "out of order" in project.make(env={"FAKE_ERROR": "load: uncorrectable ECC error"}, code=1).error
    project.make(env=no_gpu)
    assert not project.manifest[ENGINE]["verified"]

    error = project.make(env={"FAKE_ERROR": "load: Serialization assertion failed"}, code=1).error
    assert "the engine will not load" in error
    teammate = project.clone(tmp_path / "other", tmp_path / "other-cache")
    teammate.env["PYTHONPATH"] = project.env["PYTHONPATH"]
    for checkout, flags, env in (project, [], no_gpu), (project, ["--no-check"], {}), (teammate, [], no_gpu):
        assert checkout.make(*flags, env=env, code=1).error == error
    assert not project.manifest[ENGINE]["up_to_date"]
    assert not (teammate / "build" / ENGINE).exists()


def test_an_engine_that_misses_is_mended_and_built_again(project, machine):
    machine.write_text(machine.read_text() + WORSE_ROUNDING)
    project.write("m.onnx", fragile())
    np.savez(project / "x.npz", x=rand(16, 64))
    int8 = {**MODEL, "precisions": ["int8"], "calibration": "x.npz"}
    project.spec({"m": {**int8, "tolerance": 10}})
    project.make("--until", "onnx")
    tolerance = round(1.2 * project.manifest["m/m.int8.onnx"]["check"]["errors"]["y"], 3)
    project.spec({"m": {**int8, "tolerance": tolerance}})

    assert "mend:m:int8:default" in project.make("--require-verified").built
    graph = project.manifest["m/m.int8.onnx"]
    engine = project.manifest["m/m.int8.default.engine"]
    assert (graph["share"], engine["onnx_sha256"]) == (1, graph["sha256"])
    assert "h2" in engine["kept"]
    assert engine["verification"]["errors"]["y"] <= tolerance < engine["gpu_misses"][0]["values"]["y"]["l2"]
    again = project.make("--require-verified")
    assert again.built | again.having("restored") == set()


def test_a_right_engine_is_verified_once(project, machine):
    assert VERIFY in project.make("--require-verified").built
    entry = project.manifest[ENGINE]
    assert entry["verified"]
    assert set(entry["verification"]["latency"]) == {"small", "large"}
    assert project.make("--require-verified").built == set()


@pytest.mark.gpu
def test_an_engine_built_without_a_gpu_is_verified_later_and_loads(project, builder, recwarn):
    if builder != "tensorrt-rtx":
        pytest.skip("only RTX builds without a GPU")
    project.write("m.onnx", model(LINEAR))
    project.spec({"m": MODEL})
    assert VERIFY in project.make(env={"CUDA_VISIBLE_DEVICES": ""}).having("skipped")
    assert not project.manifest[ENGINE]["verified"]
    later = project.make()
    assert VERIFY in later.built
    assert "engine:m:fp32:default" not in later.built
    assert (project / f"build/{ENGINE}.cache").exists()
    engine = load_engine(project / "build" / ENGINE)
    assert list(engine.profiles) == ["small", "large"]
    assert engine(np.ones((9, 4), np.float32))["y"][8].tolist() == [22, 26, 30]
    assert not [warning for warning in recwarn if "compiled anew" in str(warning.message)]


@pytest.mark.parametrize("machine", ["faked"], indirect=True)
def test_the_model_of_gpu_is_in_the_key(project, machine):
    project.spec({"m": MODEL}, targets={"default": {"builder": "tensorrt"}})
    first = {"FAKE_GPUS": "H100", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    project.make(env=first)
    assert not project.make(env={**first, "FAKE_GPUS": "H100,H100", "CUDA_VISIBLE_DEVICES": "1"}).built
    (reason,) = project.make("-n", env={**first, "FAKE_GPUS": "H200"}).steps["engine:m:fp32:default"]["reasons"]
    assert re.fullmatch("gpu NVIDIA H100.* -> NVIDIA H200.*", reason)


@pytest.mark.gpu
def test_a_verdict_outlasts_the_gpu(project, builder):
    if builder != "tensorrt-rtx":
        pytest.skip("only RTX builds without a GPU")
    project.write("m.onnx", model(LINEAR))
    project.spec({"m": MODEL})
    project.make()
    project.make("--require-verified", env={"CUDA_VISIBLE_DEVICES": ""})
    assert project.manifest[ENGINE]["verified"]
    (project / f"build/{ENGINE}.cache").unlink()
    shutil.rmtree(project.cache / "blobs")
    project.make(env={"CUDA_VISIBLE_DEVICES": ""})
    assert not project.manifest[ENGINE]["verified"]


@pytest.mark.parametrize("machine", ["faked"], indirect=True)
@pytest.mark.plain
def test_a_timed_step_waits_for_its_gpu_or_takes_another(project, machine):
    env = {"FAKE_GPUS": "H100,H100", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    command = [sys.executable, "-c", "from enginebuild.common import gpu; print(gpu.visible()[0].uuid)"]
    first = subprocess.check_output(command, env={**project.env, **env}, text=True).strip()
    with files.first_free([gpu_locks.gpu_lock(first)]):
        assert VERIFY in project.make(env=env).built
        process = project.start("make", "-B", env={**env, "CUDA_VISIBLE_DEVICES": "0"})
        assert any("waiting for a GPU" in line for line in process.stderr)
    assert f"built    {VERIFY}" in process.stderr.read()
    process.communicate()
