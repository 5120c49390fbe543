"""Verification through the real command."""

import os

import numpy as np
import pytest

from enginebuild.trt.loader import load_engine
from tests.trt import fake
from tests.trt.graphs import LINEAR, model

ENGINE, VERIFY = "m/m.fp32.default.engine", "verify:m:fp32:default"
MODEL = {"onnx": "m.onnx", "profiles": {"small": {"batch": [1, 2, 4]}, "large": {"batch": [4, 8, 16]}}}

SABOTAGE = """
import sys
if "enginebuild.core.worker" in " ".join(sys.orig_argv):
    import enginebuild.trt.build as build, pathlib
    honest = build.build
    build.build = lambda model, *rest: honest(pathlib.Path("other.onnx"), *rest)
"""
"""Stands for a builder that gets a graph wrong: it builds other weights than it was given."""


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
