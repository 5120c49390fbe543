"""Find what a 16-bit float would get wrong, as far as the graph alone shows it.

These rules need no data, so they hold under --no-check too, and for inputs larger than any sample.
What only values can show is left to mending.
"""

import math
from collections.abc import Iterator, Set

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from enginebuild.graphs import nodes
from enginebuild.precision import detectors, elements
from enginebuild.precision.elements import BF16, FP16, FP32

# The range of magnitudes in which fp16 has all its digits.
FP16_SMALLEST_NORMAL = 2.0**-14
FP16_LARGEST = 65504.0

_SENTINEL_LIMITS: dict[int, float] = {FP16: 30000.0, BF16: 1e30}
"""What a sentinel is clamped to in each type. It leaves room to add two masks, or a mask and a score."""

# A sentinel is a constant that stands for infinity: one that is at least as far from zero as these.
_NEGATIVE_SENTINEL = -1e9
_POSITIVE_SENTINEL = 1e30

_NEVER_CLAMPED = {"Conv", "Gemm", "MatMul", "Div", *nodes.QDQ}
"""Operators whose constants are weights, divisors or scales, and never sentinels."""

_GROWING = {"Exp", "ReduceProd", "ReduceSumSquare", "ReduceSum", "ReduceL1", "ReduceL2", "CumSum"}
"""Operators whose outputs may overflow fp16 although their inputs fit."""

_ARITHMETIC = {"Abs", "Add", "Cast", "Clip", "Max", "Min", "Mul", "Neg", "Pow", "ReduceMean", "Sub", "Sum"}
_PROPAGATING = elements.DATA_MOVERS | _ARITHMETIC
"""Operators whose outputs may be out of fp16's range if an input is."""

_SHRINKING = {"Div", "Log", "Reciprocal", "Sqrt", "Tanh"}
"""Operators that bring such values back into range."""

_NORMS = {"GlobalLpPool", "LpNormalization", "LpPool", "MeanVarianceNormalization"}
_ALWAYS_FP32: dict[int, set[str]] = {
    FP16: _NORMS,
    BF16: _NORMS | {"ConvTranspose", "GRU", "HardSwish", "LSTM", "Mish", "RNN"},
}
"""For each type, operators that hide squares inside them, or that ONNX allows in it and TensorRT does not build."""

_MAX_SMALL_CONSTANT = 1024
"""A constant with more elements than this is taken for a weight."""


def clamp_sentinels(graph: gs.Graph, element: int, spared: Set[str]) -> None:
    """Shrink constants that stand for infinity, such as an attention mask's, so that `element` holds them.

    A constant is left alone if one of the `spared` nodes reads it.
    """
    for _, node in nodes.walk(graph):
        if node.op == "ConstantOfShape":  # copies of a graph share their attributes, so don't edit those
            node.attrs = {key: value.copy() for key, value in node.attrs.items()}
        if node.op in _NEVER_CLAMPED or node.name in spared:
            continue
        for constant in _float_constants(node):
            if not any(reader.name in spared for reader in constant.outputs):
                _clamp(constant, _SENTINEL_LIMITS[element])


def _clamp(constant: gs.Constant, limit: float) -> None:
    values = nodes.value(constant)
    if elements.of(constant) == FP16:  # it can hold no sentinel
        return
    if -limit <= values.min(initial=0) and values.max(initial=0) <= limit:
        return
    is_huge = (values <= min(_NEGATIVE_SENTINEL, -limit)) | (values >= _POSITIVE_SENTINEL)
    is_sentinel = np.isfinite(values) & is_huge
    if is_sentinel.any():
        constant.values = np.where(is_sentinel, np.sign(values) * limit, values).astype(values.dtype)


def unsafe(graph: gs.Graph, element: int) -> set[str]:
    """The names of the nodes that must compute in fp32 when the rest of the graph computes in `element`."""
    if element == FP32:
        return set()
    names = _position_arithmetic(graph) | detectors.box_arithmetic(graph)
    names |= {node.name for _, node in nodes.walk(graph) if node.op in _ALWAYS_FP32[element]}
    if element == FP16:
        names |= _out_of_fp16_range(graph)
    return names


def _position_arithmetic(graph: gs.Graph) -> set[str]:
    """Nodes that do float arithmetic on sizes and positions alone. bf16 counts only to 256, and fp16 to 2048."""
    names = set()
    positions: set[str] = set()  # the tensors that those nodes write
    for _, node in nodes.walk(graph):
        operands = [tensor for tensor in node.inputs if elements.is_float(tensor) and not _is_small_constant(tensor)]
        reads_only_positions = bool(operands) and all(tensor.name in positions for tensor in operands)
        if _makes_positions(node) or (reads_only_positions and not _applies_weight(node)):
            names.add(node.name)
            positions.update(tensor.name for tensor in node.outputs)
    return names


def _makes_positions(node: gs.Node) -> bool:
    if node.op == "Cast":
        return elements.of(node.inputs[0]) in (TensorProto.INT32, TensorProto.INT64)
    return bool(node.op == "Range")


def _is_small_constant(tensor: gs.Tensor) -> bool:
    return isinstance(tensor, gs.Constant) and math.prod(tensor.shape) <= _MAX_SMALL_CONSTANT


def _applies_weight(node: gs.Node) -> bool:
    """Whether `node` multiplies by a true matrix, unlike the outer product of positions and frequencies."""
    if node.op not in ("Conv", "Gemm", "MatMul"):
        return False
    shapes = [tensor.shape for tensor in node.inputs if isinstance(tensor, gs.Constant)]
    return any(len(shape) > 1 and min(shape[:2]) > 1 for shape in shapes)


def _out_of_fp16_range(graph: gs.Graph) -> set[str]:
    """Squares, sums, exponentials and constants that don't fit fp16, and what follows them up to a root or a ratio."""
    names = set()
    out_of_range: set[str] = set()  # the tensors whose values may not fit
    for _, node in nodes.walk(graph):
        leaves_range = _grows(node) or any(
            _overflows_or_vanishes(constant, node) for constant in _float_constants(node)
        )
        reads_out_of_range = any(tensor.name in out_of_range for tensor in node.inputs)
        if leaves_range or (reads_out_of_range and node.op in _PROPAGATING | _SHRINKING):
            names.add(node.name)
            if node.op in _GROWING | _PROPAGATING and not _is_root(node):
                out_of_range.update(tensor.name for tensor in node.outputs if elements.is_float(tensor))
        elif node.op in ("Div", "Reciprocal"):
            divisor = node.inputs[-1]
            if any(producer.name in names for producer in divisor.inputs):
                names.add(node.name)  # the root of a tiny epsilon is still too small to divide by
    return names


def _grows(node: gs.Node) -> bool:
    """Whether the node is a square, a power, a sum or an exponential."""
    if node.op == "Mul":
        return node.inputs[0] is node.inputs[1]
    if node.op == "Pow":
        return not _is_root(node)
    return node.op in _GROWING


def _is_root(node: gs.Node) -> bool:
    """Whether the node is a Pow with a constant exponent from -1 to 1."""
    if node.op != "Pow" or not isinstance(node.inputs[1], gs.Constant):
        return False
    return bool((np.abs(nodes.value(node.inputs[1])) <= 1).all())


def _overflows_or_vanishes(constant: gs.Constant, reader: gs.Node) -> bool:
    """Whether in fp16 some value of the constant would overflow, or all would vanish. A bias may vanish."""
    values = nodes.value(constant)
    peak = max(-float(values.min(initial=0)), float(values.max(initial=0)))
    if not math.isfinite(peak):
        peak = float(np.abs(values[np.isfinite(values)]).max(initial=0))
    if peak > FP16_LARGEST:
        return True
    is_bias = reader.op in ("Add", "Conv", "Gemm") and values.ndim == 1 and values.size > 1
    return 0 < peak < FP16_SMALLEST_NORMAL and not is_bias


def _float_constants(node: gs.Node) -> Iterator[gs.Constant]:
    """The float constants among the node's inputs and attributes."""
    for value in (*node.inputs, *node.attrs.values()):
        if isinstance(value, gs.Constant) and elements.is_float(value):
            yield value
