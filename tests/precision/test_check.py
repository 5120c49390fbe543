"""The reference and check steps."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from enginebuild.accuracy import cases
from enginebuild.common.filenames import MODEL
from enginebuild.errors import StepError
from enginebuild.graphs import files
from enginebuild.precision import emulate
from enginebuild.steps import check, mend, reference
from tests.precision.bench import Bench, mlp, model, rand

ENDS = "(float[batch, 4] x) => (float[batch, 4] y)"


def against(tmp_path, source, converted):
    """The facts of checking the model `converted` against the outputs of `source`."""
    bench = Bench(tmp_path, source)
    bench.result = Bench(tmp_path, converted).source
    return bench.check()


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize(("name", "dtype"), [("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16)])
def test_emulation_equals_real_16_bit_arithmetic(tmp_path, name, dtype):
    text = ENDS.replace("float", name) + "{ a = Mul(x, k) b = Mul(a, x) c = Add(b, x) y = Div(c, k) }"
    source = model(text, k=np.asarray(3.3, dtype))
    x = (rand(64, 4) * np.float32([1e-5, 1, 30, 300])).astype(dtype)
    found = emulate.runner(files.from_proto(source, tmp_path), tmp_path)({"x": x})["y"]
    assert found.dtype == dtype
    np.testing.assert_array_equal(found, ReferenceEvaluator(source).run(None, {"x": x})[0])
    assert np.isinf(found).any() == (name == "float16")


def test_an_fp16_source_that_overflows_on_a_gpu_is_caught(tmp_path):
    text = ENDS.replace("float", "float16") + "{ a = Mul(x, k) b = Mul(a, k) c = Div(b, k) y = Div(c, k) }"
    assert "has NaN or inf" in Bench(tmp_path, model(text, k=np.float16(1000))).check()["problems"][0]


def test_a_bf16_source_is_its_own_equal(tmp_path):
    text = ENDS.replace("float", "bfloat16") + "{ h = MatMul(x, w) y = Tanh(h) }"
    bench = Bench(tmp_path, model(text, w=rand(4, 4).astype(ml_dtypes.bfloat16)))
    assert bench.reference()[1]["against"] == "source"
    assert bench.error() == 0


def test_a_baked_batch_size_is_a_problem(tmp_path):
    baked = model(ENDS + "{ y = Reshape(x, shape) }", shape=np.int64([1, 4]))
    [problem] = against(tmp_path, model(ENDS + "{ y = Identity(x) }"), baked)["problems"]
    assert "fails at batch=3" in problem
    assert "Reshape node 'y'" in problem
    assert ".h:" not in problem


def test_an_invalid_graph_is_a_problem_and_not_unchecked(tmp_path):
    mixed = model(ENDS + "{ y = Add(x, k) }", k=np.int64(1))
    assert "not valid ONNX" in against(tmp_path, model(ENDS + "{ y = Relu(x) }"), mixed)["problems"][0]


def test_a_plugin_is_unchecked(tmp_path):
    plugin = model(ENDS + "{ y = acme.Thing(x) }")
    folder, facts = Bench(tmp_path, plugin).reference()
    assert "Thing" in facts["unchecked"]
    assert not list(folder.iterdir())
    assert "unchecked" in Bench(tmp_path, plugin).check()
    assert "Thing" in against(tmp_path, model(ENDS + "{ y = Relu(x) }"), plugin)["unchecked"]


def test_the_users_own_measure(tmp_path):
    script = tmp_path / "own_measure.py"
    script.write_text("def rows(expected, actual):\n    return {'rows': len(actual['y'])}\n")
    assert Bench(tmp_path, mlp()).check(compare=f"{script}:rows")["errors"] == {"rows": 3}


def test_samples_are_used_as_they_are_and_resized(tmp_path):
    samples = [{"x": rand(2, 64, seed=seed)} for seed in range(20)]
    folder, facts = Bench(tmp_path, mlp(), samples).reference(sizes=[{"batch": 5}])
    found = list(cases.read(folder))
    assert (facts["inputs"], facts["cases"], facts["samples"]) == ("real", 21, {"checked": 40, "total": 40})
    assert [(case.real, case.rows) for case in found] == [(True, 2)] * 20 + [(False, 0)]
    assert len(list(folder.iterdir())) == 1
    assert (found[-1].label, found[-1].outputs["y"].shape) == ("batch=5", (5, 64))
    np.testing.assert_array_equal(found[-1].inputs["x"][2:4], samples[0]["x"])


def test_the_prepared_graph_stands_in_for_a_source_that_cannot_run(tmp_path):
    plugin = Bench(tmp_path, model("(float[batch, 64] x) => (float[batch, 64] y) { y = acme.Thing(x) }"))
    facts = Bench(tmp_path, mlp()).reference(path=str(plugin.source / MODEL))[1]
    assert facts == {"inputs": "random", "against": "prepared", "cases": 2}


def test_inputs_that_the_source_refuses_are_explained(tmp_path):
    source = model("(int64[batch] x) => (float[batch, 4] y) { y = Gather(w, x) }", w=rand(3, 4))
    with pytest.raises(StepError, match=r"(?s)source model fails at batch=1.*out of data bounds.*`range`"):
        Bench(tmp_path, source, feeds={"x": {"range": [7, 9]}}).reference()


def test_a_reference_of_nothing_but_nan_is_reported(tmp_path):
    bench = Bench(tmp_path, model(ENDS + "{ y = Sqrt(x) }"), feeds={"x": {"range": [-2, -1]}})
    bench.reference()
    assert "'y' is all NaN at batch=1" in bench.warnings[0]


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_an_output_that_is_cast_from_one_narrow_type_to_another(tmp_path, precision):
    bench = Bench(tmp_path, mlp())
    bench.convert(precision, io={"y": "float16"})
    facts = bench.check()
    assert facts["problems"] == []
    assert 0 < facts["errors"]["y"] < 0.15


def test_some_rows_of_the_whole_set_are_checked_unless_all_are_wanted(tmp_path):
    samples = [{"x": np.full((8, 4), index, np.float32)} for index in range(100)]
    bench = Bench(tmp_path, model(ENDS + "{ y = Relu(x) }"), samples)
    folder, facts = bench.reference()
    assert facts["samples"] == {"checked": reference.MOST_ROWS, "total": 800}
    assert max(case.inputs["x"].max() for case in cases.read(folder)) > 90
    assert bench.reference(every_sample=True)[1]["samples"] == {"checked": 800, "total": 800}


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(("axis", "separate"), [(1, True), (0, False)])
def test_rows_that_depend_on_their_batch_are_known(tmp_path, rows, axis, separate):
    bench = Bench(tmp_path, model(ENDS + f"{{ y = Softmax<axis={axis}>(x) }}"), [{"x": rand(rows, 4)}])
    assert bench.reference()[1]["separate_rows"] == separate


def test_random_operators_are_a_caveat(tmp_path):
    bench = Bench(tmp_path, model(ENDS + "{ r = RandomNormalLike(x) n = Mul(r, k) y = Add(x, n) }", k=1e-5))
    facts = bench.check()
    assert facts["errors"]["y"] < 1e-3
    assert facts["caveats"] == bench.warnings
    assert "draws random numbers (RandomNormalLike)" in bench.warnings[0]


@pytest.mark.parametrize(
    "draw",
    [
        "RandomNormalLike<mean=1.0, scale=3.0>(x)",
        "RandomUniformLike<low=-2.0>(x)",
        "RandomNormal<shape=[1]>()",
        "RandomUniform<shape=[1]>()",
    ],
)
def test_noise_is_held_equal(tmp_path, draw):
    assert Bench(tmp_path, model(ENDS + f"{{ r = {draw} y = Mul(x, r) }}")).check()["errors"]["y"] < 1e-3


def test_memory_does_not_grow_with_the_samples(tmp_path):
    """A row is 16 KiB, so to hold the rows of the larger set would take 16 MiB more, and as much for the outputs."""
    script = tmp_path / "stream.py"
    script.write_text(
        "import numpy as np\n"
        "def batches(count): return ({'x': np.random.default_rng(i).normal(size=(8, 4096))} for i in range(count))\n"
        "def few(): return batches(16)\n"
        "def many(): return batches(144)\n"
        "def first(expected, actual, labels): return abs(expected[0] - actual[0]).max()\n"
    )
    bench = Bench(tmp_path, model("(float[batch, 4096] x) => (float[batch, 4096] y) { y = Tanh(x) }"))
    bounds = {"cosine": {"min": 0.9}, "top1": {"min": 0.5}, f"{script}:first": {"max": 1}}
    checking = {"compare": None, "metrics": {"y": list(bounds)}}
    mending = {"precision": "fp16", "convert": {}, "compare": None, "tolerance": {}, "accuracy": {"y": bounds}}
    peaks = []
    for name in ("few", "many"):
        tracemalloc.start()
        folder, _ = bench.reference(samples={"generator": f"{script}:{name}"}, every_sample=True)
        facts = bench.step(check, checking, model=bench.source, reference=folder)[1]
        bench.step(mend, mending, model=bench.source, reference=folder)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert facts["rows"] == 1152
    assert peaks[1] - peaks[0] < 2**20
