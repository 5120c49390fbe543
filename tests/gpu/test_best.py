"""A whole search for `best`, and `bench --layers`, through the real command on a real GPU."""

import numpy as np
import pytest

from enginebuild.trt.runtime.loader import load_engine
from tests.precision.bench import model, rand

pytestmark = pytest.mark.gpu

ATTENTION = """(float[batch,32,128] x) => (float[batch,32,128] y) {
    q0 = MatMul(x, wq)  q1 = Reshape(q0, heads)  q = Transpose<perm=[0,2,1,3]>(q1)
    k0 = MatMul(x, wk)  k1 = Reshape(k0, heads)  k = Transpose<perm=[0,2,3,1]>(k1)
    v0 = MatMul(x, wv)  v1 = Reshape(v0, heads)  v = Transpose<perm=[0,2,1,3]>(v1)
    scores = MatMul(q, k)  scaled = Mul(scores, scale)  softmax = Softmax(scaled)  mixed = MatMul(softmax, v)
    rows = Transpose<perm=[0,2,1,3]>(mixed)  merged = Reshape(rows, flat)  y = MatMul(merged, wo) }"""


def test_a_search_is_made_once_and_its_engine_is_replayed(project):
    weights = {name: rand(128, 128, seed=seed, scale=0.09) for seed, name in enumerate(["wq", "wk", "wv", "wo"])}
    shapes = {"heads": np.array([0, 32, 2, 64]), "flat": np.array([0, 32, 128])}
    project.write("m.onnx", model(ATTENTION, scale=0.125, **weights, **shapes))
    np.savez(project / "x.npz", x=rand(8, 32, 128))
    m = {"onnx": "m.onnx", "profiles": {"default": {"batch": [1, 2, 8]}}, "precisions": ["best"], "samples": "x.npz"}
    project.spec({"m": {**m, "budget": {"latency": "1s"}}})
    print(project.run("make", "--require-verified").text)
    entry = project.manifest["m/m.best.default.engine"]
    tried = {each["name"]: each for each in entry["tried"]}
    assert all("latency_ms" in tried[name] for name in ("fp16", "fp16.exact", "fp16.exact.attention"))
    assert tried["int4.exact"]["verdict"] != "chosen"
    assert entry["verification"]["cuda_graphs"] == "right"
    assert project.make().built == set()

    engine = load_engine(project / "build/m/m.best.default.engine")
    outputs = [engine(rand(2, 32, 128, seed=step % 2))["y"] for step in range(6)]
    assert engine._context.was_replayed
    np.testing.assert_allclose(outputs[4:], outputs[:2], atol=0.01)

    run = project.run("bench", "--layers", "--json", "--seconds", "0.1")
    print(run.err)
    (found,) = run.json["layers"]
    assert {"q0", "y"} <= {node for layer in found["layers"] for node in layer["nodes"]}
    assert any(layer["precision"].startswith("fp16") and layer["ms"] > 0 for layer in found["layers"])
    assert "attention" in run.err
