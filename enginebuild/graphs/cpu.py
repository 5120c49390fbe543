"""Run a graph on the CPU, in onnxruntime."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import onnx_graphsurgeon as gs
import onnxruntime

from enginebuild.graphs import files

Runner = Callable[[Mapping[str, Any]], dict[str, Any]]


def runner(graph: gs.Graph, scratch: Path) -> Runner:
    """A function from inputs to outputs, by name, that runs `graph` as it is written: nothing is fused."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # other steps want the cores
    with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
        path = files.write(graph, Path(folder, files.MODEL))
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    inputs = [value.name for value in session.get_inputs()]
    outputs = [value.name for value in session.get_outputs()]

    def run(feeds: Mapping[str, Any]) -> dict[str, Any]:
        return dict(zip(outputs, session.run(outputs, {name: feeds[name] for name in inputs}), strict=True))

    return run
