"""Run the export and reference steps in this process, on a module of a test's own."""

import sys
import tempfile
import types
from pathlib import Path

import numpy as np
import torch

from enginebuild import pytorch
from enginebuild.accuracy import cases, inputs, measure
from enginebuild.common import shapes
from enginebuild.core.job import Job
from enginebuild.graphs import files, noise
from enginebuild.precision import emulate
from enginebuild.steps import export, reference

X = {"x": ["batch", 8]}


class Export:
    """The export of what `factory` makes. An input whose name ends in `ids` or `lengths` has integers of 1 to 2."""

    def __init__(self, tmp_path, factory, shapes_by_name=X, exporter="torchscript", **call):
        sys.modules["model_under_test"] = types.SimpleNamespace(make=factory)
        self.folder = Path(tempfile.mkdtemp(dir=tmp_path))
        self.warnings = []
        self.feeds = {name: {"range": [1, 2]} for name in shapes_by_name if name.endswith(("ids", "lengths"))}
        self.feeds |= {name: {"range": [1, 1]} for name in shapes_by_name if name.endswith("mask")}
        self.inputs = [
            {"name": name, "dtype": "int64" if name in self.feeds else "float32", "shape": shape}
            for name, shape in shapes_by_name.items()
        ]
        self.model = {"factory": "model_under_test:make", "wrap": None, "call": call, "outputs": []}
        self.model["inputs"] = self.inputs
        dims = shapes.names(dim for shape in shapes_by_name.values() for dim in shape)
        params = {
            "torch": self.model,
            "export": {"exporter": exporter} if exporter else {},
            "examples": {dim: 2 + index for index, dim in enumerate(dims)},
            "feeds": self.feeds,
        }
        self.facts = export.run(self._job(params))
        self.path = self.folder / "model.onnx"

    def error(self, scale=1, **sizes):
        """The graph's largest error against a model made afresh, as the check would measure it."""
        arrays = inputs.make(self.inputs, sizes, self.feeds, seed=7)
        arrays = {name: array * scale for name, array in arrays.items()}
        graph = files.read(self.path)
        job = self._job({"signature": {"inputs": self.inputs}})
        expected = pytorch.Runner(self.model, job, hold_noise=bool(noise.operators(graph)))(arrays)
        actual = emulate.runner(graph, job.scratch)(arrays)
        assert [array.shape for array in expected.values()] == [array.shape for array in actual.values()]
        return np.max([measure.error(array, actual[name]) for name, array in expected.items()])

    def padded_case(self, **sizes):
        """The case with padding that the reference step makes at these sizes."""
        signature = {"inputs": self.inputs, "outputs": [{"name": "output"}]}
        params = {"torch": self.model, "signature": signature, "sizes": [sizes], "samples": None, "with_samples": True}
        job = self._job({**params, "feeds": self.feeds})
        job.inputs["prepared"] = self.folder
        reference.run(job)
        return list(cases.read(self.folder))[-1]

    def _job(self, params):
        return Job(params, {}, self.folder, Path(tempfile.mkdtemp(dir=self.folder)), warn=self.warnings.append)


def of_function(function, **attributes):
    """A factory of a module whose `forward` is `function(self, ...)`. Each attribute is given by what makes it."""

    def make():
        module = type("Model", (torch.nn.Module,), {"forward": function})()
        for name, make_value in attributes.items():
            setattr(module, name, make_value())
        return module

    return make
