"""nvfp4, as far as it goes without a Blackwell GPU: it is converted, checked, mended and built."""

import ml_dtypes
import numpy as np
import onnxruntime
import pytest

from enginebuild.common.filenames import MODEL
from enginebuild.errors import StepError
from enginebuild.graphs import files
from enginebuild.precision import emulate
from tests.precision.bench import Bench, mlp, model, rand
from tests.precision.test_convert import ENDS, SUBGRAPHS, W, cnn
from tests.precision.test_forms import types
from tests.precision.test_mend import fragile

pytestmark = pytest.mark.skipif(onnxruntime.__version__.startswith("1.22."), reason="onnxruntime lacks opset 23")


def rounded(values, limit):
    """The definition of NVFP4, along the last axis."""
    blocks = values.reshape(*values.shape[:-1], -1, 16)
    scale = np.float32(limit / (6 * 448))
    ideal = np.minimum(np.abs(blocks).max(axis=-1, keepdims=True) / (6 * scale), 448)
    scales = ideal.astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * scale
    levels = np.clip(np.divide(blocks, scales, out=np.zeros_like(blocks), where=scales > 0), -6, 6)
    return (levels.astype(ml_dtypes.float4_e2m1fn).astype(np.float32) * scales).reshape(values.shape)


@pytest.mark.parametrize("body", ["y = MatMul(x, w)", "t = Transpose(w) y = Gemm<transB = 1>(x, t)"])
def test_the_check_computes_what_the_format_defines(tmp_path, body):
    calibration = rand(16, 64)
    bench = Bench(tmp_path, model(f"{ENDS} {{ {body} }}", w=W), [{"x": calibration}])
    bench.convert("nvfp4")
    x = rand(8, 64, seed=1) * np.float32([0, 1e-3, 0.1, 1, 1, 1, 3, 30])[:, None]  # the last two are clipped
    expected = rounded(x, np.abs(calibration).max()) @ rounded(W.T, np.abs(W).max()).T
    actual = emulate.runner(files.read(bench.result / MODEL), tmp_path, rounded=())({"x": x})["y"]
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
    bench.build(sm=120)


def test_it_is_small_and_repeatable_and_builds_for_blackwell(tmp_path):
    bench = Bench(tmp_path, mlp(width=256, opset=13))
    size = len(bench.bytes)
    assert bench.convert("nvfp4") == {**bench.signature, "kept": [], "share": 1}
    first = bench.bytes
    assert len(first) < size / 6.5
    assert types(bench, "MatMul", "LeakyRelu") == {"bfloat16"}
    assert 0.1 < bench.error() < 0.3
    bench.build(sm=120)
    bench.convert("nvfp4")
    assert bench.bytes == first


def test_in_a_loop_with_weights_in_a_side_file(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "INLINE_BYTES", 0)
    source = model(ENDS + SUBGRAPHS["loop"], w=W, v=W.T.copy(), three=np.int64(1), yes=np.bool_(True))
    bench = Bench(tmp_path, source)
    assert bench.convert("nvfp4")["share"] == 1
    assert 0.05 < bench.error() < 0.3
    bench.build(sm=120)


def test_keeping_and_mending(tmp_path):
    bench = Bench(tmp_path, mlp(depth=4))
    assert bench.convert("nvfp4", keep_fp32=["h1", "a3"])["kept"] == ["h1", "a3"]
    bench = Bench(tmp_path, fragile())
    assert "h2" in bench.mend("nvfp4", {"*": 0.3})["kept"]
    assert bench.error() < 0.3
    bench.build(sm=120)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (cnn(), "only for the weights of MatMul and Gemm"),
        (mlp(width=24), "not a multiple of 16"),
        (model("(float[batch, 2, 2, 64] x) => (float[batch, 2, 2, 64] y) { y = MatMul(x, w) }", w=W), "2 or 3 dim"),
    ],
    ids=["convolutions", "odd width", "four dimensions"],
)
def test_what_cannot_be_nvfp4_is_explained(tmp_path, source, reason):
    with pytest.raises(StepError, match=reason):
        Bench(tmp_path, source).convert("nvfp4")
