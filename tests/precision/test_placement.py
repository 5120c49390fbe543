"""Where int8 and fp8 get their Q/DQ nodes."""

import numpy as np
import pytest

from enginebuild.common.filenames import MODEL
from enginebuild.graphs import files, nodes
from tests.precision.bench import TOLERANCE, Bench, mlp, model, rand

MAPS = "(float[batch, 32, 8, 8] x) => (float[batch, ?, ?, ?] y)"


def kernel(outputs=32, inputs=32, size=1, seed=0):
    return rand(outputs, inputs, size, size, seed=seed, scale=(2 / inputs / size**2) ** 0.5)


def convolutions(body, **weights):
    """A model in which the weights u, v and w are 1 x 1 kernels."""
    usual = {name: kernel(seed=seed) for seed, name in enumerate("uvw") if f", {name})" in body}
    return model(f"{MAPS} {{ {body} }}", **{**usual, **weights})


def residual():
    """A block that projects its skip, a block that does not, and a pooled head."""
    return convolutions("""
        a = Conv(x, u) r = Relu(a) b = Conv(r, v) skip = Conv(x, w) first = Add(b, skip) t = Relu(first)
        c = Conv(t, v) second = Add(t, c) s = Relu(second) pool = GlobalAveragePool(s) y = Conv(pool, u)""")


def quantised_inputs(bench):
    """The scale of each activation that a node reads through Q/DQ, by the node's name and the input's index."""
    found = {}
    for node in nodes.every(files.read(bench.result / MODEL)):
        for index, tensor in enumerate(node.inputs):
            dequantise = nodes.producer(tensor, "DequantizeLinear")
            if dequantise and nodes.producer(dequantise.inputs[0], "QuantizeLinear"):
                found[node.name, index] = float(nodes.value(dequantise.inputs[1]))
    return found


def sites(bench):
    layers = {node.name for op in ("Conv", "MatMul") for node in bench.nodes(op)}
    return {(name, index) for name, index in quantised_inputs(bench) if name not in layers}


@pytest.mark.parametrize(("precision", "pooling"), [("int8", {("pool", 0)}), ("fp8", set())])
def test_skip_inputs_and_pooling_are_quantised(tmp_path, precision, pooling):
    bench = Bench(tmp_path, residual())
    assert bench.convert(precision)["kept"] == []
    assert sites(bench) == {("first", 1), ("second", 0), *pooling}
    assert len(bench.nodes("QuantizeLinear")) == 5 + len(pooling)  # `second` shares the pair of `c`
    assert bench.error() < TOLERANCE[precision]
    bench.build()


def test_layers_alone(tmp_path):
    bench = Bench(tmp_path, residual())
    assert bench.convert("int8", placement="layers")["share"] == 1
    assert sites(bench) == set()


@pytest.mark.parametrize(
    ("kept", "gone"), [("b", ("first", 1)), ("second", ("second", 0)), ("y", ("pool", 0)), ("pool", ("pool", 0))]
)
def test_a_site_goes_when_it_or_its_layer_is_kept(tmp_path, kept, gone):
    bench = Bench(tmp_path, residual())
    bench.convert("int8", keep_fp32=[kept])
    assert sites(bench) == {("first", 1), ("second", 0), ("pool", 0)} - {gone}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("c = Conv(x, w) g = Sigmoid(c) s = Mul(c, g) y = Add(x, s)", {("y", 0)}),
        ("c = Conv(x, w) r = Relu(c) y = Add(c, r)", set()),
        ("c = Conv(x, w) t = Tanh(c) y = Add(x, t)", set()),
        ("c = Conv(x, w) m = ReduceMean(x) y = Add(c, m)", set()),
        ("c = Conv(x, w) r = Relu(c) p = MaxPool<kernel_shape = [2, 2]>(r) y = Conv(p, v)", {("p", 0)}),
        ("c = Conv(x, w) t = Tanh(c) y = MaxPool<kernel_shape = [2, 2]>(t)", set()),
    ],
)
def test_only_what_can_be_fused(tmp_path, body, expected):
    bench = Bench(tmp_path, convolutions(body))
    bench.convert("int8")
    assert sites(bench) == expected


@pytest.mark.parametrize("fill", [-np.inf, -3e38])
def test_pooling_after_padding_with_infinity_stays_in_floats(tmp_path, fill):
    body = "e = Pad(x, pads, fill) p = MaxPool<kernel_shape = [2, 2]>(e) y = Conv(p, v)"
    bench = Bench(tmp_path, convolutions(body, pads=np.int64([0, 0, 0, 0, 0, 0, 1, 1]), fill=fill))
    bench.convert("int8")
    assert sites(bench) == set()
    assert bench.error() < 0.03


def test_a_concat_and_its_inputs_have_one_scale(tmp_path):
    body = "a = Conv(x, u) j = Concat<axis = 1>(x, a) b = Conv(j, wide) k = Concat<axis = 1>(j, b) y = Conv(k, wider)"
    bench = Bench(tmp_path, convolutions(body, wide=3 * kernel(inputs=64), wider=kernel(inputs=96)))
    bench.convert("int8", placement="layers")
    own_scales = set(quantised_inputs(bench).values())
    bench.convert("int8")
    assert len(own_scales) == 3
    assert set(quantised_inputs(bench).values()) == {max(own_scales)}


def test_max_pooling_does_not_change_the_scale(tmp_path):
    bench = Bench(tmp_path, convolutions("n = Sub(x, k) p = MaxPool<kernel_shape = [2, 2]>(n) y = Conv(p, v)", k=1.0))
    bench.convert("int8")
    scales = quantised_inputs(bench)
    assert scales["p", 0] == scales["y", 0]


def harmful_skip():
    """The skip is small values on a large offset, which is then taken away."""
    body = "a = Conv(x, u) b = Conv(a, v) c = Conv(b, w) o = Add(x, k) s = Add(c, o) y = Sub(s, k)"
    return convolutions(body, k=900.0)


def test_mending_removes_a_site_that_does_harm(tmp_path):
    bench = Bench(tmp_path, harmful_skip())
    bench.convert("int8")
    assert bench.error() > TOLERANCE["int8"]
    assert bench.mend("int8")["kept"] == ["c"]
    assert sites(bench) == set()
    assert bench.error() < TOLERANCE["int8"]


@pytest.mark.parametrize("placement", ["nvidia", "layers"])
@pytest.mark.parametrize(
    ("node", "weight"),
    [
        ("Conv(h, k)", kernel(outputs=16)),
        ("Conv<group = 2>(h, k)", kernel(outputs=64)),
        ("Conv(h, k)", kernel(outputs=17, inputs=64, size=6)),
        ("ConvTranspose(h, k)", kernel(outputs=64)),
    ],
    ids=["narrow", "grouped", "large window", "transposed"],
)
def test_no_fp8_where_there_is_no_kernel(tmp_path, placement, node, weight):
    first = kernel(outputs=32 if len(weight) == 16 else 64, size=3)
    bench = Bench(tmp_path, convolutions(f"h = Conv(x, first) y = {node}", first=first, k=weight))
    facts = bench.convert("fp8", placement=placement)
    assert (facts["kept"], list(quantised_inputs(bench))) == (["y"], [("h", 0)])
    assert ["no fp8 kernel for y" in warning for warning in bench.warnings] == [True] * (facts["share"] < 0.5)


def test_narrow_layers_stay_in_floats_unless_they_are_most_of_the_model(tmp_path):
    text = "(float[batch, 64] x) => (float[batch, 2] y) { h = MatMul(x, w) y = MatMul(h, v) }"
    bench = Bench(tmp_path, model(text, w=rand(64, 64), v=rand(64, 2)))
    assert bench.convert("int8")["kept"] == ["y"]
    assert bench.convert("int8", placement="layers")["kept"] == []
    assert bench.convert("int4")["kept"] == []
    assert Bench(tmp_path, mlp(width=8)).convert("int8")["share"] == 1


def test_an_rgb_stem_is_int8_and_a_thin_convolution_is_not(tmp_path):
    text = "(float[batch, 3, 8, 8] x) => (float[batch, 3, 4, 4] y) { a = Conv(x, u) b = Conv(a, v) c = Conv(b, w) "
    weights = {"u": kernel(inputs=3, size=3), "v": kernel(outputs=20, size=3), "w": kernel(outputs=3, inputs=20)}
    assert Bench(tmp_path, model(text + "y = Relu(c) }", **weights)).convert("int8")["kept"] == ["c"]
