"""The engines of rewritten operators, on the GPU."""

import numpy as np
import pytest

from enginebuild.common import gpu
from enginebuild.trt.runtime.loader import load_engine
from tests.surgery.lacking import CASES, PRODUCTS
from tests.surgery.workshop import Prepared, model, noise, run

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("case", [*CASES.values(), PRODUCTS], ids=[*CASES, "products"])
def test_the_engine_of_a_lacking_operator_is_right(tmp_path, builder, case):
    prepared = Prepared(tmp_path, case.source)
    prepared.builder = {"builder": builder, "capabilities": "local", "options": {"tf32": False}}
    prepared.context = {"gpu": gpu.visible()[0].to_json()}
    prepared.adapt_until_built(**case.ranges(prepared))
    with load_engine(prepared.engine) as engine:
        case.assert_right(list(engine(**case.feeds).values()))


@pytest.mark.parametrize(
    "text",
    [
        "(float[4, 8] x) => (int32[4, 8] y) { p = MatMul(x, w)  y = Cast<to=6>(p) }",
        "(float[4, 8] x) => (float[4, 8] y) { y = Trilu(x) }",
        "(float[4, 8] x) => (float[4, 1, 1] y) { u = Unsqueeze(x, one)  y = GlobalLpPool<p=1>(u) }",
    ],
    ids=["product_cast", "trilu", "lp_pool_abs"],
)
def test_what_some_builders_get_wrong_is_published_right(project, text):
    source = model(text, w=np.round(9 * noise(8, 8)), one=[1])
    x = np.round(9 * noise(4, 8))
    project.write("m.onnx", source)
    np.savez(project / "x.npz", x=x)
    project.spec({"m": {"onnx": "m.onnx", "samples": "x.npz", "options": {"tf32": False}}})
    print(project.make("--require-verified").err)
    with load_engine(project / "build/m/m.fp32.default.engine") as engine:
        np.testing.assert_array_equal(engine(x)["y"], run(source.SerializeToString(), {"x": x})[0])
