"""The engine step, with the real TensorRT-RTX."""

from importlib.util import find_spec

import onnx
import pytest

from enginebuild.common import gpu, shapes
from enginebuild.common.builders import CLASSIC, RTX
from enginebuild.errors import StepError
from enginebuild.trt.build import Request, build
from enginebuild.trt.refusal import Complaints, Refusal
from enginebuild.trt.runtime import header, library
from tests.project import linux_only
from tests.trt import graphs
from tests.trt.graphs import EXPAND, LINEAR, STATIC, TWO, UNKNOWN, model

BAKED = "(float[batch,4] x) => (float[1,4] y) <int64[2] s = {1,4}> { r = Relu(x)  y = Reshape(r, s) }"
UINT8 = """(float[2,4] x) => (float[2,4] y) <float s = {0.1}, uint8 z = {0}>
    { q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }"""
STATIC_INPUTS = [{"name": "x", "dtype": "float32", "shape": [2, 4]}, {"name": "gain", "dtype": "float32", "shape": []}]
without_gpu = pytest.mark.skipif(bool(gpu.visible()), reason="this machine has a GPU")


def test_an_engine_is_a_plain_tensorrt_file_and_its_signature_is_the_engines(rtx):
    built = rtx("(double[batch,4] x) => (double[batch,4] y) { y = Relu(x) }", TWO)
    assert header.read(built.path) == header.Header(RTX, library.load(RTX).version, (89,))
    assert built.facts == {
        "inputs": [{"name": "x", "dtype": "float32", "shape": ["batch", 4]}],
        "outputs": [{"name": "y", "dtype": "float32", "shape": [-1, 4]}],
    }


def test_nodes_and_phases_are_announced_and_the_whole_log_is_printed(rtx, capsys):
    phases = rtx(LINEAR).phases
    assert phases.index("parsing MatMul_h [MatMul]") < phases.index("parsing Relu_y [Relu]")
    assert phases.index("parsing Relu_y [Relu]") < phases.index("Building engine")
    assert "[TensorRT verbose] Adding network input: x" in capsys.readouterr().out


@pytest.mark.parametrize("capabilities", [[], [86, 89]], ids=["portable", "two GPUs"])
def test_targets(rtx, capabilities):
    assert rtx(STATIC, [{}], capabilities=capabilities).path.stat().st_size > 0


def test_a_gpu_that_rtx_does_not_list(rtx):
    with pytest.raises(StepError, match=r"can't build for sm61: it takes sm75, .*`builder: tensorrt`"):
        rtx(LINEAR, capabilities=[61], may_refuse=True)


@without_gpu
def test_what_needs_a_gpu_says_so(rtx):
    with pytest.raises(StepError, match="asks for the local GPU, and there is none"):
        rtx(LINEAR, capabilities="local")
    with pytest.raises(StepError, match="needs a GPU to build this engine, as it does for `refit`"):
        rtx(LINEAR, options={"refit": True}, may_refuse=True)


@without_gpu
def test_an_engine_for_an_unlisted_local_gpu_is_never_handed_over_unless_it_loads(rtx, tmp_path):
    onnx.save(model(STATIC), tmp_path / "m.onnx")
    hopper = gpu.Gpu("GPU-0", "NVIDIA H100", 90, 1, 80, "580", "13.0")
    with pytest.raises(StepError):
        build(tmp_path / "m.onnx", Request(RTX, STATIC_INPUTS, capabilities="local", gpu=hopper), tmp_path / "e")
    assert not (tmp_path / "e").exists()


@linux_only
def test_a_disk_that_fills_under_the_builder_is_not_blamed_on_the_graph(rtx, tmp_path):
    onnx.save(model(STATIC), tmp_path / "m.onnx")
    (tmp_path / "e").symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space"):
        build(tmp_path / "m.onnx", Request(RTX, STATIC_INPUTS, capabilities=[89]), tmp_path / "e")


def test_a_refusal_is_structured(rtx, tmp_path):
    onnx.save(model(UNKNOWN), tmp_path / "m.onnx")
    with pytest.raises(Refusal) as caught:
        build(tmp_path / "m.onnx", Request(RTX, []), tmp_path / "e")
    complaints = caught.value.complaints
    [error] = complaints.parser_errors
    assert (error.node, error.operator) == ("Mystery_y", "Mystery")
    assert all(text in str(caught.value) for text in [error.description, *complaints.whole_log])


def test_a_refusal_is_a_fact_so_that_the_graph_can_be_adapted(rtx):
    built = rtx(UNKNOWN, [{}], may_refuse=True)
    refused = built.facts["refused"]
    assert (refused["nodes"], refused["operators"]) == (["Mystery_y"], ["Mystery"])
    assert refused["message"].index("Mystery_y") < refused["message"].index("the parser of tensorrt-rtx")
    assert not built.path.exists()


def test_only_the_parsers_refusal_is_a_fact_as_the_builders_may_pass(rtx):
    with pytest.raises(StepError, match="returned no engine"):
        rtx(BAKED, may_refuse=True)


def test_rtx_has_no_nonzero(rtx):
    assert graphs.nonzero(rtx) is None


def test_none_from_the_builder_is_explained_and_leaves_nothing_for_the_next_build(rtx):
    with pytest.raises(StepError, match=r"(?s)returned no engine.*Reshape_y: reshaping failed"):
        rtx(BAKED)
    assert not [text for text in rtx(LINEAR).warnings if "error" in text]


@pytest.mark.parametrize(
    ("text", "ranges", "fault"),
    [
        (BAKED, {"batch": [1, 1, 4]}, "can't run at every size"),
        (UINT8, {}, "reads the graph's uint8 values as int8"),
        ("(float[2,4] x) => (float[2,4] x) { }", {}, "renames an input"),
    ],
    ids=["profile", "uint8", "passthrough"],
)
def test_a_broken_engine_is_an_error(rtx, text, ranges, fault):
    if text == UINT8 and library.load(RTX).version.startswith("1.4."):
        fault = "needs a GPU to build this engine"
    with pytest.raises(StepError, match=fault):
        rtx(text, [ranges])


def test_a_shape_tensor_needs_a_range_for_its_values(rtx):
    with pytest.raises(StepError, match=r"Write `inputs: \{size: \{values: \[size0, size1\]\}\}`"):
        rtx(EXPAND, [{}])
    assert rtx(EXPAND, [{"n": [1, 2, 3]}], feeds={"size": {"values": ["2*n", 4]}}).path.exists()


def test_a_subtracted_name_gives_the_least_size_at_its_max():
    ranges = {"total": [8, 12, 16], "new": [1, 2, 4]}
    assert shapes.bounds(["total-new", "2*new", 3], ranges) == [[4, 2, 3], [10, 4, 3], [15, 8, 3]]


def test_a_missing_builder_gets_the_install_command():
    if find_spec("tensorrt"):
        pytest.skip("tensorrt is installed")
    with pytest.raises(StepError, match=r'pip install "enginebuild\[tensorrt(-cu12)?\]"'):
        library.load(CLASSIC)


def test_a_real_error_is_not_followed_by_one_about_the_driver(rtx):
    with pytest.raises(StepError, match="K exceeds the maximum") as caught:
        rtx("(float[1,5000] x) => (float[1,5000] y) <int64[1] k = {5000}> { y, i = TopK(x, k) }", [{}])
    assert "driver" not in str(caught.value)


def test_an_error_about_the_driver_is_kept_when_it_is_the_only_one():
    log = library.Log(errors=["no CUDA-capable device is detected"], warnings=["a warning"])
    assert str(Refusal("no engine", Complaints.of(log, []))).splitlines() == [
        "no engine",
        "  a warning",
        "  (this may be only because there is no GPU) no CUDA-capable device is detected",
    ]
