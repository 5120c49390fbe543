"""Write the arithmetic that parsers lack: CumProd, Log1p, Expm1, and a floored Mod of floats."""

import math

import numpy as np
import onnx_graphsurgeon as gs

from enginebuild.graphs import nodes
from enginebuild.surgery.rewrite import Rewrite
from enginebuild.surgery.writer import NodeWriter

CUMPROD = Rewrite("cumprod", "CumProd becomes products of gathered factors", when="refused")
ARITHMETIC = Rewrite("arithmetic", "Log1p, Expm1 and Mod become simpler arithmetic", when="refused", opset=11)

_TAPS = 16

_LONGEST_AXIS = 2**31 // _TAPS
"""With a longer axis, a step's tensor would be too large for TensorRT."""

_NEAR_ZERO = 0.25
"""Below this, Log and Exp lose digits, and the series that take their place are exact to float32's."""


def _has_known_axis(node: gs.Node) -> bool:
    return bool(node.inputs[0].shape) and nodes.value(node.inputs[1]) is not None


@CUMPROD.rule("CumProd", where=_has_known_axis)
def cumulative_product(node: gs.Node, write: NodeWriter) -> gs.Tensor:
    """Each step multiplies `_TAPS` partial products that lie side by side.

    Doubling with Mul would do less work. But TensorRT fuses such a chain, in a time that doubles with each step.
    """
    x = node.inputs[0]
    axis = nodes.value(node.inputs[1]).item() % len(x.shape)
    size = write.axis_size(x, axis)
    direction = 1 if node.attrs.get("reverse") else -1

    def product_at(tensor: gs.Tensor, distances: nodes.Array) -> gs.Tensor:
        positions = write("Add", write("Unsqueeze", write.arange(size), axes=[1]), direction * distances)
        clamped = write.at_most(write.at_least(positions, 0), write("Sub", size, 1))
        shape = [-1, len(distances)] + [1] * (len(x.shape) - 1 - axis)
        is_inside = write("Reshape", write("Equal", positions, clamped), shape)
        factors = write("Where", is_inside, write("Gather", tensor, clamped, axis=axis), 1)
        return write("ReduceProd", factors, axes=[axis + 1], keepdims=0)

    products = write.cast(x, np.float32) if nodes.type_name(x) in nodes.FLOATS else x
    if node.attrs.get("exclusive"):
        products = product_at(products, np.ones(1, np.int64))
    longest = x.shape[axis] if isinstance(x.shape[axis], int) else _LONGEST_AXIS
    span = 1
    while span < longest:
        products = product_at(products, np.arange(0, min(span * _TAPS, longest), span, dtype=np.int64))
        span *= _TAPS
    return write.cast(products, nodes.dtype(x))


def _polynomial(write: NodeWriter, x: gs.Tensor, coefficients: list[float]) -> gs.Tensor:
    """The coefficients start with that of the power 0."""
    total = write.constant(np.float32(coefficients[-1]))
    for coefficient in reversed(coefficients[:-1]):
        total = write("Add", write("Mul", total, x), coefficient)
    return total


@ARITHMETIC.rule("Log1p")
def log1p(node: gs.Node, write: NodeWriter) -> gs.Tensor:
    """The series is that of 2 * atanh(x / (2 + x))."""
    x = write.cast(node.inputs[0], np.float32)
    ratio = write("Div", x, write("Add", x, 2))
    series = write("Mul", ratio, _polynomial(write, write("Mul", ratio, ratio), [2 / n for n in (1, 3, 5, 7, 9)]))
    result = write("Where", write("Less", write("Abs", x), _NEAR_ZERO), series, write("Log", write("Add", x, 1)))
    return write.cast(result, nodes.dtype(node.inputs[0]))


@ARITHMETIC.rule("Expm1")
def expm1(node: gs.Node, write: NodeWriter) -> gs.Tensor:
    x = write.cast(node.inputs[0], np.float32)
    series = write("Mul", x, _polynomial(write, x, [1 / math.factorial(n) for n in range(1, 8)]))
    result = write("Where", write("Less", write("Abs", x), _NEAR_ZERO), series, write("Sub", write("Exp", x), 1))
    return write.cast(result, nodes.dtype(node.inputs[0]))


def _is_floored_mod_of_floats(node: gs.Node) -> bool:
    return not node.attrs.get("fmod") and nodes.type_name(node.inputs[0]) in nodes.FLOATS


@ARITHMETIC.rule("Mod", where=_is_floored_mod_of_floats)
def floored_mod(node: gs.Node, write: NodeWriter) -> gs.Tensor:
    """The remainder takes the divisor's sign."""
    x, divisor = (write.cast(tensor, np.float32) for tensor in node.inputs)
    remainder = write("Mod", x, divisor, fmod=1)
    has_other_sign = write("Less", write("Mul", remainder, write("Sign", divisor)), 0)
    result = write("Where", has_other_sign, write("Add", remainder, divisor), remainder)
    return write.cast(result, nodes.dtype(node.inputs[0]))
