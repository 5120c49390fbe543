"""Small graphs, written as text, and the precision steps run on them in this process."""

import numpy as np
import onnx
from onnx import numpy_helper, parser

from enginebuild.common.filenames import MODEL
from enginebuild.common.precisions import PRECISIONS
from enginebuild.errors import StepError
from enginebuild.graphs import files, typing
from enginebuild.steps import calibrate, check, convert, engine, mend, reference, widen
from tests.jobs import job, skipping_what_rtx_1_4_lacks

TOLERANCE = {"fp32": 0.005, "fp16": 0.02, "bf16": 0.05, "int8": 0.15, "fp8": 0.15, "int4": 0.3}


def rand(*shape, seed=0, scale=1.0):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype(np.float32)


def model(text, opset=18, **weights):
    """A model of ONNX's text syntax. Each node is named after its first output."""
    parsed = parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "acme": 1]> g {text}')
    for name, value in weights.items():
        array = np.float32(value) if isinstance(value, float) else value
        parsed.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    for node in every_node(parsed.graph):
        node.name = node.output[0]
    return parsed


def every_node(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from every_node(attribute.g)


def mlp(depth=2, width=64, opset=18, **changed):
    """Layers h0, h1, ... with weights w0, w1, ... `changed` replaces some of those weights."""
    body = " ".join(f"h{i} = MatMul(a{i}, w{i}) a{i + 1} = LeakyRelu(h{i})" for i in range(depth))
    weights = {f"w{i}": rand(width, width, seed=i, scale=(2 / width) ** 0.5) for i in range(depth)}
    ends = f"(float[batch, {width}] x) => (float[batch, {width}] y)"
    return model(f"{ends} {{ a0 = Identity(x) {body} y = Identity(a{depth}) }}", opset, **{**weights, **changed})


class Bench:
    """One source model, taken as already prepared. `result` is the folder of its latest conversion."""

    def __init__(self, tmp_path, source, samples=None, feeds=None, every_sample=False):
        self.tmp = tmp_path
        self.every_sample = every_sample
        self.samples = samples
        self.feeds = feeds or {}
        self.warnings = []
        self.source = job(tmp_path, {}).out
        self.result = self.source
        onnx.save(source, self.source / MODEL)
        self.signature = typing.signature(files.read(self.source / MODEL))

    def step(self, module, params, **inputs):
        """Run a step. Returns its output folder and its facts."""
        made = job(self.tmp, params, warn=self.warnings.append, **inputs)
        return made.out, module.run(made)

    def random_samples(self):
        first = self.signature["inputs"][0]
        shape = [16 if dim == "batch" else dim for dim in first["shape"]]
        return [{first["name"]: rand(*shape, seed=seed)} for seed in range(4)]

    def data(self):
        """Write the samples, or random ones if there are none, to files. Returns a step's parameter for them."""
        paths = []
        for index, arrays in enumerate(self.samples or self.random_samples()):
            paths.append(str(self.source / f"{index}.npz"))
            np.savez(paths[-1], **arrays)
        return {"files": paths}

    def reference(self, **params):
        defaults = {
            "signature": self.signature,
            "sizes": [] if self.samples else [{"batch": 1}, {"batch": 3}],
            "samples": self.data() if self.samples else None,
            "with_samples": True,
            "every_sample": self.every_sample,
            "feeds": self.feeds,
            "path": str(self.source / MODEL),
        }
        return self.step(reference, {**defaults, **params}, prepared=self.source)

    def calibrate(self, **params):
        return self.step(calibrate, {"data": self.data(), "method": None, **params}, model=self.source)[0]

    def inputs(self, precision):
        """The inputs of a convert or mend step. It is given ranges where the plan would give them."""
        inputs = {"model": self.source}
        has_scales = any(node.op_type == "DequantizeLinear" for node in onnx.load(self.source / MODEL).graph.node)
        if PRECISIONS[precision].quantises_activations and not has_scales:
            inputs["ranges"] = self.calibrate()
        return inputs

    def convert(self, precision, fp16_layers=False, **settings):
        params = {"precision": precision, "convert": settings, "fp16_layers": fp16_layers}
        self.result, facts = self.step(convert, params, **self.inputs(precision))
        onnx.checker.check_model(self.result / MODEL, full_check=True)
        return facts

    def mend(self, precision, tolerance=None, **more):
        if tolerance is None:
            tolerance = {"*": TOLERANCE[precision]}
        params = {"precision": precision, "convert": {}, "compare": None, "tolerance": tolerance, **more}
        self.result, facts = self.step(mend, params, reference=self.reference()[0], **self.inputs(precision))
        if "failed" in facts:
            assert not list(self.result.iterdir())
            raise StepError(facts["failed"])
        return facts

    def widen(self):
        self.result, facts = self.step(widen, {}, model=self.result)
        onnx.checker.check_model(self.result / MODEL, full_check=True)
        return facts

    def check(self, compare=None, **more):
        return self.step(check, {"compare": compare, **more}, model=self.result, reference=self.reference()[0])[1]

    def error(self):
        """The worst error of any output; infinite if there is a problem."""
        facts = self.check()
        return np.inf if facts["problems"] else max(facts["errors"].values())

    def build(self, sm=89):
        """Build the result with the real builder."""
        params = {
            "builder": "tensorrt-rtx",
            "capabilities": [sm],
            "profiles": [{"batch": [1, 2, 4]}],
            "inputs": self.signature["inputs"],
            "feeds": {},
            "options": {},
        }
        with skipping_what_rtx_1_4_lacks():
            facts = self.step(engine, params, model=self.result)[1]
        if "refused" in facts:
            raise StepError(facts["refused"]["message"])
        return facts

    @property
    def bytes(self):
        return (self.result / MODEL).read_bytes()

    def nodes(self, op):
        return [node for node in every_node(onnx.load(self.result / MODEL).graph) if node.op_type == op]
