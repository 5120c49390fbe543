"""The verify, compare and bench steps."""

import re
from pathlib import Path

import numpy as np
import pytest

from enginebuild.accuracy import cases
from enginebuild.errors import Error, StepError
from enginebuild.steps import compare
from enginebuild.store import timing
from enginebuild.trt import harness
from enginebuild.trt.runtime import library
from enginebuild.trt.runtime.context import ExecutionContext
from enginebuild.trt.runtime.loader import load_engine
from tests.jobs import job
from tests.trt.graphs import APPEND, EXPAND, LINEAR, STATIC, TWO, expected

TF32 = 2e-3
"""An fp32 engine may round its products' factors to 10 bits."""


def test_a_right_engine_is_run_at_every_corner_of_every_profile(build):
    built = build(LINEAR, TWO)
    facts, _ = built.verify(corners=built.corners(), reference=built.reference({"batch": 3}))
    assert facts["problems"] == []
    assert facts["errors"]["y"] < TF32
    sizes = {"small": [1, 2, 3, 4], "large": [4, 8, 16]}
    wanted = {f"running at batch={size} (profile {name})" for name in sizes for size in sizes[name]}
    assert {phase for phase in built.phases if phase.startswith("running")} == wanted


@pytest.mark.parametrize(
    ("text", "profiles", "feeds"),
    [
        (STATIC, [{}], {}),
        (APPEND, [{"past": [0, 2, 5]}], {}),
        (EXPAND, [{"rows": [1, 3, 6]}], {"size": {"values": ["rows", 4]}}),
    ],
    ids=["scalar", "empty", "shape tensor"],
)
def test_unusual_inputs(build, text, profiles, feeds):
    built = build(text, profiles, feeds=feeds)
    facts, _ = built.verify(corners=built.corners())
    assert facts["problems"] == []
    assert facts["cases"] >= 3
    assert max(facts["errors"].values()) < 1e-6


def test_an_engine_of_other_weights_shows_its_error(build):
    built = build(LINEAR.replace("{1,2,3,", "{9,-9,9,"))
    assert built.verify(corners=built.corners(of=LINEAR))[0]["errors"]["y"] > 0.1


@pytest.mark.parametrize(
    ("wrong", "problem"),
    [("n = Neg(h)  a = Abs(n)  m = Neg(a)  y = Sqrt(m)", "has NaN"), ("y = Transpose(h)", "has shape [3, 1]")],
)
def test_nan_and_a_wrong_shape_are_problems(build, wrong, problem):
    built = build(LINEAR.replace("y = Relu(h)", wrong).replace("[batch,3] y", "[p,q] y"))
    assert problem in built.verify(corners=built.corners(of=LINEAR))[0]["problems"][0]


def test_a_fault_in_the_second_of_two_overlapping_profiles_is_found(faked, monkeypatch):
    monkeypatch.setenv("FAKE_FAULT", "second-profile")
    built = faked(LINEAR, [{"batch": [1, 2, 8]}, {"batch": [2, 4, 8]}])
    facts, _ = built.verify(corners=built.corners())
    assert facts["errors"]["y"] == pytest.approx(0.5)
    assert "profile large" in facts["worst"]["y"]


@pytest.mark.parametrize("as_graph", [False, True])
def test_kernels_that_race_only_when_the_min_is_repeated_are_found(faked, monkeypatch, as_graph):
    class Racing(ExecutionContext):
        """A fake of ResNet-50 in fp32 on RTX 1.5 and Hopper: a repeat of one row finds the call before's results."""

        before = None

        def run_arrays(self, values, profile=None):
            right = super().run_arrays(values, profile)
            before, self.before = self.before, right
            is_repeat = before and len(before["y"]) == len(right["y"]) == 1
            return before if is_repeat and self.was_replayed == as_graph else right

    monkeypatch.setattr(harness, "ExecutionContext", Racing)
    built = faked(LINEAR)
    facts, _ = built.verify(corners=built.corners())
    if as_graph:
        assert (facts["errors"], facts["speedups"]["cuda_graphs"]) == ({"y": 0}, "wrong")
    else:
        assert facts["errors"]["y"] > 0.1
        assert facts["worst"]["y"] == "batch=1, when that size is called again and again"


def test_wrong_specialised_kernels_are_a_warning(faked, monkeypatch):
    class Faulty(ExecutionContext):
        """A fake of what RTX 1.4 does on Hopper."""

        def __init__(self, engine, runtime_cache, speedups):
            super().__init__(engine, runtime_cache, speedups)
            self.factor = 1 if speedups.specialise == "NONE" else factor

        def run_arrays(self, values, profile=None):
            return {name: self.factor * y for name, y in super().run_arrays(values, profile).items()}

    monkeypatch.setattr(harness, "ExecutionContext", Faulty)
    monkeypatch.setattr(harness.Harness, "specialises", True)
    for factor, count, finding in ((1.0001, 0, "right"), (1.001, 0, "less accurate"), (1.03, 1, "wrong")):
        built = faked(LINEAR)
        facts, _ = built.verify(corners=built.corners())
        assert (facts["errors"], facts["speedups"]["specialised"]) == ({"y": 0}, finding), factor
        assert len(built.warnings) == count
    assert "specialises to a shape are wrong on this GPU: the error of 'y' is 0.03 at" in built.warnings[0]


def test_only_a_sample_may_fit_no_profile(build):
    built = build(LINEAR)
    outside = built.reference({"batch": 9}, real=True)
    assert built.verify(corners=built.corners(), reference=outside)[0]["problems"] == []
    assert "no profile for batch=9" in built.verify(corners=outside)[0]["problems"][0]


def test_without_references_an_engine_is_unchecked_but_must_give_numbers(build):
    assert "source model can't be run" in build(LINEAR).verify()[0]["unchecked"]
    assert "'y' has NaN at batch=" in build(LINEAR.replace("Relu", "Sqrt")).verify()[0]["problems"][0]


def test_an_engine_that_will_not_load_fails_unless_the_gpu_is_foreign(faked, monkeypatch):
    built = faked(LINEAR)
    monkeypatch.setenv("FAKE_GPUS", "H100")
    assert re.match(r"the engine will not load: .* this is the NVIDIA H100", built.verify()[0]["problems"][0])
    assert "not its target" in built.verify({"foreign": True})[0]["skipped"]


@pytest.mark.gpu
def test_an_engine_that_will_not_start_on_an_unlisted_gpu_is_not_blamed_on_that_gpu(real, builder):
    """RTX 1.4 can't start this one on Hopper. In any version, the user gets its words, right outputs or a failure."""
    text = """(float[batch,8] x, float[8,8] w) => (float[batch,8] y)
        { h = MatMul(x, w)  i = Cast<to=6>(h)  y = Cast<to=1>(i) }"""
    installed = library.load(builder)
    inputs = ([[0.5] * 8], [[0.625] * 8] * 8)
    with installed.listen() as log:
        try:
            built = real(text)
            facts, _ = built.verify()
            if facts.get("problems"):
                raise StepError(facts["problems"][0])
            reason = facts.get("skipped")
        except Error as error:
            assert "does not support" not in str(error)
            if log.errors:
                assert any(words in str(error) for words in log.errors)
            else:  # RTX 1.5 starts it without a word, and its outputs are wrong
                assert "'y' has NaN" in str(error)
                assert load_engine(built.path)(*inputs)["y"].tolist() != [[2] * 8]
            return
    if reason:
        assert "can't be started" in reason
        [warning] = [warning for warning in built.warnings if "loads, but can't be started" in warning]
        assert any(words in warning for words in log.errors)
        assert "Myelin type has not been implemented" in warning or not installed.version.startswith("1.4.")
    else:
        assert load_engine(built.path)(*inputs)["y"].tolist() == [[2] * 8]


def test_a_damaged_engine_is_never_blamed_on_the_gpu(build):
    built = build(LINEAR)
    built.path.write_bytes(b"not an engine, whichever GPU this is")
    assert "not a TensorRT engine" in built.verify({"foreign": True})[0]["problems"][0]


def test_the_users_measure_runs_in_a_step_of_its_own(build, tmp_path):
    built = build(LINEAR.replace("Relu(h)", "Identity(h)"))
    facts, kept = built.verify({"keep_outputs": True}, corners=built.corners(of=LINEAR))
    assert "errors" not in facts
    measure = tmp_path / "signs.py"
    measure.write_text("def lowest(expected, actual): return {'e': -expected['y'].min(), 'a': -actual['y'].min()}")
    errors = compare.run(job(tmp_path, {"compare": f"{measure}:lowest"}, outputs=kept))["errors"]
    assert errors["e"] <= 0 < errors["a"]


def test_latency_is_measured_at_each_opt_and_kept_for_the_gpu(build):
    built = build(LINEAR, TWO)
    latency = built.bench()["latency"]
    assert {name: found["sizes"] for name, found in latency.items()} == {"small": {"batch": 2}, "large": {"batch": 8}}
    assert all(0 < found["median_ms"] <= found["p99_ms"] and found["memory"] > 0 for found in latency.values())
    [timing_store] = timing.stores(Path(built.context["cache"]))
    assert timing_store.latencies() == {"m:fp32": latency}


@pytest.mark.gpu
def test_rtx_kernels_are_kept_for_the_gpu_and_a_bad_cache_is_replaced(real, builder):
    if builder != "tensorrt-rtx":
        pytest.skip("only RTX has a runtime cache")
    built = real(LINEAR, TWO)
    _, out = built.verify(corners=built.corners())
    [kept] = Path(built.context["cache"]).glob("timing/**/runtime/*.cache")
    assert kept.read_bytes() == (out / "runtime.cache").read_bytes()
    built.warnings.clear()
    built.verify(corners=built.corners())
    assert built.warnings == []
    kept.write_bytes(b"damaged" * 100)
    assert built.verify(corners=built.corners())[0]["problems"] == []
    assert "refused its runtime cache" in built.warnings[0]
    assert not kept.read_bytes().startswith(b"damaged")


def samples(folder, *lengths):
    """A reference folder with a real case of each length."""
    folder = folder / "samples"
    folder.mkdir()
    for length in lengths:
        arrays = {"x": np.random.default_rng(length).uniform(0.1, 1, (length, 4)).astype(np.float32)}
        cases.write(cases.Case(f"{length}.npz", True, arrays, expected(LINEAR, arrays), rows=length), folder)
    return folder


def test_samples_are_split_or_filled_up_to_fit_each_profile(build, tmp_path):
    built = build(LINEAR, TWO)
    params = {"separate_rows": True, "metrics": {"y": ["cosine"]}}
    facts, _ = built.verify(params, reference=samples(tmp_path, 1, 9, 34), corners=built.corners())
    assert (facts["problems"], facts["rows"]) == ([], 44)
    assert facts["errors"]["y"] < TF32
    assert facts["metrics"] == {"y": {"cosine": pytest.approx([1, 1], abs=1e-4)}}


def test_each_profile_has_its_own_metric_over_the_samples_that_ran(faked, monkeypatch, tmp_path):
    monkeypatch.setenv("FAKE_FAULT", "second-profile")
    built = faked(LINEAR, TWO)
    facts, _ = built.verify({"metrics": {"y": ["psnr"]}}, reference=samples(tmp_path, 1, 4, 34))
    first, second = facts["metrics"]["y"]["psnr"]
    assert second < 20 < 100 < first
    assert facts["rows"] == 5
    assert built.warnings == ["the engine was not run on 34 of the samples, as they fit no profile"]
