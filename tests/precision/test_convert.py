"""The convert step."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from enginebuild.common.filenames import MODEL
from enginebuild.errors import StepError
from enginebuild.graphs import files, nodes
from tests.precision.bench import TOLERANCE, Bench, mlp, model, rand

LOW = ["fp16", "bf16", "int8", "fp8", "int4"]
ENDS = "(float[batch, 64] x) => (float[batch, 64] y)"
W = rand(64, 64, scale=0.125)


def cnn(opset=18):
    return model(
        """(float[batch, 16, 8, 8] x) => (float[batch, 10] y) {
            c = Conv<pads = [1, 1, 1, 1]>(x, kernel, bias)
            r = Relu(c)
            p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)
            d = Conv<group = 32>(p, depthwise)
            u = ConvTranspose<strides = [2, 2]>(d, up)
            z = Resize<mode = "linear">(u, roi, scales)
            a = GlobalAveragePool(z)
            f = Flatten(a)
            y = Gemm<transB = 1>(f, dense, offset)
        }""",
        opset,
        kernel=rand(32, 16, 3, 3, scale=0.1),
        bias=rand(32),
        depthwise=rand(32, 1, 1, 1),
        up=rand(32, 16, 2, 2, scale=0.2),
        roi=np.float32([]),
        scales=np.float32([1, 1, 1.5, 1.5]),
        dense=rand(10, 16),
        offset=rand(10, scale=0.1),
    )


SUBGRAPHS = {
    "if": """{ s = ReduceSum<keepdims = 0>(x) c = Greater(s, zero)
        y = If(c) <then_branch = t () => (float[batch, 64] a) { r = Relu(x) a = MatMul(r, w) },
                   else_branch = e () => (float[batch, 64] b) { b = MatMul(x, v) }> }""",
    "loop": """{ y = Loop(three, yes, x) <
        body = l (int64 i, bool go, float[batch, 64] h) => (bool on, float[batch, 64] o) {
        on = Identity(go) a = MatMul(h, w) r = Tanh(a) o = MatMul(r, v) }> }""",
    "scan": """{ u = Unsqueeze(x, axis) y = Scan(x, u) <num_scan_inputs = 1,
        body = s (float[batch, 64] h, float[batch, 64] e) => (float[batch, 64] o) {
        a = MatMul(h, w) r = Add(a, e) o = MatMul(r, v) }> }""",
}


@pytest.mark.parametrize("precision", LOW)
@pytest.mark.parametrize("opset", [11, 18])
def test_each_precision_builds_within_its_tolerance_with_the_same_ends(tmp_path, precision, opset):
    bench = Bench(tmp_path, mlp(opset=opset))
    facts = bench.convert(precision)
    assert facts == {**bench.signature, "kept": [], "share": 1.0}
    assert TOLERANCE[precision] / 200 < bench.error() < TOLERANCE[precision]
    assert [output["dtype"] for output in bench.build()["outputs"]] == ["float32"]


@pytest.mark.parametrize("precision", LOW[:4])
def test_a_cnn(tmp_path, precision):
    bench = Bench(tmp_path, cnn(opset=13))
    kept = {"fp16": [], "bf16": ["u"], "int8": ["d", "y"], "fp8": ["c", "d", "u"]}
    assert bench.convert(precision)["kept"] == kept[precision]
    assert bench.error() < TOLERANCE[precision]
    bench.build()


@pytest.mark.parametrize("precision", LOW)
@pytest.mark.parametrize("kind", SUBGRAPHS)
def test_layers_inside_subgraphs(tmp_path, precision, kind):
    constants = {"zero": 0.0, "three": np.int64(2), "yes": np.bool_(True), "axis": np.int64([0])}
    used = {name: value for name, value in constants.items() if name in SUBGRAPHS[kind]}
    samples = [{"x": sign * rand(4, 64)} for sign in (1, -1)]
    bench = Bench(tmp_path, model(ENDS + SUBGRAPHS[kind], w=W, v=W.T.copy(), **used), samples)
    assert bench.convert(precision)["share"] == 1
    assert TOLERANCE[precision] / 200 < bench.error() < TOLERANCE[precision]
    bench.build()


@pytest.mark.parametrize("precision", LOW)
def test_the_same_bytes_every_time(tmp_path, precision):
    first = Bench(tmp_path, mlp())
    second = Bench(tmp_path, mlp())
    assert first.convert(precision) == second.convert(precision)
    assert first.bytes == second.bytes


@pytest.mark.parametrize("precision", LOW)
def test_weights_in_a_side_file(tmp_path, monkeypatch, precision):
    bench = Bench(tmp_path, mlp())
    bench.convert(precision)
    inline = bench.error()
    monkeypatch.setattr(files, "INLINE_BYTES", 0)
    files.write(files.read(bench.source / MODEL), bench.source / MODEL)
    bench.convert(precision)
    assert list(bench.result.glob("*.data"))
    assert bench.error() == pytest.approx(inline, rel=0.01)


@pytest.mark.parametrize("precision", ["int8", "fp8", "int4"])
@pytest.mark.parametrize("body", ["t = Transpose(w) y = MatMul(x, t)", "y = Gemm<transB = 1>(x, w)"])
def test_a_transposed_weight_gets_a_scale_for_each_output(tmp_path, precision, body):
    uneven = W * np.float32([100] + [1] * 63)[:, None]
    source = model(
        f"(float[batch, 64] x) => (float[batch, 63] z) {{ {body} z = Gather<axis = 1>(y, rest) }}",
        w=uneven,
        rest=np.arange(1, 64),
    )
    bench = Bench(tmp_path, source)
    assert bench.convert(precision)["share"] == 1
    assert bench.error() < TOLERANCE[precision] / 2


@pytest.mark.parametrize("precision", LOW)
def test_keep_fp32_by_name_and_by_operator(tmp_path, precision):
    bench = Bench(tmp_path, mlp(depth=4))
    facts = bench.convert(precision, keep_fp32=["h[0]", "LeakyRelu"])
    assert sorted(facts["kept"]) == ["a1", "a2", "a3", "a4", "h0"]
    assert facts["share"] == 0.75
    assert files.read(bench.result / MODEL).tensors()["w0"].dtype == np.float32
    assert not bench.warnings


def test_neighbours_kept_in_fp32_have_no_cast_between_them(tmp_path):
    bench = Bench(tmp_path, mlp())
    bench.convert("fp16", keep_fp32=["h0", "a1"])
    assert bench.nodes("LeakyRelu")[0].input == bench.nodes("MatMul")[0].output


def test_a_pattern_that_keeps_nothing_is_reported(tmp_path):
    bench = Bench(tmp_path, mlp())
    bench.convert("fp16", keep_fp32=["softmax"])
    assert "'softmax' is no operator type" in bench.warnings[0]


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", "float16"), ("bf16", "bfloat16"), ("fp32", "float16")])
def test_low_precision_ends(tmp_path, precision, dtype):
    bench = Bench(tmp_path, mlp())
    facts = bench.convert(precision, io={"*": dtype})
    assert [(end["name"], end["dtype"]) for end in facts["inputs"] + facts["outputs"]] == [("x", dtype), ("y", dtype)]
    assert len(bench.nodes("Cast")) == (2 if precision == "fp32" else 0)
    assert 0 < bench.error() < TOLERANCE[precision]
    assert bench.build()["inputs"][0]["dtype"] == dtype


def test_io_that_matches_nothing(tmp_path):
    with pytest.raises(StepError, match=r"'past\*' matches no float input or output; they are x, y"):
        Bench(tmp_path, mlp()).convert("fp16", io={"past*": "float16"})


def test_a_plugin_keeps_its_types(tmp_path):
    bench = Bench(tmp_path, model(ENDS + "{ h = MatMul(x, w) p = acme.Thing(h) y = Relu(p) }", w=W))
    assert bench.convert("fp16")["share"] == 1
    [plugin] = [node for node in files.read(bench.result / MODEL).nodes if node.op == "Thing"]
    assert plugin.inputs[0].dtype == np.float32


@pytest.mark.parametrize("precision", LOW)
@pytest.mark.parametrize(("name", "dtype"), [("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16)])
def test_a_source_that_is_already_16_bit(tmp_path, precision, name, dtype):
    text = ENDS.replace("float", name) + "{ h = MatMul(x, w) f = Cast<to = 1>(h) s = Softmax(f) y = CastLike(s, h) }"
    bench = Bench(tmp_path, model(text, w=W.astype(dtype)))
    facts = bench.convert(precision)
    assert (facts["share"], facts["outputs"][0]["dtype"]) == (1, name)
    assert bench.error() < TOLERANCE[precision]


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_quantised_layers_never_sum_in_fp16(tmp_path, precision):
    bench = Bench(tmp_path, mlp())
    bench.convert(precision)
    graph = files.read(bench.result / MODEL)
    for layer in (node for node in graph.nodes if node.op == "MatMul"):
        assert [layer.i(0).op, layer.i(1).op] == ["DequantizeLinear"] * 2
        assert nodes.element_type(layer.outputs[0].dtype) != onnx.TensorProto.FLOAT16


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_operators_that_the_builder_lacks_in_16_bits(tmp_path, precision):
    body = "{ a = HardSwish(x) b = Mish(a) c = LpNormalization(b) y = MatMul(c, w) }"
    bench = Bench(tmp_path, model(ENDS + body, w=W))
    assert bench.convert(precision)["share"] == 1
    bench.build()


def trained():
    """A graph with int8 Q/DQ nodes of its own, as quantisation-aware training leaves them."""
    return model(
        ENDS + """{ q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)
        k = QuantizeLinear(w, t, z) e = DequantizeLinear(k, t, z) h = MatMul(d, e) y = Tanh(h) }""",
        w=W, s=0.0312345, t=0.0041234, z=np.int8(0),
    )  # fmt: skip


@pytest.mark.parametrize("precision", ["int8", "fp16", "bf16"])
def test_trained_scales_are_kept(tmp_path, precision):
    bench = Bench(tmp_path, trained())
    facts = bench.convert(precision)
    tensors = files.read(bench.result / MODEL).tensors()
    assert (tensors["s"].values, tensors["t"].values) == (np.float32(0.0312345), np.float32(0.0041234))
    assert len(bench.nodes("QuantizeLinear")) == 2
    assert facts["share"] == (1 if precision == "int8" else 0)
    assert bench.error() <= (0 if precision == "int8" else 0.005)
    bench.build()


def test_trained_scales_are_not_passed_off_as_another_precision(tmp_path):
    with pytest.raises(StepError, match="its own int8 Q/DQ nodes"):
        Bench(tmp_path, trained()).convert("fp8")


def test_int4_is_refused_for_a_cnn(tmp_path):
    with pytest.raises(StepError, match=r"only 0% of the weights can be int4[^$]*c: TensorRT has int4 only"):
        Bench(tmp_path, cnn()).convert("int4")


def test_a_graph_without_weights_is_no_int8_model(tmp_path):
    with pytest.raises(StepError, match="nothing here can be int8"):
        Bench(tmp_path, model(ENDS + "{ y = Relu(x) }")).convert("int8")


def test_int4_takes_an_eighth_of_the_space(tmp_path):
    bench = Bench(tmp_path, mlp(width=256))
    size = len(bench.bytes)
    bench.convert("int4")
    assert len(bench.bytes) < size / 7
    assert onnx.TensorProto.INT4 in {t.data_type for t in onnx.load_from_string(bench.bytes).graph.initializer}
