"""The operators that TensorRT-RTX lacks are rewritten to equal graphs, which the real builder builds."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from enginebuild.steps import adapt
from tests.jobs import job
from tests.surgery.lacking import ASSIGNMENTS, CASES, MASK, assignment
from tests.surgery.workshop import Prepared, failure, model, noise, run


def outputs(prepared, feeds):
    """onnxruntime is some opsets behind ONNX."""
    graph = onnx.load(prepared.path)
    if graph.opset_import[0].version > 22:
        return ReferenceEvaluator(graph).run(None, feeds)
    return run(prepared.path, feeds)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_rewrite_is_equal_and_builds(tmp_path, case):
    prepared = Prepared(tmp_path, case.source)
    assert not prepared.rewrites
    prepared.adapt_until_built(**case.ranges(prepared))
    assert prepared.rewrites == set(case.rewrites.split())
    onnx.checker.check_model(prepared.path, full_check=True)
    case.assert_right(outputs(prepared, case.feeds))


def adapted(tmp_path, source, **params):
    """The graph after one adapt step, with no builder asked."""
    prepared = Prepared(tmp_path, source)
    step = job(tmp_path, {"refused": {"nodes": [], "operators": []}, **params}, model=prepared.folder)
    prepared.rewrites = {each["name"] for each in adapt.run(step)["rewrites"]}
    prepared.folder = step.out
    return prepared


NON_ZERO = {"nodes": [], "operators": ["NonZero"]}


@pytest.mark.parametrize("body", ASSIGNMENTS.values(), ids=ASSIGNMENTS)
def test_an_assignment_by_an_empty_or_a_full_mask(tmp_path, body):
    prepared = adapted(tmp_path, assignment(body), refused=NON_ZERO)
    for value in (False, True):
        prepared.assert_equal(x=noise(2, 3, 4), m=np.full((2, 3), value))


@pytest.mark.parametrize("mixing", ["new = Softmax<axis=0>(a)", "mean = ReduceMean(a, zero)  new = Sub(a, mean)"])
def test_rows_that_depend_on_each_other_keep_their_non_zero(tmp_path, mixing):
    body = f"n = NonZero(m)  at = Transpose<perm=[1, 0]>(n)  a = GatherND(x, at)  {mixing}  y = ScatterND(x, at, new)"
    prepared = adapted(tmp_path, assignment(body), refused=NON_ZERO)
    assert "NonZero" in prepared.ops
    prepared.assert_equal(x=noise(2, 3, 4), m=MASK)


def test_only_the_top_k_that_was_refused_counts_ranks(tmp_path):
    source = model(
        """(float[n] x, float[m] w) => (float[n] y, float[m] z) {
        k = Shape(x)  y, i = TopK(x, k)  few = Shape(w)  z, j = TopK(w, few) }"""
    )
    prepared = Prepared(tmp_path, source).adapt_until_built(n=[1, 10, 5000])
    assert [node.name for node in prepared.graph.node if node.op_type == "TopK"] == ["TopK_z"]


@pytest.mark.skipif(not onnx.defs.has("GeGLU"), reason="this onnx has no vector Gemm")
def test_a_definition_replaces_only_the_form_that_was_refused(tmp_path):
    source = model(
        "(float[4] v, float[2, 4] x) => (float[4] a, float[2, 4] b) { a = Gemm(v, w)  b = Gemm(x, w) }",
        29,
        w=noise(4, 4),
    )
    prepared = Prepared(tmp_path, source).adapt_until_built()
    assert (prepared.rewrites, prepared.ops.count("Gemm")) == ({"onnx_definition"}, 1)
    prepared = Prepared(tmp_path, source)
    prepared.builder["options"] = {"tf32": False}
    assert prepared.adapt_until_built().rewrites == {"onnx_definition", "split_products"}


@pytest.mark.skipif(not onnx.defs.has("Pack"), reason="this onnx has no Pack")
def test_packing_bytes(tmp_path):
    source = model("(uint8[8] x) => (uint8[3] y) { y = Pack<bits=3>(x) }", 29)
    prepared = Prepared(tmp_path, source).adapt_until_built()
    assert outputs(prepared, {"x": np.arange(8, dtype=np.uint8)})[0].tolist() == [136, 198, 250]


def test_an_operator_that_onnx_does_not_define_is_explained(tmp_path):
    """As in an onnx that is older than the operator, there is no Pack at this opset."""
    source = model("(uint8[8] x) => (uint8[3] y) { y = Pack<bits=3>(x) }", 21)
    assert "does not define node 'Pack_y'" in failure(tmp_path, source)


@pytest.mark.skipif(not onnx.defs.has("BitCast"), reason="this onnx has no BitCast")
def test_a_bit_cast_between_bytes(tmp_path):
    source = model("(uint8[4] x) => (int8[4] s, uint8[4] y) { s = BitCast<to=3>(x)  y = BitCast<to=2>(s) }", 26)
    prepared = Prepared(tmp_path, source)
    x = np.uint8([0, 127, 128, 255])
    assert [each.tolist() for each in outputs(prepared, {"x": x})] == [[0, 127, -128, -1], x.tolist()]
    prepared.build()


def test_what_a_builder_may_compute_wrongly_is_rewritten_only_after_a_miss(tmp_path):
    source = model(
        """(float[n, 3, 4] x, int64 k) => (float[n, 3, 4] a, bool[n, 3, 4] b, int32[n, 3, 4] c) {
        a = Trilu(x, k)  m = Less(x, a)  b = Trilu<upper=0>(m)  p = MatMul(x, w)  c = Cast<to=6>(p) }""",
        w=9 * noise(4, 4),
    )
    assert not adapted(tmp_path, source, refused={"nodes": [], "operators": ["Cast", "Trilu"]}).rewrites
    prepared = adapted(tmp_path, source, after_miss=True)
    assert prepared.rewrites == {"trilu", "product_cast"}
    prepared.assert_equal(k=np.array(-1)).assert_equal(k=np.array(2)).build()


@pytest.mark.parametrize(("p", "ops"), [(1, ["Abs", "GlobalLpPool"]), (2, ["GlobalLpPool"])])
def test_a_global_norm_of_odd_order_is_given_absolute_values(tmp_path, p, ops):
    source = model(f"(float[n, 2, 3, 3] x) => (float[n, 2, 1, 1] y) {{ y = GlobalLpPool<p={p}>(x) }}")
    prepared = Prepared(tmp_path, source).assert_equal()
    assert prepared.ops == ops
    prepared.build()


def test_the_parser_never_tries_the_roi_align_plugin_of_rtx(tmp_path):
    """That needs a GPU, so the same step would have two results."""
    prepared = Prepared(tmp_path, CASES["roi_align"].source)
    for _ in range(2):
        refused = prepared.try_building()["refused"]
        assert refused["operators"] == ["RoiAlign"]
        assert "roiAlignPlugin" not in refused["message"]
