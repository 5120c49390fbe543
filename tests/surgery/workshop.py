"""Small graphs in ONNX's text syntax, taken through prepare, onnxruntime and the real builder."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

from enginebuild.common import adapting, shapes
from enginebuild.common.filenames import BASELINE
from enginebuild.errors import StepError
from enginebuild.steps import adapt, engine, prepare
from tests.jobs import job, skipping_what_rtx_1_4_lacks


def model(text, opset=17, **weights):
    """`text` is `(inputs) => (outputs) { nodes }`. Each node is named after its first output."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "acme": 1]>'
    made = onnx.parser.parse_model(f"{header} main {text}")
    made.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in weights.items())
    for node in walk(made.graph):
        node.name = node.name or f"{node.op_type}_{node.output[0]}"
    return made


def walk(graph):
    """Every node of a GraphProto, in subgraphs too."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from walk(attribute.g)


def noise(*shape, dtype=np.float32):
    """Random values, which are always the same for one shape."""
    return np.random.default_rng(shape).normal(0, 0.5, shape).astype(dtype)


def run(path, feeds):
    """The outputs of an ONNX file, or of its bytes, in onnxruntime with nothing fused."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return session.run(None, {value.name: feeds[value.name] for value in session.get_inputs()})


class Prepared:
    """The result of the prepare step. Every named dimension ranges over 1, 2, 4 unless told otherwise."""

    def __init__(self, tmp_path, source, allow=(), **params):
        self.tmp_path = tmp_path
        self.warnings = []
        self.builder = {"builder": "tensorrt-rtx", "capabilities": [89], "options": {}}
        self.context = {}
        self.source = source
        if isinstance(source, onnx.ModelProto):
            self.source = Path(tempfile.mkdtemp(dir=tmp_path), "source.onnx")
            onnx.save(source, self.source)
        params = {"path": str(self.source), "inputs": {}, "fixed": {}, "graph": {"allow": list(allow)}, **params}
        step = job(tmp_path, params, warn=self.warnings.append)
        self.facts = prepare.run(step)
        self.folder = step.out
        self.baseline = step.out / BASELINE
        self.rewrites = {rewrite["name"] for rewrite in self.facts["rewrites"]}
        self.names = shapes.names(dim for entry in self.facts["inputs"] for dim in entry["shape"])

    @property
    def path(self):
        return self.folder / "model.onnx"

    @property
    def graph(self):
        return onnx.load(self.path).graph

    @property
    def ops(self):
        return [node.op_type for node in walk(self.graph)]

    def feeds(self, size=3):
        """Random inputs, in which every named dimension has this size."""
        random = np.random.default_rng(size)
        made = {}
        for entry in self.facts["inputs"]:
            shape = shapes.evaluate(entry["shape"], dict.fromkeys(self.names, size))
            high = {"uint8": 256, "int32": 2, "int64": 2, "bool": 2}.get(entry["dtype"])
            values = random.integers(0, high, shape) if high else random.normal(size=shape)
            made[entry["name"]] = np.asarray(values).astype(entry["dtype"])
        return made

    def assert_equal(self, to=None, atol=1e-5, **given):
        """The graph is valid, and computes what `to` does: by default, the source."""
        onnx.checker.check_model(self.path, full_check=True)
        for size in (1, 3):
            feeds = self.feeds(size) | given
            for got, wanted in zip(run(self.path, feeds), run(to or self.source, feeds), strict=True):
                assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)  # `strict` needs numpy 2
                np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=atol)
        return self

    def build(self, **ranges):
        """Run the engine step, which must make an engine, and return its facts."""
        facts = self.try_building(**ranges)
        if "refused" in facts:
            raise StepError(facts["refused"]["message"])
        return facts

    def try_building(self, **ranges):
        """Run the engine step, and return its facts. They may be the parser's refusal."""
        profile = {name: ranges.get(name, [1, 2, 4]) for name in self.names}
        params = {**self.builder, "inputs": self.facts["inputs"], "profiles": [profile], "feeds": {}}
        step = job(self.tmp_path, params, self.context, model=self.folder)
        with skipping_what_rtx_1_4_lacks():
            facts = engine.run(step)
        self.engine = step.out / "model.engine"
        assert "refused" in facts or self.engine.stat().st_size
        return facts

    def refusal(self, **ranges):
        """Our part of the builder's error, which comes before TensorRT's own."""
        with pytest.raises(StepError) as raised:
            self.build(**ranges)
        ours, _, theirs = str(raised.value).rpartition("\n\n")
        assert "tensorrt" in theirs.lower()
        return ours

    def adapt(self):
        """Have the parser refuse the graph, and continue with the graph that the adapt step makes of it."""
        assert self.facts["adaptable"]
        step = job(self.tmp_path, {"refused": self.try_building()["refused"]}, model=self.folder)
        self.rewrites = {rewrite["name"] for rewrite in adapt.run(step)["rewrites"]}
        self.folder = step.out
        return self

    def adapt_until_built(self, **ranges):
        """As `make` does. `rewrites` is then those of all rounds."""
        self.rewrites = set()
        must_split = adapting.must_split_products(self.builder["builder"], self.builder["options"])
        is_split = False
        for _ in range(adapting.MAX_ROUNDS):
            if refused := self.try_building(**ranges).get("refused"):
                assert self._adapt_with(adapting.params(refused, False, is_split)), refused["message"]
            elif must_split and not is_split and self._adapt_with(adapting.splitting_params()):
                is_split = True
            else:
                return self
        raise AssertionError("it is still refused")

    def _adapt_with(self, params):
        """Run the adapt step, and return whether it changed the graph."""
        step = job(self.tmp_path, params, warn=self.warnings.append, model=self.folder)
        applied = {rewrite["name"] for rewrite in adapt.run(step)["rewrites"]}
        if applied:
            self.rewrites |= applied
            self.folder = step.out
        return bool(applied)


def failure(tmp_path, source, **params):
    """The message with which prepare fails."""
    with pytest.raises(StepError) as raised:
        Prepared(tmp_path, source, **params)
    return str(raised.value)


def repaired(tmp_path, source, rewrite, allow=(), **comparison):
    """Assert that the rewrite is reported, keeps the meaning, and gives a graph that builds."""
    prepared = Prepared(tmp_path, source, allow)
    assert rewrite in prepared.rewrites
    assert not prepared.baseline.exists()
    prepared.assert_equal(**comparison).build()
    return prepared


def cases(**named):
    """Run a test once for each of these models, as its argument `source`."""
    return pytest.mark.parametrize("source", named.values(), ids=named)
