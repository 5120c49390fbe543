"""A fault of the machine is never a cached fact about an engine. On the fake machine."""

from pathlib import Path

import pytest

from enginebuild.common.builders import CLASSIC
from enginebuild.errors import Error, StepError
from enginebuild.store import timing
from enginebuild.trt import harness
from enginebuild.trt.runtime import gpu_faults
from enginebuild.trt.runtime.cuda import Device
from enginebuild.trt.runtime.library import Library
from tests.trt.graphs import LINEAR, TWO

FULL = "[defaultAllocator.cpp::allocate::31] Error Code 1: Cuda Runtime (out of memory)"
FAULTS = {
    FULL: "too little free memory",
    "Error Code 2: OutOfMemory (Requested size was 1073741824 bytes.)": "too little free memory",
    "Error Code 1: Myelin (CUDA error 2 loading a module.)": "too little free memory",
    "Error Code 1: Myelin (CUDA error 222 loading a module.)": "driver is too old",
    "(cudaError 35: CUDA driver version is insufficient for CUDA runtime version)": "driver is too old",
    "Cuda Runtime (CUDA-capable device(s) is/are busy or unavailable)": "another process",
    "Cuda Runtime (uncorrectable ECC error encountered)": "out of order",
}


@pytest.fixture
def unlisted(monkeypatch):
    """Have the harness take the fake for RTX, on a card that it does not list."""
    monkeypatch.setattr(harness, "RTX", CLASSIC)
    monkeypatch.setattr(Library, "capabilities", [120])


@pytest.mark.parametrize("stage", ["load", "start"])
def test_a_foreign_engine_is_not_skipped_for_a_fault_of_the_machine(faked, monkeypatch, stage):
    built = faked(LINEAR)
    for words, advice in FAULTS.items():
        monkeypatch.setenv("FAKE_ERROR", f"{stage}: {words}")
        with pytest.raises(Error, match=advice) as caught:
            built.verify({"foreign": True})
        assert words in str(caught.value)


@pytest.mark.parametrize(("stage", "reason"), [("load", "does not support"), ("start", "can't be started")])
def test_on_an_unlisted_gpu_only_a_fault_of_the_engine_is_skipped(faked, unlisted, monkeypatch, stage, reason):
    built = faked(LINEAR)
    monkeypatch.setenv("FAKE_ERROR", f"{stage}: Myelin type has not been implemented")
    assert reason in built.verify()[0]["skipped"]
    assert any("Myelin type" in warning for warning in built.warnings) == (stage == "start")
    monkeypatch.setenv("FAKE_ERROR", f"{stage}: {FULL}")
    with pytest.raises(Error, match="too little free memory"):
        built.verify()


@pytest.mark.parametrize("stage", ["load", "start", "run"])
def test_only_a_failure_that_the_machine_cannot_have_caused_is_a_result(faked, monkeypatch, stage):
    built = faked(LINEAR)
    for words in ("Internal Error (assertion failed)", "CUDA_ERROR_ILLEGAL_ADDRESS"):
        monkeypatch.setenv("FAKE_ERROR", f"{stage}: {words}")
        assert words in built.verify()[0]["problems"][0]
    for words in (*FAULTS, "CUDA_ERROR_UNKNOWN", "CUDA_ERROR_LAUNCH_TIMEOUT", "unspecified launch failure"):
        monkeypatch.setenv("FAKE_ERROR", f"{stage}: {words}")
        with pytest.raises(Error) as caught:
            built.verify()
        assert not isinstance(caught.value, StepError)


def test_a_full_gpu_is_not_blamed_on_the_specialised_kernels(faked, monkeypatch):
    def fill_the_gpu(harness):
        monkeypatch.setenv("FAKE_ERROR", f"start: {FULL}")
        return True

    built = faked(LINEAR)
    monkeypatch.setattr(harness.Harness, "specialises", property(fill_the_gpu))
    with pytest.raises(Error, match="too little free memory"):
        built.verify(corners=built.corners())


def test_kernels_for_another_gpu_are_no_fault_of_the_machine():
    assert gpu_faults.of_machine(["CUDA error 209 loading a module", "Error Code 2: Internal Error"]) is None


@pytest.mark.parametrize(
    ("words", "message"), [("std::bad_alloc", "ran out of memory"), ("CUDA error 46", "another process")]
)
def test_a_parser_that_the_machine_stopped_has_refused_nothing(faked, monkeypatch, words, message):
    monkeypatch.setenv("FAKE_ERROR", "parse: unsupported attribute")
    assert faked(LINEAR, may_refuse=True).facts["refused"]["operators"] == ["MatMul"]
    monkeypatch.setenv("FAKE_ERROR", f"parse: {words}")
    with pytest.raises(StepError, match=message):
        faked(LINEAR, may_refuse=True)


def test_a_build_that_needs_a_newer_driver_says_so(faked, monkeypatch):
    monkeypatch.setenv("FAKE_ERROR", "build: CUDA error 222 loading a module")
    with pytest.raises(StepError, match="with `refit`: the NVIDIA driver is too old"):
        faked(LINEAR, options={"refit": True})


def test_a_profile_that_cannot_be_timed_is_a_warning_for_verify_and_an_error_for_bench(faked, monkeypatch):
    built = faked(LINEAR, TWO)
    time = Device.time
    broken = {"large"}

    def time_or_fail(*arguments):
        if built.phases[-1].removeprefix("timing profile ") in broken:
            raise RuntimeError("function not found")
        return time(*arguments)

    monkeypatch.setattr(Device, "time", time_or_fail)
    facts, _ = built.verify(corners=built.corners())
    assert (facts["problems"], list(facts["latency"])) == ([], ["small"])
    assert built.warnings == ["the latency of profile large was not measured: function not found"]
    with pytest.raises(StepError, match="profile large was not measured: function not found"):
        built.bench()

    broken.add("small")
    built.warnings.clear()
    assert built.verify(corners=built.corners())[0]["latency"] == {}
    assert len(built.warnings) == 2
    [timing_store] = timing.stores(Path(built.context["cache"]))
    assert list(timing_store.latencies()["m:fp32"]) == ["small"]
