"""A published ONNX graph on the CPU, called as an Engine is; and the example's decoding loop."""

import importlib.util
from types import SimpleNamespace

import numpy as np

from tests.project import REPO

GREEDY = REPO / "examples/generating/greedy.py"


def greedy():
    spec = importlib.util.spec_from_file_location("greedy", GREEDY)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Graph:
    """The fp16 graph of a model of the spec in the working folder."""

    def __init__(self, name):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._session = onnxruntime.InferenceSession(f"build/{name}/{name}.fp16.onnx", options)
        self.inputs = [
            SimpleNamespace(name=each.name, shape=each.shape, dtype="float32" if "float" in each.type else "int64")
            for each in self._session.get_inputs()
        ]

    def __call__(self, feed):
        """As an engine does, this refuses an input too many, or too few."""
        arrays = self._session.run(None, {name: np.asarray(value) for name, value in feed.items()})
        return {output.name: array for output, array in zip(self._session.get_outputs(), arrays, strict=True)}
