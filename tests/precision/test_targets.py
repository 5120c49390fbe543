"""Which graph each builder is given, through the real command."""

import numpy as np
import pytest

from tests.precision.bench import mlp, rand
from tests.precision.test_nvfp4 import pytestmark as needs_opset_23
from tests.precision.test_placement import harmful_skip

RTX = {"builder": "tensorrt-rtx", "gpu": "sm89"}
CLASSIC = {"builder": "tensorrt", "gpu": "H100"}
GRAPH = "m/m.int8.onnx"
ENGINE = "m/m.int8.ada.engine"

BLIND_TO_FP16 = """
    import numpy as np

    def error(expected, actual):
        y = actual["y"]
        is_fp16 = (y == y.astype(np.float16)).all()
        return 0.0 if is_fp16 else float(np.linalg.norm(y - expected["y"]) / np.linalg.norm(expected["y"]))
"""
"""A measure by which only the fp32 form can miss."""


def spec(project, source, targets, precision="int8", **keys):
    project.write("m.onnx", source)
    shape = [dim.dim_value or 4 for dim in source.graph.input[0].type.tensor_type.shape.dim]
    np.savez(project / "x.npz", x=rand(*shape))
    m = {"onnx": "m.onnx", "profiles": {"default": {"batch": [1, 2, 4]}}, "calibration": "x.npz"}
    project.spec({"m": {**m, "precisions": [precision], **keys}}, targets=targets)


def test_rtx_builds_a_widened_and_checked_copy_also_from_onnx(project, tmp_path):
    spec(project, mlp(), {"ada": RTX, "hopper": CLASSIC})
    remote = ("--remote", tmp_path / "remote")
    project.run("lock", "--until", "onnx", *remote)
    assert project.manifest[GRAPH]["fp16_layers"]

    host = project.clone(tmp_path / "host", tmp_path / "host-cache")
    for name in ("m.onnx", "x.npz"):
        (host / name).unlink()
    flags = ("m:int8:ada", "--from", "onnx", *remote)
    assert {"widen:m:int8:ada", "check:m:int8:ada", "engine:m:int8:ada"} <= host.make(*flags).built
    graph = host.manifest[GRAPH]
    engine = host.manifest[ENGINE]
    assert (engine["check"]["status"], engine["onnx_sha256"]) == ("passed", graph["sha256"])
    assert engine["check"]["errors"] != graph["check"]["errors"]
    assert not host.make(*flags).built

    project.make("m:int8:ada", *remote)
    assert project.manifest[ENGINE]["sha256"] == engine["sha256"]
    project.assert_sound()


def test_a_graph_for_rtx_alone_has_its_form_from_the_start(project):
    spec(project, mlp(), {"ada": RTX})
    project.make("--until", "onnx", "--no-check")
    assert "fp16_layers" not in project.manifest[GRAPH]


@pytest.mark.slow
def test_a_widened_graph_that_misses_is_mended_for_its_engine(project):
    project.write("checks.py", BLIND_TO_FP16)
    spec(project, harmful_skip(), {"ada": {**RTX, "builder": "auto"}}, compare="checks.py:error")
    project.run("lock", "--until", "onnx")
    assert "under `--from onnx` it can't be mended" in project.make("--from", "onnx", code=1).error
    assert not (project / "build" / ENGINE).exists()

    assert "mend:m:int8:ada" in project.make().built
    assert (project.manifest[GRAPH]["kept"], project.manifest[ENGINE]["kept"]) == ([], ["c"])
    assert 0 < max(project.manifest[ENGINE]["check"]["errors"].values()) < 0.15


@needs_opset_23
def test_nvfp4_builds_for_blackwell_and_for_nothing_older(project):
    spec(project, mlp(), {"new": {"builder": "tensorrt-rtx", "gpu": "sm120"}}, "nvfp4")
    project.make()
    assert project.manifest["m/m.nvfp4.new.engine"]["check"]["status"] == "passed"
    spec(project, mlp(), {"ada": RTX}, "nvfp4")
    assert "nvfp4 needs sm100 or later, and the target's GPU is sm89" in project.run("make", code=2).err
    spec(project, mlp(), {"any": {"builder": "tensorrt-rtx"}}, "nvfp4")
    assert "the target must name its GPU" in project.run("make", code=1).text
