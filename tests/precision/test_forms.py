"""The two forms of an int8 or fp8 graph: fp16 throughout, and the one that TensorRT-RTX needs."""

import numpy as np
import onnx
import pytest

from enginebuild.common.filenames import MODEL
from enginebuild.graphs import files, nodes, typing
from tests.precision.bench import TOLERANCE, Bench, mlp, model, rand
from tests.precision.test_convert import ENDS, SUBGRAPHS, W, trained
from tests.precision.test_mend import fragile
from tests.precision.test_placement import quantised_inputs, residual

PRECISIONS = ["int8", "fp8"]


def types(bench, *ops):
    """The types that the nodes of these operators write."""
    graph = files.read(bench.result / MODEL)
    typing.infer(graph)
    return {nodes.type_name(node.outputs[0]) for node in nodes.every(graph) if node.op in ops}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("source", "between"), [(mlp(opset=13), "float16"), (residual(), "float32")], ids=["mlp", "cnn"]
)
def test_fp16_throughout_and_then_widened(tmp_path, precision, source, between):
    bench = Bench(tmp_path, source)
    facts = bench.convert(precision, fp16_layers=True)
    assert (facts["kept"], facts["share"], facts["fp16_layers"]) == ([], 1, True)
    assert types(bench, "MatMul", "Conv", "DequantizeLinear", "Add", "Relu", "LeakyRelu") == {"float16"}
    assert len(bench.nodes("Cast")) == 2  # at the ends
    error = bench.error()
    scales = quantised_inputs(bench)
    assert error < TOLERANCE[precision]
    bench.build()

    assert bench.widen() == {"inputs": facts["inputs"], "outputs": facts["outputs"]}
    assert types(bench, "MatMul", "Conv", "DequantizeLinear", "Add") == {"float32"}
    assert types(bench, "Relu", "LeakyRelu") == {between}
    assert quantised_inputs(bench) == scales
    assert bench.error() == pytest.approx(error, rel=0.2)
    bench.build()


@pytest.mark.parametrize("kind", SUBGRAPHS)
def test_widening_reaches_subgraphs(tmp_path, kind):
    constants = {"zero": 0.0, "three": np.int64(2), "yes": np.bool_(True), "axis": np.int64([0])}
    used = {name: value for name, value in constants.items() if name in SUBGRAPHS[kind]}
    samples = [{"x": sign * rand(4, 64)} for sign in (1, -1)]
    bench = Bench(tmp_path, model(ENDS + SUBGRAPHS[kind], w=W, v=W.T.copy(), **used), samples)
    bench.convert("int8", fp16_layers=True)
    assert types(bench, "MatMul") == {"float16"}
    bench.widen()
    assert types(bench, "MatMul") == {"float32"}
    assert bench.error() < 0.05
    bench.build()


def test_widening_an_fp16_source_with_a_kept_node_and_fp16_ends(tmp_path):
    text = ENDS.replace("float", "float16") + "{ t = Tanh(x) h = MatMul(x, w) s = Add(h, t) y = MatMul(s, w) }"
    bench = Bench(tmp_path, model(text, w=W.astype(np.float16)))
    assert bench.convert("int8", fp16_layers=True, keep_fp32=["t", "s"])["kept"] == ["t", "s"]
    assert bench.widen() == bench.signature
    assert bench.error() < 0.05


def test_scales_too_small_for_fp16_keep_their_layer_in_fp32(tmp_path):
    bench = Bench(tmp_path, model(ENDS + "{ h = MatMul(x, w) y = Mul(h, k) }", w=W * 1e-3, k=1e3))
    assert bench.convert("int8", fp16_layers=True)["share"] == 1
    assert types(bench, "MatMul") == {"float32"}
    assert bench.error() < 0.03


@pytest.mark.parametrize("precision", PRECISIONS)
def test_mending_keeps_the_form(tmp_path, precision):
    bench = Bench(tmp_path, fragile())
    facts = bench.mend(precision, fp16_layers=True)
    assert (facts["kept"], facts["fp16_layers"]) == (["h2"], True)
    assert types(bench, "MatMul") == {"float16"}
    assert bench.error() < TOLERANCE[precision]


def test_trained_scales_have_one_form(tmp_path):
    bench = Bench(tmp_path, trained())
    assert "fp16_layers" not in bench.convert("int8", fp16_layers=True)
    assert types(bench, "MatMul") == {"float32"}


def test_a_graph_whose_opset_cannot_be_raised_gets_the_fp32_form(tmp_path, monkeypatch):
    def refuse(model, opset):
        raise RuntimeError("no adapter")

    monkeypatch.setattr(onnx.version_converter, "convert_version", refuse)
    bench = Bench(tmp_path, mlp())
    assert "fp16_layers" not in bench.convert("int8", fp16_layers=True)
    assert types(bench, "MatMul") == {"float32"}
    assert "needs opset 19" in bench.warnings[0]
