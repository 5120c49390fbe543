"""A fault of the machine is never a step's result."""

import errno
import json
import os

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest

from enginebuild.common import faults
from enginebuild.common.faults import MachineFault
from enginebuild.errors import StepError
from enginebuild.graphs import cpu
from enginebuild.steps import engine
from enginebuild.surgery import folding
from enginebuild.trt import harness
from enginebuild.trt.refusal import Complaints, ParserError, Refusal
from enginebuild.trt.runtime.errors import LoadError
from tests.jobs import job
from tests.models import hooked, onnx_model
from tests.project import linux_only
from tests.surgery.workshop import model

pytestmark = pytest.mark.plain

TOO_MANY = 1 << 48
"""More floats than a process can address."""

GREEDY = """(float[batch, 8] x) => (float[batch, 8] y) {
    rows = Shape<end = 1>(x)
    size = Mul(rows, many)
    zeros = ConstantOfShape(size)
    zero = ReduceMax<keepdims = 0>(zeros)
    y = Add(x, zero) }"""

# The variable is read by a subprocess, so it is no input: like free memory, it differs between runs with one key.
SQUEEZE = """
    import os, resource

    def compare(expected, actual):
        if os.system('test -n "$SQUEEZE"') == 0:
            with open("/proc/self/statm") as file:
                limit = int(file.read().split()[0]) * resource.getpagesize() + (32 << 20)
            resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
        return float(abs(expected["y"] - actual["y"]).max())
"""


@linux_only
def test_a_check_that_runs_out_of_memory_is_tried_alone_and_kept_nowhere(project, tmp_path):
    project.write("m.onnx", model(GREEDY, many=[1 << 23]))
    project.write("squeeze.py", SQUEEZE)
    project.spec({"m": onnx_model(compare="squeeze.py:compare")})
    flags = ("--until", "onnx", "--remote", tmp_path / "remote")

    step = project.make(*flags, env={"SQUEEZE": "1"}, code=1).steps["check:m:fp32"]
    assert step["error"].startswith("out of memory: onnxruntime: ConstantOfShape node")
    assert "tried alone" in step["warnings"][0]
    records = [json.loads(path.read_text()) for path in (tmp_path / "remote").glob("**/records/*/*.json")]
    assert records
    assert "allocate" not in str(records)

    other_machine = project.clone(tmp_path / "other", tmp_path / "other cache")
    assert other_machine.make(*flags).built == {"check:m:fp32"}
    assert project.make("--until", "onnx").built == {"check:m:fp32"}


@linux_only
def test_a_fault_is_explained_as_the_machines(project):
    step = hooked(project, ["with open('/dev/full', 'wb', 0) as file: file.write(b'x')"]).make(code=1)
    assert step.error.startswith("the disk is full")
    assert 'hook.py", line 4' in step.error


def test_onnxruntime_out_of_memory_in_a_run(tmp_path):
    onnx.save(model(GREEDY, many=[TOO_MANY]), tmp_path / "m.onnx")
    with pytest.raises(MachineFault) as raised:
        cpu.load(tmp_path / "m.onnx")({"x": np.zeros((1, 8))})
    assert raised.value.resource == "memory"


@linux_only
def test_onnxruntime_out_of_memory_while_loading(project):
    project.write("m.onnx", model("(float[1] x) => (float[n] y) { y = Add(x, w) }", w=np.zeros(1 << 23, np.float32)))
    printed = project.python("""
        import pathlib, resource
        from enginebuild.common.faults import MachineFault
        from enginebuild.graphs import cpu

        options = cpu._options()
        options.intra_op_num_threads = 1  # so that it is the weight that does not fit, and not a thread's stack
        cpu._options = lambda: options
        limit = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (16 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        try:
            cpu.load(pathlib.Path("m.onnx"))
        except MachineFault as fault:
            print(fault.resource, fault)
    """)
    assert printed == "memory onnxruntime: std::bad_alloc\n"


@pytest.mark.parametrize(("op", "values"), [("ConstantOfShape", [[TOO_MANY]]), ("Range", [0, TOO_MANY, 1])])
def test_memory_does_not_decide_what_is_folded(op, values):
    inputs = [gs.Constant(f"c{index}", np.array(each, np.int64)) for index, each in enumerate(values)]
    with pytest.raises(MachineFault):
        folding.evaluate(gs.Node(op, "node", {}, inputs, [gs.Variable("y")]), 18)


def test_a_parser_that_lacks_memory_has_not_refused_the_graph(tmp_path, monkeypatch):
    def fake_build(*_):
        raise Refusal("refused", Complaints([ParserError("conv", "Conv", "std::bad_alloc")]))

    monkeypatch.setattr(engine, "build", fake_build)
    params = {"builder": "tensorrt", "inputs": [], "profiles": [], "feeds": {}, "options": {}, "capabilities": []}
    with pytest.raises(MachineFault):
        engine.run(job(tmp_path, params, model=tmp_path))


@pytest.mark.parametrize(
    ("words", "expected"), [("Cuda Runtime (out of memory)", MachineFault), ("incompatible device", harness.WrongGpu)]
)
def test_a_full_gpu_is_not_the_wrong_gpu(tmp_path, monkeypatch, words, expected):
    def fake_engine(*_, **__):
        raise LoadError(f"the engine will not load: {words}")

    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setattr(harness, "DeserialisedEngine", fake_engine)
    params = {"builder": "tensorrt-rtx", "plugins": [], "foreign": True}
    with pytest.raises(expected), harness.start(job(tmp_path, params, engine=tmp_path)):
        pass


@pytest.mark.parametrize(
    ("text", "resource"),
    [
        ("Load model from m.onnx failed:std::bad_alloc", "memory"),
        ("Status Message: bad allocation", "memory"),
        ("Available memory of 0 is smaller than requested bytes of 256", "memory"),
        ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes", "memory"),
        ("CUDA failed to allocate: CUDA_ERROR_OUT_OF_MEMORY", "memory"),
        ("Error Code 2: OutOfMemory (no further information)", "memory"),
        ("libblas.so: failed to map segment from shared object", "memory"),
        (f"Load model from m.onnx failed:system error number {errno.EMFILE}", "files"),
        ("pthread_create failed, error code: 11", "threads"),
        (f"Load model from m.onnx failed:system error number {errno.EACCES}", None),
        ("Load model from out_of_memory/m.onnx failed:Protobuf parsing failed.", None),
        ("Calculation for Tensor storage size overflowed", None),
        ("Gather node 'memory': indices element out of data bounds", None),
    ],
)
def test_wordings(text, resource):
    fault = faults.find(RuntimeError(text))
    assert (fault and fault.resource) == resource


def test_a_fault_is_found_under_an_error_that_blames_the_model():
    with pytest.raises(StepError) as raised:
        try:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        except OSError:
            raise StepError("the checkpoint is damaged") from None
    assert faults.find(raised.value).resource == "io"
