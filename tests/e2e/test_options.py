"""Builder options through the real command, with the real TensorRT-RTX."""

import pytest

from tests.trt.graphs import EXPAND, STATIC, model

pytest.importorskip("tensorrt_rtx")

ADA = {"builder": "tensorrt-rtx", "gpu": "sm89"}


def test_options_merge_and_only_a_changed_one_rebuilds(project):
    def spec(**options):
        targets = {"ada": {**ADA, "options": {"workspace": "1GiB", "level": 1}}}
        project.spec({"m": {"onnx": "m.onnx", "options": options}}, targets=targets)

    project.write("m.onnx", model(STATIC))
    spec(level=2, flags=["strict_nans"])
    project.make()
    options = project.manifest["m/m.fp32.ada.engine"]["options"]
    assert options == {"workspace": 2**30, "level": 2, "flags": ["STRICT_NANS"]}
    spec(level=2, flags="STRICT_NANS", workspace="1024MiB")
    assert project.make().built == set()
    spec(level=2, flags="STRICT_NAN")
    run = project.make(code=1)
    assert run.having("failed") == {"engine:m:fp32:ada"}
    assert "has no STRICT_NAN; did you mean STRICT_NANS?" in run.error
    spec(level=9)
    assert "options.level" in project.make(code=2).err


def test_a_shape_tensor_input(project):
    project.write("m.onnx", model(EXPAND))
    project.spec({"m": {"onnx": "m.onnx", "inputs": {"size": {"range": [4, 4]}}}}, targets={"ada": ADA})
    assert "values: [size0, size1]" in project.make(code=1).error
    entry = {"inputs": {"size": {"values": ["rows", 4]}}, "profiles": {"default": {"rows": [1, 3, 6]}}}
    project.spec({"m": {"onnx": "m.onnx", **entry}}, targets={"ada": ADA})
    assert "engine:m:fp32:ada" in project.make().built
