"""Rounds of adapting, through the real command and the real builder. Classic TensorRT's refusals come from a fake."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from enginebuild.common.adapting import MAX_ROUNDS
from tests import fake_parser
from tests.models import ADA, onnx_model
from tests.surgery.workshop import model, noise

FOUR_FAULTS = model(
    """(float[batch, 4, 8] x) => (float[batch, 32] y) {
    first = Slice(x, zero, one, zero)
    s = ScatterND<reduction="none">(x, row, first)
    a = InstanceNormalization(s, scale, scale)
    b = InstanceNormalization(a, scale, scale)
    flat = Flatten(b)
    c = Gemm<alpha=0.5>(flat, w, bias)
    d = Gemm<beta=0.5>(c, w, bias)
    e = Gemm(d, w, bias)
    y = MatMul(e, w) }""",
    18,
    zero=[0],
    one=[1],
    row=[[0]],
    scale=noise(4) + 2,
    w=noise(32, 32),
    bias=noise(32),
)


def rewrites(entry):
    return {each["name"]: each["count"] for each in entry["rewrites"]}


def set_up(project, source, version=None, **keys):
    if version:
        fake_parser.install_in(project, version)
    project.write("m.onnx", source)
    project.spec({"m": onnx_model(**keys)}, targets={"ada": ADA})


@pytest.mark.parametrize(("version", "scatters"), [("10.3", {"scatter_default": 1}), ("10.9", {})])
def test_each_kind_of_fault_takes_a_round(project, version, scatters):
    set_up(project, FOUR_FAULTS, version, precisions=["bf16"])
    assert "check:m:bf16:ada" in project.make().built
    engine = project.manifest["m/m.bf16.ada.engine"]
    assert rewrites(engine) == {**scatters, "refused_16_bit": 4}
    assert engine["kept"] == ["InstanceNormalization_a", "InstanceNormalization_b", "Gemm_c", "Gemm_d"]
    assert (engine["share"], engine["check"]["status"]) == (0.5, "passed")
    graph = project.manifest["m/m.bf16.onnx"]
    assert (graph["rewrites"], graph["kept"], graph["share"]) == ([], [], 1)
    assert not project.make().built


def test_diagnose_adapts_as_make_does(project):
    set_up(project, FOUR_FAULTS, "10.9", precisions=["fp16"])
    assert "nothing to diagnose" in project.run("diagnose", "m").out


def test_a_quantised_layer_is_adapted_too(project):
    text = "(float[batch, 32] x) => (float[batch, 32] y) { y = Gemm<alpha=0.5>(x, w) }"
    set_up(project, model(text, 18, w=noise(32, 32)), "10.3", precisions=["fp8"], calibration="samples.npz")
    np.savez(project / "samples.npz", x=noise(8, 32))
    project.make()
    engine = project.manifest["m/m.fp8.ada.engine"]
    assert (engine["kept"], engine["share"], engine["check"]["status"]) == (["Gemm_y"], 1, "passed")


def test_a_lock_file_that_says_not_adaptable_does_not_prevent_it(project, tmp_path):
    set_up(project, FOUR_FAULTS, "10.3")
    project.run("lock", "--until", "onnx", "--remote", tmp_path / "remote")
    lock = (project / "engines.lock").read_text()
    assert '"adaptable": true' in lock
    project.write("engines.lock", lock.replace('"adaptable": true', '"adaptable": false'))
    project.make("--from", "onnx", "--remote", tmp_path / "remote")
    assert rewrites(project.manifest["m/m.fp32.ada.engine"]) == {"scatter_default": 1}


def test_a_refusal_that_fp32_does_not_help_is_explained_as_it_was(project):
    text = "(float[batch, batch, batch] x) => (float[batch] y) { r = Relu(x)  y = Det(r) }"
    set_up(project, model(text, 18), precisions=["fp16"])
    failed = project.make(code=1)
    assert "adapt:m:fp16:ada" in failed.built
    assert "node 'Det_y' (Det: float16[batch, batch, batch] -> float16[batch])" in failed.error
    assert "This builder has no Det operator" in failed.error and "graph: {cut: [r]}" in failed.error
    assert "at most 32 rows" in failed.error
    assert failed.having("failed") == {"engine:m:fp16:ada"}
    assert "Det_y" in Path(project / failed.steps["engine:m:fp16:ada"]["log"]).read_text()
    assert "tried    engine:m:fp16:ada: TensorRT refused Det" in failed.err
    assert "built    engine:" not in failed.err
    again = project.make(code=1)
    assert again.error == failed.error
    assert "restored engine:" not in again.err
    assert "has no Det operator" in json.dumps(project.run("status", "--json", code=None).json)


@pytest.mark.slow
@pytest.mark.skipif(not onnx.defs.has("SwiGLU"), reason="this onnx has no SwiGLU")
def test_a_definition_is_used_in_16_bits_if_fp32_does_not_help(project):
    set_up(project, model("(float16[batch, 4] x) => (float16[batch, 4] y) { y = SwiGLU(x, x) }", 28))
    project.make()
    engine = project.manifest["m/m.fp32.ada.engine"]
    assert (rewrites(engine), engine["kept"]) == ({"onnx_definition": 1}, [])
    assert "nothing to diagnose" in project.run("diagnose", "m").out


def test_the_rounds_are_limited(project):
    operators = ["Abs", "Neg", "Relu", "Sigmoid", "Sin", "Cos", "Tanh", "Erf", "Atan", "Floor", "Ceil"][
        : MAX_ROUNDS + 1
    ]
    chain = "  ".join(f"t{index + 1} = {op}(t{index})" for index, op in enumerate(operators))
    text = f"(float[batch, 2] t0) => (float[batch, 2] t{MAX_ROUNDS + 1}) {{ {chain} }}"
    set_up(project, model(text, 18), "no 16 bits", precisions=["fp16"])
    assert f"node '{operators[-1]}_t{MAX_ROUNDS + 1}'" in project.make("--no-check", code=1).error
