"""Make fp32 products exact on a builder that rounds their factors to TF32, which has 10 bits of mantissa.

Each factor is split into a high part, which TF32 holds exactly, and the low part that is left. Then
a * b = high(a) * high(b) + high(a) * low(b) + low(a) * high(b), to within about 2 ** -21.

The parts are joined along the axis that the product sums over, so it stays one node. Three nodes and two Adds would be
simpler, but at some sizes RTX 1.5 gets those wrong, and differently in each run.

This is no family of rules, as it must come after the conversion to a precision: in 16 bits the split overflows.
"""

import string
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from enginebuild.graphs import nodes
from enginebuild.surgery import definitions
from enginebuild.surgery.rewrite import Rewrite, Rule
from enginebuild.surgery.writer import NodeWriter

SPLIT = Rewrite("split_products", "fp32 factors are split in two, so that TF32 does not round them", when="refused")

_PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")
_RECURRENT = ("GRU", "LSTM", "RNN")

_MARK = "of_parts"
"""In the name of each product of parts, so that it is not split again."""

_SHIFT = np.float32(2**13)
"""Adding x * _SHIFT to x and taking it away again rounds off the 13 bits that TF32 lacks."""

_LARGEST = np.float32(2**110)
"""The largest number that can be shifted. The product of a larger one is only as exact as TF32."""


class _Parts(NamedTuple):
    """A factor, as high + low."""

    high: gs.Tensor
    finite_high: gs.Tensor
    """For the products with a low part. That may be 0, and an infinity would then give NaN."""
    low: gs.Tensor


class _Layout(NamedTuple):
    """Where the parts of a factor go."""

    axis: int | None
    """The axis that the product sums over. None stands for a new first axis."""
    groups: int = 1
    """A convolution sums over each group of channels alone."""


_WeightKey = tuple[str, int, _Layout]
"""A constant's name, which factor it is, and its layout."""


def rules() -> list[Rule]:
    """The rules that split every fp32 product. Attention is first written out, as it has products inside."""
    return [
        SPLIT.rule(*_PRODUCTS, where=_can_split)(partial(_split_product, {})),
        definitions.DEFINITION.rule("Attention", where=_is_fp32)(definitions.inline),
    ]


def left_whole(graph: gs.Graph) -> list[gs.Node]:
    """The fp32 nodes of a typed graph that have products inside them, which `rules` can't reach."""
    return [node for node in nodes.every(graph) if nodes.kind(node) in _RECURRENT and _is_fp32(node)]


def _is_fp32(node: gs.Node) -> bool:
    return nodes.type_name(node.inputs[0]) == "float32"


def _can_split(node: gs.Node) -> bool:
    """A quantised layer is left alone. It is typed fp32, but the builder runs it in its own precision."""
    if not _is_fp32(node) or f"~{_MARK}" in node.name or (node.op == "Einsum" and len(node.inputs) != 2):
        return False
    factors = node.inputs[:2]
    return not any(map(_is_dequantised, factors)) and not all(map(_is_cast_from_few_bits, factors))


def _is_dequantised(tensor: gs.Tensor) -> bool:
    while view := nodes.producer(tensor, "Cast", "Identity", "Reshape", "Transpose"):
        tensor = view.inputs[0]
    return nodes.producer(tensor, "DequantizeLinear") is not None


def _is_cast_from_few_bits(tensor: gs.Tensor) -> bool:
    cast = nodes.producer(tensor, "Cast")
    return cast is not None and nodes.type_name(cast.inputs[0]) in ("bool", "int8", "uint8", "float16", "bfloat16")


def _split_product(weights: dict[_WeightKey, gs.Tensor], node: gs.Node, write: NodeWriter) -> gs.Tensor:
    """`weights` has the constants that are split already, since layers may share one."""
    factors = []
    for index, factor in enumerate(node.inputs[:2]):
        layout = _layout(node, index)
        key = (factor.name, index, layout)
        if not isinstance(weights.get(key), gs.Constant):  # the sweep has folded it, if it is of a constant
            parts = _split_tensor(write, factor) if nodes.value(factor) is None else _split_constant(write, factor)
            # The small terms come first, so that the sum loses less of them.
            small = [parts.low, parts.finite_high] if index else [parts.finite_high, parts.low]
            weights[key] = _joined(write, [*small, parts.high], layout)
        factors.append(weights[key])

    attrs = dict(node.attrs)
    if node.op == "Einsum":
        attrs["equation"] = _summed_over_new_axis(attrs["equation"])
    result = write(node.op, *factors, nodes.given(node, 2), **attrs)
    write.new_nodes[-1].name = write.fresh_name(_MARK)
    return result


def _layout(node: gs.Node, index: int) -> _Layout:
    """That of the first or the second factor of a product."""
    groups = node.attrs.get("group", 1)
    if node.op == "Conv":
        return _Layout(1, 1 if index else groups)
    if node.op == "ConvTranspose":
        return _Layout(0 if index else 1, groups)
    if node.op == "Einsum":
        return _Layout(None)
    is_transposed = node.attrs.get("transB" if index else "transA", 0)
    axis = -1 if index == is_transposed else -2
    rank = nodes.rank(node.inputs[index])
    return _Layout(axis if rank is None else max(rank + axis, 0))  # a factor may be a vector


def _summed_over_new_axis(equation: str) -> str:
    letter = next(each for each in string.ascii_lowercase if each not in equation.lower())
    return letter + equation.replace(",", f",{letter}")


def _joined(write: NodeWriter, parts: list[gs.Tensor], layout: _Layout) -> gs.Tensor:
    if layout.axis is None:
        return write("Concat", *(write("Unsqueeze", part, axes=[0]) for part in parts), axis=0)
    in_a_row = write("Concat", *parts, axis=layout.axis)
    if layout.groups == 1:
        return in_a_row
    by_group = [write("Reshape", part, [0] * layout.axis + [layout.groups, -1]) for part in parts]
    return write("Reshape", write("Concat", *by_group, axis=layout.axis + 1), write("Shape", in_a_row))


def _split_tensor(write: NodeWriter, x: gs.Tensor) -> _Parts:
    """The extra axis keeps RTX from fusing the split into the product before it, whose kernel stays an ordinary one."""
    x = write("Unsqueeze", x, axes=[0])
    finite = write("Clip", x, min=float(-_LARGEST), max=float(_LARGEST))
    shifted = write("Mul", finite, _SHIFT)
    finite_high = write("Sub", write("Add", shifted, finite), shifted)
    low = write("Sub", finite, finite_high)
    return _Parts(*(write("Squeeze", part, axes=[0]) for part in (write("Sub", x, low), finite_high, low)))


def _split_constant(write: NodeWriter, constant: gs.Tensor) -> _Parts:
    """As `_split_tensor`. Folding would not do it, as that may not grow the file."""
    x = nodes.value(constant)
    finite = np.clip(x, -_LARGEST, _LARGEST)
    shifted = finite * _SHIFT
    rounded = (shifted + finite) - shifted
    low = finite - rounded
    return _Parts(write.constant(x - low), write.constant(rounded), write.constant(low))
