"""Hold a graph's random numbers, so that it can be compared with its source model.

onnxruntime and torch draw different numbers from one seed. So on both sides every draw is replaced by the same table,
repeated in row-major order to the size that is asked for. pytorch/noise.py is the other side.
"""

from functools import cache
from statistics import NormalDist
from typing import Any, Literal

import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import NDArray
from onnx import TensorProto

from enginebuild.graphs import nodes

HELD = {"Bernoulli", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
_RANDOM = HELD | {"Multinomial"}

_LENGTH = 251
"""A prime, so that the rows of most tensors differ."""
_STRIDE = 155
"""Near the length over the golden ratio, so that any few neighbours are spread out."""


@cache
def table(distribution: Literal["uniform", "normal"]) -> NDArray[np.float32]:
    """Evenly spaced quantiles of the standard distribution, shuffled."""
    quantiles = (np.arange(1, _LENGTH + 1) * _STRIDE % _LENGTH + 0.3) / _LENGTH
    if distribution == "normal":
        quantiles = np.array([NormalDist().inv_cdf(each) for each in quantiles])
    return quantiles.astype(np.float32)


def operators(graph: gs.Graph) -> list[str]:
    """The graph's operators that draw random numbers."""
    return sorted({node.op for node in nodes.every(graph)} & _RANDOM)


def hold(graph: gs.Graph) -> None:
    """Replace each node in HELD, in place. The graph stays sorted."""
    for scope in list(nodes.scopes(graph)):
        scope.nodes = [new for node in scope.nodes for new in (_held(node) if node.op in HELD else [node])]


def _held(node: gs.Node) -> list[gs.Node]:
    (output,) = node.outputs
    written: list[gs.Node] = []

    def write(op: str, *inputs: Any, **attrs: Any) -> gs.Variable:
        name = f"{output.name}/held{len(written)}"
        tensors = [
            each if isinstance(each, gs.Tensor) else gs.Constant(f"{name}_{index}", np.asarray(each))
            for index, each in enumerate(inputs)
        ]
        result = gs.Variable(name)
        written.append(gs.Node(op, f"{name}/{op}", attrs, tensors, [result]))
        return result

    shape = write("Shape", node.inputs[0]) if node.inputs else np.array(node.attrs["shape"], np.int64)
    ones = write("ConstantOfShape", shape, value=gs.Constant("value", np.ones(1, np.int64)))
    positions = write("Range", np.int64(0), write("Size", ones), np.int64(1))
    indexes = write("Reshape", write("Mod", positions, np.int64(_LENGTH)), shape)
    drawn = write("Gather", _values(node), indexes)
    if node.op == "Bernoulli":
        drawn = write("Less", drawn, write("Cast", node.inputs[0], to=TensorProto.FLOAT))
    write("Cast", drawn, to=nodes.element_type(output.dtype))
    node.inputs.clear()
    node.outputs.clear()
    written[-1].outputs = [output]
    return written


def _values(node: gs.Node) -> NDArray[np.float32]:
    if node.op.startswith("RandomNormal"):
        return table("normal") * np.float32(node.attrs.get("scale", 1)) + np.float32(node.attrs.get("mean", 0))
    low = np.float32(node.attrs.get("low", 0))
    return table("uniform") * (np.float32(node.attrs.get("high", 1)) - low) + low
