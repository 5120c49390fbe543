"""Split products are exact where factors are rounded to TF32. Here that is faked; tests/gpu has the real rounding."""

import re

import numpy as np
import onnx
import pytest

from tests.models import ADA
from tests.surgery.lacking import CASES, PRODUCTS
from tests.surgery.workshop import Prepared, model, noise, run


def run_with_fake_tf32(path, feeds):
    """Run a graph with each factor of a product rounded to float16, which has the mantissa of TF32.

    The factor is first scaled, since a low part would underflow.
    """
    source = onnx.load(path)
    graph = source.graph
    graph.initializer.append(onnx.numpy_helper.from_array(np.float32(1024), "scale"))
    written = []
    for node in graph.node:
        if node.op_type in ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"):
            for index in range(2):
                scaled, half, single, rounded = (f"{node.name} {index} {step}" for step in range(4))
                written += [
                    onnx.helper.make_node("Mul", [node.input[index], "scale"], [scaled]),
                    onnx.helper.make_node("Cast", [scaled], [half], to=onnx.TensorProto.FLOAT16),
                    onnx.helper.make_node("Cast", [half], [single], to=onnx.TensorProto.FLOAT),
                    onnx.helper.make_node("Div", [single, "scale"], [rounded]),
                ]
                node.input[index] = rounded
        written.append(onnx.NodeProto.FromString(node.SerializeToString()))
    del graph.node[:]
    graph.node.extend(written)
    return run(source.SerializeToString(), feeds)


def without_tf32(tmp_path, source):
    prepared = Prepared(tmp_path, source)
    prepared.builder["options"] = {"tf32": False}
    return prepared.adapt_until_built()


def test_every_kind_of_product_is_split(tmp_path):
    with pytest.raises(AssertionError):
        PRODUCTS.assert_right(run_with_fake_tf32(Prepared(tmp_path, PRODUCTS.source).path, PRODUCTS.feeds))
    PRODUCTS.assert_right(run_with_fake_tf32(without_tf32(tmp_path, PRODUCTS.source).path, PRODUCTS.feeds))


def test_vectors_transposes_and_a_shared_weight_at_an_old_opset(tmp_path):
    source = model(
        """(float[4, n] x) => (float[n, 4] a, float[n, 4] b, float[4, n] c, float[n] d, float[n] e) {
        a = Gemm<transA=1>(x, w, v)  b = MatMul(a, w)  c = MatMul(w, x)  d = MatMul(b, v)  e = MatMul(v, x) }""",
        9,
        w=noise(4, 4),
        v=noise(4),
    )
    prepared = without_tf32(tmp_path, source).assert_equal()
    assert sum(np.prod(weight.dims) == 3 * 16 for weight in prepared.graph.initializer) == 2  # once for each side


def test_the_products_that_a_rewrite_writes_are_split_too(tmp_path):
    case = CASES["crop_and_resize"]
    case.assert_right(run_with_fake_tf32(without_tf32(tmp_path, case.source).path, case.feeds))


def test_infinities_and_huge_numbers_stay_as_they_are(tmp_path):
    source = model(
        "(float[4, 2] x) => (float[4, 3] y) { y = MatMul(x, w) }", w=np.float32([[1, 0.3, 1], [2, 0.7, np.inf]])
    )
    x = np.float32([[np.inf, 1], [-1e33, 1], [np.nan, 1], [1, -1]])
    prepared = without_tf32(tmp_path, source).assert_equal(x=x)
    too_large_to_split = {"x": np.full((4, 2), -1e38, np.float32)}
    np.testing.assert_allclose(run(prepared.path, too_large_to_split), run(prepared.source, too_large_to_split), 2**-11)


def test_only_fp32_products_are_split_and_a_recurrent_layer_is_warned_of(tmp_path):
    source = model(
        """(float[2, 1, 4] x) => (float16[2, 1, 4] a, float[2, 1, 4] b, float[2, 1, 1, 4] c) {
        h = Cast<to=10>(x)  a = MatMul(h, half)
        q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  b = MatMul(d, w)
        c = RNN<hidden_size=4>(x, r, r) }""",
        half=noise(4, 4, dtype=np.float16),
        w=noise(4, 4),
        r=noise(1, 4, 4),
        s=np.float32(0.1),
        z=np.int8(0),
    )
    prepared = without_tf32(tmp_path, source)
    assert not prepared.rewrites
    [warning] = prepared.warnings
    assert warning.startswith("`tf32: false` does not reach 'RNN_c'")


def test_make_splits_products_last_and_only_for_the_target_that_asks(project):
    """The rewrite of the assignment has to recognise the MatMul, so it must come before the split."""
    project.write("m.onnx", CASES["masked_rows_through_a_layer"].source)
    m = {"onnx": "m.onnx", "profiles": {"default": {"p": 3}}}
    project.spec({"m": m}, targets={"ada": ADA, "exact": {**ADA, "options": {"tf32": False}}})
    project.make()

    def rewrites(target):
        return {each["name"]: each["count"] for each in project.manifest[f"m/m.fp32.{target}.engine"]["rewrites"]}

    assert rewrites("ada") == {"masked_assignment": 1}
    assert rewrites("exact") == {"masked_assignment": 1, "split_products": 1}


def test_every_make_says_which_products_are_not_split(project):
    text = """
        <ir_version: 8, opset_import: ["": 18]>
        g (float[3, 1, 1] x) => (float[3, 1, 1, 1] y) <float[1, 1, 1] w = {0.5}> { y = RNN<hidden_size=1>(x, w, w) }"""
    project.write("m.onnx", onnx.parser.parse_model(text))
    project.spec({"m": {"onnx": "m.onnx", "options": {"tf32": False}}}, targets={"ada": ADA})
    project.make()
    assert re.search("caveat: .*`tf32: false` does not reach", project.run("make").text)
