"""Run a graph on the CPU, in onnxruntime.

Callers may store Unsupported and Failed as facts about the graph. A fault of the machine is a MachineFault instead.
"""

import re
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as native

from enginebuild.common import faults
from enginebuild.common.filenames import MODEL
from enginebuild.errors import StepError
from enginebuild.graphs import files, nodes, protos, wire

Runner = Callable[[Mapping[str, Any]], dict[str, Any]]
"""Runs a graph: takes its inputs by name, and returns its outputs by name."""

_FAILURES = (
    native.Fail,
    native.InvalidArgument,
    native.InvalidGraph,
    native.InvalidProtobuf,
    native.NotImplemented,
    native.RuntimeException,
    RuntimeError,
)


class Unsupported(StepError):
    """onnxruntime can't load the graph, for example because the graph uses a TensorRT plugin."""


class Invalid(Unsupported):
    """onnxruntime knows every operator, but the graph breaks ONNX's rules."""


class _Unparsed(Unsupported):
    """onnxruntime can't parse the file. It says the same after an I/O error."""


class Failed(StepError):
    """The graph loads, but fails on these inputs."""


def runner(graph: gs.Graph, scratch: Path) -> Runner:
    """A function that runs `graph` as it is written: nothing is fused."""
    with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
        path = files.write(graph, Path(folder, MODEL))
        try:
            return _load(path)
        except _Unparsed as error:  # it was written just now, so reading it is what failed
            raise faults.MachineFault(f"onnxruntime can't read back {path}: {error}", "io") from None


def load(path: Path) -> Runner:
    """As `runner`, for an ONNX file. Inputs are cast to the types that the graph declares."""
    with path.open("rb") as file:
        side_files = protos.side_files(wire.read(file)[0])
    for name in side_files:
        (path.parent / name).exists()  # for the tracer, which can't see onnxruntime open it
    return _load(path)


def _load(path: Path) -> Runner:
    try:
        session = onnxruntime.InferenceSession(path, _options(), providers=["CPUExecutionProvider"])
    except _FAILURES as error:
        _raise_if_machine_fault(error)
        raise _load_error(_short_message(error)) from None
    input_types = {value.name: _numpy_type(value.type) for value in session.get_inputs()}
    output_names = [value.name for value in session.get_outputs()]

    def run(feeds: Mapping[str, Any]) -> dict[str, Any]:
        if missing := input_types.keys() - feeds.keys():
            raise Failed(f"nothing feeds its input {min(missing)!r}")
        try:
            inputs = {name: np.asarray(feeds[name], dtype) for name, dtype in input_types.items()}
            results = session.run(output_names, inputs)
        except _FAILURES as error:
            _raise_if_machine_fault(error)
            raise Failed(_short_message(error)) from None
        return dict(zip(output_names, results, strict=True))

    return run


def _raise_if_machine_fault(error: Exception) -> None:
    if fault := faults.find(error):
        raise faults.MachineFault(f"onnxruntime: {_short_message(error)}", fault.resource) from None


def _load_error(message: str) -> Unsupported:
    """The error for onnxruntime's message about a graph that it can't load."""
    if "Protobuf parsing failed" in message:
        return _Unparsed(message)
    breaks_rules = re.search("invalid model|Type Error|InferenceError", message) is not None
    unknown_operator = "registered" in message
    if breaks_rules and not unknown_operator:
        return Invalid(message)
    return Unsupported(message)


def _options() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Run the nodes in the file's order, so that each weight is cast only just before it is used.
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    options.log_severity_level = 4  # log nothing, as failures are raised
    options.enable_cpu_mem_arena = False  # it grows by doubling, and malloc reuses memory better
    options.enable_mem_pattern = False  # it helps only when one size is run many times
    options.add_session_config_entry("session.disable_prepacking", "1")  # prepacking copies every weight
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # other steps want the cores
    return options


def _numpy_type(onnxruntime_type: str) -> np.dtype[Any] | None:
    """The numpy type for a name such as `tensor(float)`. None for a sequence or a map."""
    match = re.fullmatch(r"tensor\((\w+)\)", onnxruntime_type)
    if match is None:
        return None
    return nodes.numpy_type(onnx.TensorProto.DataType.Value(match[1].upper()))


def _short_message(error: Exception) -> str:
    """onnxruntime's message, without its status codes, temporary paths and C++ signatures."""
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed:)?", "", str(error))
    text = re.sub(r"\S+\.(?:cc|h):\d+ .*? was false\. ", "", text)
    text = re.sub(
        r"Non-zero status code returned while running (\w+) node\. Name:('.*?') Status Message", r"\1 node \2", text
    )
    return " ".join(text.split())
