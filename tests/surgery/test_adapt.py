"""What adapt makes of the forms that parsers refuse. The real builder builds each result.

Where a test names a version of classic TensorRT, its refusal comes from a fake. The others are the real parser's.
"""

import ml_dtypes
import numpy as np
import onnx
import pytest
import tensorrt_rtx

from enginebuild.graphs import files
from enginebuild.precision import emulate
from enginebuild.steps import adapt
from tests import fake_parser
from tests.jobs import job
from tests.surgery.workshop import Prepared, cases, model, noise, run, walk


@pytest.fixture
def parser_10_3(monkeypatch):
    monkeypatch.setattr(tensorrt_rtx, "OnnxParser", fake_parser.parser_class(tensorrt_rtx.OnnxParser, "10.3"))


def half(*shape):
    return noise(*shape, dtype=np.float16)


@cases(
    slice_assignment=model(
        '(float[4, 3] x, float[2, 3] u) => (float[4, 3] y) { y = ScatterND<reduction="none">(x, i, u) }', i=[[0], [2]]
    ),
    scatter_inside_if=model(
        """(float[4] x, float[1] u, bool c) => (float[4] y) { y = If(c) <
        then_branch = a () => (float[4] p) { p = ScatterND<reduction="none">(x, i, u) },
        else_branch = b () => (float[4] q) { q = Neg(x) }> }""",
        i=[[1]],
    ),
    capitals=model('(float[n, 4] x) => (float[n, 3] y) { y = Einsum<equation="Ba,ab->Bb">(x, w) }', w=noise(4, 3)),
    eye=model("(float[n, 4] x) => (float[n, 4] y) { e = EyeLike<k=1>(x)  y = Add(x, e) }"),
    integer_exponent=model("(float[n, 4] x) => (float[n, 4] y) { y = Pow(x, k) }", k=np.int64(3)),
    integer_base=model(
        "(int64[n, 4] x) => (int64[n, 4] y) { a = Add(x, big)  y = Pow(a, k) }", big=np.int64(1001), k=np.int64(3)
    ),
    integer_relu=model("(int32[n, 4] x) => (int32[n, 4] y) { a = Sub(x, k)  y = Relu(a) }", k=np.int32([-2, 0, 1, 3])),
)
def test_a_refused_form_is_respelt(tmp_path, source, parser_10_3):
    prepared = Prepared(tmp_path, source)
    assert not prepared.rewrites
    assert len(prepared.adapt().rewrites) == 1
    prepared.assert_equal().build()


def test_an_equation_with_no_arrow_keeps_the_order_of_its_result(tmp_path):
    """onnxruntime can't run the source, so numpy is the reference."""
    x = noise(2, 4)
    w = noise(4, 3)
    source = model('(float[2, 4] x) => (float[3, 2] y) { y = Einsum<equation="ak,kZ">(x, w) }', w=w)
    prepared = Prepared(tmp_path, source).adapt()
    got = run(prepared.path, {"x": x})[0]
    wanted = np.einsum("ak,kZ", x, w)
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    np.testing.assert_allclose(got, wanted, atol=1e-6)
    prepared.build()


def widen(prepared):
    """One round of adapt, which must keep the results to within a rounding. Returns its facts."""
    before = prepared.path
    step = job(prepared.tmp_path, {"refused": prepared.try_building()["refused"]}, model=prepared.folder)
    facts = adapt.run(step)
    assert [(each["name"], each["count"]) for each in facts["rewrites"]] == [("refused_16_bit", len(facts["kept"]))]
    prepared.folder = step.out
    assert onnx.load(before).graph.input == prepared.graph.input
    assert onnx.load(before).graph.output == prepared.graph.output
    if not any(op.startswith("Random") for op in prepared.ops):
        got, wanted = (
            emulate.runner(files.read(path), step.scratch)(prepared.feeds()) for path in (prepared.path, before)
        )
        for name in wanted:
            np.testing.assert_array_equal(got[name], wanted[name], strict=True)
    return facts


@cases(
    instance_norm=model(
        "(bfloat16[n, 4, 3] x) => (bfloat16[n, 4, 3] y) { y = InstanceNormalization(x, w, w) }",
        22,
        w=noise(4, dtype=ml_dtypes.bfloat16),
    ),
    gemm=model("(float16[n, 4] x) => (float16[n, 4] y) { y = Gemm<beta=0.5>(x, w, b) }", w=half(4, 4), b=half(4)),
    gru=model("(float16[n, 2, 4] x) => (float16[n, 1, 2, 4] y) { y = GRU<hidden_size=4>(x, w, w) }", w=half(1, 12, 4)),
    lstm_with_omitted_tensors=model(
        """(float16[n, 2, 4] x, float16[1, 2, 4] h) => (float16[1, 2, 4] y) {
        "", y = LSTM<hidden_size=4>(x, w, w, "", "", h) }""",
        w=half(1, 16, 4),
    ),
    celu=model("(float16[n, 4] x) => (float16[n, 4] y) { y = Celu(x) }", 28),
    typed_by_attribute=model("(bfloat16[n, 4] x) => (bfloat16[n, 4] y) { y = RandomNormalLike<dtype=16>(x) }", 22),
    gemm_inside_if=model(
        """(float16[2, 4] x, bool c) => (float16[2, 4] y) { y = If(c) <
        then_branch = a () => (float16[2, 4] p) { p = Gemm<alpha=0.5>(x, w) },
        else_branch = b () => (float16[2, 4] q) { q = MatMul(x, w) }> }""",
        w=half(4, 4),
    ),
)
def test_a_refused_16_bit_node_is_kept_in_fp32(tmp_path, source, parser_10_3):
    prepared = Prepared(tmp_path, source)
    assert len(widen(prepared)["kept"]) == 1
    onnx.checker.check_model(prepared.path, full_check=True)
    prepared.build()


def test_nodes_like_the_refused_one_go_with_it_and_no_others(tmp_path, parser_10_3):
    text = """(float16[n, 4] x) => (float16[n, 4] y) {
        a = Gemm<alpha=0.5>(x, w, bias)
        b = Gemm<alpha=1.0, beta=1.0>(a, w, bias)
        c = Gemm<alpha=2.0, transB=1>(b, w)
        y = Gemm(c, w) }"""
    prepared = Prepared(tmp_path, model(text, w=half(4, 4), bias=half(4)))
    facts = widen(prepared)
    assert (facts["kept"], facts["share"]) == (["Gemm_a", "Gemm_c"], 0.5)
    types = {tensor.name: tensor.data_type for tensor in prepared.graph.initializer}
    weights = [types[node.input[1]] for node in walk(prepared.graph) if node.op_type == "Gemm"]
    assert weights == [onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16] * 2
    prepared.build()


@cases(
    in_fp32=model("(float[40, 40] x) => (float y) { y = Det(x) }"),
    a_plugin=model("(float16[2] x) => (float16[2] y) { y = acme.Warp(x) }"),
)
def test_what_cannot_be_widened_gives_no_graph(tmp_path, source):
    prepared = Prepared(tmp_path, source)
    step = job(tmp_path, {"refused": prepared.try_building()["refused"]}, model=prepared.folder)
    assert adapt.run(step)["rewrites"] == []
    assert not list(step.out.iterdir())
