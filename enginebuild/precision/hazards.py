"""What a 16-bit float would get wrong, as far as the graph alone shows it.

These rules need no data, so they hold under --no-check too, and for inputs larger than any sample.
What only values can show is left to mending.
"""

import math
from collections.abc import Set

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from enginebuild.graphs import nodes
from enginebuild.precision import elements
from enginebuild.precision.elements import BF16, FP16

SMALLEST_NORMAL, LARGEST = 2.0**-14, 65504.0
"""The range in which fp16 has all its digits."""

_SENTINELS: dict[int, float] = {FP16: 30000.0, BF16: 1e30}
"""What stands for "infinitely large". It leaves room to add two masks, or a mask and a score."""

_GROWS = {"Exp", "ReduceProd", "ReduceSumSquare", "ReduceSum", "ReduceL1", "ReduceL2", "CumSum"}
_PLAIN = {"Abs", "Add", "Cast", "Clip", "Max", "Min", "Mul", "Neg", "Pow", "ReduceMean", "Sub", "Sum"}
_CARRIES = elements.MOVES | _PLAIN
_TAMES = {"Div", "Log", "Reciprocal", "Sqrt", "Tanh"}
_NORMS = {"GlobalLpPool", "LpNormalization", "LpPool", "MeanVarianceNormalization"}
_ALWAYS_FP32: dict[int, set[str]] = {
    FP16: _NORMS,
    BF16: _NORMS | {"ConvTranspose", "GRU", "HardSwish", "LSTM", "Mish", "RNN"},
}
"""Operators that hide squares inside them, or that ONNX allows in a type and TensorRT does not build in it."""
_WEIGHTS = 1024


def clamp_sentinels(graph: gs.Graph, element: int, spared: Set[str]) -> None:
    """Shrink constants that stand for infinity, such as an attention mask's, before they become it."""
    for _, node in nodes.walk(graph):
        if node.op == "ConstantOfShape":  # copies of a graph share their attributes
            node.attrs = {key: value.copy() for key, value in node.attrs.items()}
        for tensor in (*node.inputs, *node.attrs.values()):
            if not _is_float_constant(tensor) or node.op in ("Conv", "Gemm", "Div", *nodes.QDQ):
                continue
            if node.op == "MatMul" or any(reader.name in spared for reader in (node, *tensor.outputs)):
                continue
            values, limit = nodes.value(tensor), _SENTINELS[element]
            if elements.of(tensor) == FP16 or -limit <= values.min(initial=0) <= values.max(initial=0) <= limit:
                continue
            sentinel = np.isfinite(values) & ((values <= -max(1e9, limit)) | (values >= 1e30))
            if sentinel.any():
                tensor.values = np.where(sentinel, np.sign(values) * limit, values).astype(values.dtype)


def unsafe(graph: gs.Graph, element: int) -> set[str]:
    """The names of the nodes that must compute in fp32."""
    if element not in _ALWAYS_FP32:
        return set()
    found = _counting(graph) | {n.name for _, n in nodes.walk(graph) if n.op in _ALWAYS_FP32[element]}
    return found | _out_of_range(graph) if element == FP16 else found


def _counting(graph: gs.Graph) -> set[str]:
    """Arithmetic on sizes and positions alone: bf16 counts only to 256, and fp16 to 2048."""
    found, counts = set[str](), set[str]()
    for _, node in nodes.walk(graph):
        floats = [tensor for tensor in node.inputs if elements.of(tensor) in elements.FLOATS]
        counted = [tensor.name in counts for tensor in floats if not _is_small_constant(tensor)]
        starts = node.op == "Cast" and elements.of(node.inputs[0]) in (TensorProto.INT32, TensorProto.INT64)
        if starts or node.op == "Range" or (counted and all(counted) and not _is_layer(node)):
            found.add(node.name)
            counts.update(tensor.name for tensor in node.outputs)
    return found


def _is_layer(node: gs.Node) -> bool:
    """Whether `node` applies a weight, unlike the outer product of positions and frequencies."""
    weights = [t for t in node.inputs if isinstance(t, gs.Constant) and len(t.shape) > 1]
    return node.op in ("Conv", "Gemm", "MatMul") and any(min(t.shape[:2]) > 1 for t in weights)


def _out_of_range(graph: gs.Graph) -> set[str]:
    """Squares, sums, exponentials and constants that don't fit, and what follows until a root or a ratio."""
    found, wide = set[str](), set[str]()
    for _, node in nodes.walk(graph):
        reads_wide = any(tensor.name in wide for tensor in node.inputs)
        grows = _grows(node) or any(_misfit(t, node) for t in (*node.inputs, *node.attrs.values()))
        if grows or (reads_wide and node.op in _CARRIES | _TAMES):
            found.add(node.name)
            if node.op in _GROWS | _CARRIES and not _is_root(node):
                wide.update(t.name for t in node.outputs if elements.of(t) in elements.FLOATS)
        elif node.op in ("Div", "Reciprocal") and any(n.name in found for n in node.inputs[-1].inputs):
            found.add(node.name)  # the root of a tiny epsilon is still too small to divide by
    return found


def _grows(node: gs.Node) -> bool:
    if node.op == "Mul":
        return node.inputs[0] is node.inputs[1]
    return node.op in _GROWS or (node.op == "Pow" and not _is_root(node))


def _is_root(node: gs.Node) -> bool:
    if node.op != "Pow" or not isinstance(node.inputs[1], gs.Constant):
        return False
    return bool((np.abs(nodes.value(node.inputs[1])) <= 1).all())


def _misfit(tensor: object, node: gs.Node) -> bool:
    """Whether this is a constant that would overflow, or vanish as a whole."""
    if not _is_float_constant(tensor):
        return False
    values = nodes.value(tensor)
    peak = max(-float(values.min(initial=0)), float(values.max(initial=0)))
    if not math.isfinite(peak):
        peak = float(np.abs(values[np.isfinite(values)]).max(initial=0))
    is_bias = node.op in ("Add", "Conv", "Gemm") and values.ndim == 1 and values.size > 1
    return peak > LARGEST or (0 < peak < SMALLEST_NORMAL and not is_bias)


def _is_float_constant(tensor: object) -> bool:
    return isinstance(tensor, gs.Constant) and elements.of(tensor) in elements.FLOATS


def _is_small_constant(tensor: gs.Tensor) -> bool:
    return isinstance(tensor, gs.Constant) and math.prod(tensor.shape) <= _WEIGHTS
