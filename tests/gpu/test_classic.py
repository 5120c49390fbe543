"""What only classic TensorRT on a real GPU can show."""

import shutil

import pytest

from enginebuild.errors import StepError

pytestmark = pytest.mark.gpu

CONV = """(float[batch,4,32,32] x) => (float[batch,1,32,32] y)
    <float[1,4,1,1] w = {1,2,3,4}> { c = Conv(x, w)  y = Relu(c) }"""


@pytest.fixture(autouse=True)
def classic_only(builder):
    if builder != "tensorrt":
        pytest.skip("classic TensorRT is not installed")


def test_a_second_build_times_nothing_and_an_unseen_layer_can_be_an_error(real, tmp_path):
    assert real(CONV).warnings == []
    [kept] = tmp_path.glob("cache/timing/**/tactics.cache")
    pinned = {"timing_cache": str(shutil.copy(kept, tmp_path / "pinned")), "fail_on_timing_miss": True}
    built = real(CONV, options=pinned)
    assert built.verify(corners=built.corners())[0]["errors"]["y"] < 2e-3
    with pytest.raises(StepError, match="lacks a layer"):
        real(CONV.replace("32", "48"), options=pinned)


def test_another_models_timings_are_merged_in(real, tmp_path):
    real(CONV)
    real(CONV.replace("32", "48"))
    [kept] = tmp_path.glob("cache/timing/**/tactics.cache")
    for text in (CONV, CONV.replace("32", "48")):
        assert real(text, options={"timing_cache": str(kept), "fail_on_timing_miss": True}).path.exists()


def test_a_damaged_cache_is_set_aside(real, tmp_path):
    real(CONV)
    [kept] = tmp_path.glob("cache/timing/**/tactics.cache")
    kept.write_bytes(b"damaged" * 100)
    assert "refused its timing cache" in real(CONV).warnings[0]
    assert real(CONV).warnings == []
