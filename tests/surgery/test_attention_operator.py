"""Attention that is written out becomes ONNX's operator, with the same outputs."""

import numpy as np
import onnx
import onnxruntime
import pytest

from enginebuild.common.filenames import MODEL
from enginebuild.steps import fuse
from tests.jobs import job
from tests.precision.bench import Bench, model, rand

pytestmark = pytest.mark.skipif(onnxruntime.__version__.startswith("1.22."), reason="onnxruntime lacks opset 23")

HEAD = "(float[b,2,n,64] q, float[b,2,m,64] k, float[b,2,m,64] v, float[b,1,1,m] mask) => (float[b,2,n,64] y)"
SWAP = "t = Transpose<perm=[0,1,3,2]>(k)"
AS_TORCH_SWAPS = """shape = Shape(k)  lead = Shape<end=2>(k)  tokens = Shape<start=2,end=3>(k)
    flat = Concat<axis=0>(any, tokens, size)  k3 = Reshape(k, flat)  t3 = Transpose<perm=[0,2,1]>(k3)
    back = Concat<axis=0>(lead, size, tokens)  t = Reshape(t3, back)"""
FORMS = {
    "eager": f"{SWAP} s = MatMul(q, t) d = Div(s, c) a = Add(mask, d) p = Softmax(a) y = MatMul(p, v)",
    "no mask": f"{SWAP} s = MatMul(q, t) p = Softmax<axis=3>(s) y = MatMul(p, v)",
    "torch": f"""{AS_TORCH_SWAPS} sq = Mul(q, c) st = Mul(c, t) s = MatMul(sq, st) a = Add(s, mask) p = Softmax(a)
        nan = IsNaN(p) safe = Where(nan, zero, p) y = MatMul(safe, v)""",
}
CONSTANTS = {"c": 0.35, "zero": 0.0, "any": np.array([-1]), "size": np.array([64])}


def fused(tmp_path, body, head=HEAD):
    source = job(tmp_path, {}).out
    onnx.save(model(f"{head} {{ {body} }}", **CONSTANTS), source / MODEL)
    step = job(tmp_path, {}, model=source)
    return fuse.run(step)["fused"], source / MODEL, step.out / MODEL


@pytest.mark.parametrize("form", FORMS)
def test_the_outputs_stay_the_same(tmp_path, form):
    count, before, after = fused(tmp_path, FORMS[form])
    operators = {node.op_type for node in onnx.load(after).graph.node}
    assert (count, "Attention" in operators, "Softmax" in operators) == (1, True, False)
    mask = np.zeros((3, 1, 1, 5), np.float32)
    mask[1, ..., 3:] = -np.inf
    if form == "torch":
        mask[2] = -np.inf
    feed = {"q": rand(3, 2, 4, 64), "k": rand(3, 2, 5, 64), "v": rand(3, 2, 5, 64, seed=1), "mask": mask}
    expected, actual = (onnxruntime.InferenceSession(path).run(None, feed)[0] for path in (before, after))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_in_fp16_it_passes_its_check_and_builds(tmp_path):
    head = HEAD.replace("[b,", "[batch,").replace(",n,", ",16,").replace(",m,", ",16,").replace(",m]", ",16]")
    _, _, after = fused(tmp_path, FORMS["torch"], head)
    bench = Bench(tmp_path, onnx.load(after))
    bench.convert("fp16")
    assert 0 < bench.error() < 0.005
    assert bench.build()["outputs"][0]["name"] == "y"


@pytest.mark.parametrize(
    "body",
    [
        f"{SWAP} s = MatMul(q, t) p = Softmax<axis=2>(s) y = MatMul(p, v)",
        f"{SWAP} s = MatMul(q, t) h = Tanh(s) p = Softmax(h) y = MatMul(p, v)",
    ],
)
def test_what_only_looks_like_attention_is_left(tmp_path, body):
    count, _, after = fused(tmp_path, body)
    assert (count, after.exists()) == (0, False)
