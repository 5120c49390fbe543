"""Write the forms of pooling that TensorRT's layer lacks: dilations, indices, any norm, and any number of axes.

A window is a product of ranges, so it can be pooled one axis after another. For each axis, a Gather lays the taps of
every window along a new axis, which is then reduced. Sizes are computed in the graph, so they may be dynamic.
"""

from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from enginebuild.graphs import nodes
from enginebuild.surgery.rewrite import Rewrite
from enginebuild.surgery.writer import NodeWriter

POOLING = Rewrite("pooling", "a pooling that TensorRT lacks becomes gathers and reductions", when="refused", opset=11)
UNPOOL = Rewrite("max_unpool", "MaxUnpool becomes a scatter", when="refused", opset=11)

_MOST_LAYER_AXES = 3
"""How many axes TensorRT's own layer can pool."""


class _Windows(NamedTuple):
    """The windows along one axis. The tensors are [windows, taps], with a 1 for each later axis if they are bool."""

    axis: int
    positions: gs.Tensor
    """Those in the padding are clamped to the input."""
    in_input: gs.Tensor
    in_padded_input: gs.Tensor
    """With `ceil_mode`, the last window may reach past the padding."""

    def taps(self, write: NodeWriter, x: gs.Tensor, padding: float) -> gs.Tensor:
        return write("Where", self.in_input, write("Gather", x, self.positions, axis=self.axis), padding)

    def reduce(self, write: NodeWriter, op: str, taps: gs.Tensor, keepdims: int = 0) -> gs.Tensor:
        return write(op, taps, axes=[self.axis + 1], keepdims=keepdims)


def _windows(node: gs.Node, write: NodeWriter) -> list[_Windows]:
    """The windows along each pooled axis, from the last to the first."""
    rank = len(node.attrs["kernel_shape"])
    found = []
    for index in reversed(range(rank)):
        stride = node.attrs.get("strides", [1] * rank)[index]
        offsets = np.arange(node.attrs["kernel_shape"][index]) * node.attrs.get("dilations", [1] * rank)[index]
        size = write.axis_size(node.inputs[0], 2 + index)
        count, before, after = _count_and_pads(node, write, index, size, stride, span=int(offsets[-1]) + 1)

        starts = write("Sub", write("Mul", write.arange(count), stride), before)
        positions = write("Add", write("Unsqueeze", starts, axes=[1]), offsets.astype(np.int64))
        clamped = write.at_most(write.at_least(positions, 0), write("Sub", size, 1))
        shape = [-1, len(offsets)] + [1] * (rank - 1 - index)
        in_input = write("Reshape", write("Equal", positions, clamped), shape)
        in_padded_input = write("Reshape", write("Less", positions, write("Add", size, after)), shape)
        found.append(_Windows(2 + index, clamped, in_input, in_padded_input))
    return found


def _count_and_pads(
    node: gs.Node, write: NodeWriter, index: int, size: gs.Tensor, stride: int, span: int
) -> tuple[gs.Tensor, gs.Tensor, gs.Tensor]:
    """For one pooled axis: how many windows there are, and the padding before and after. Each has shape [1]."""
    auto_pad = node.attrs.get("auto_pad", "NOTSET")
    if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        count = write.ceil_div(size, stride)
        total = write.at_least(write("Sub", write("Add", write("Mul", count, stride), span - stride), size), 0)
        smaller = write("Div", total, 2)
        larger = write("Sub", total, smaller)
        return (count, smaller, larger) if auto_pad == "SAME_UPPER" else (count, larger, smaller)

    rank = len(node.attrs["kernel_shape"])
    before, after = node.attrs.get("pads", [0] * 2 * rank)[index::rank]
    room = write("Add", size, before + after - span + stride)
    if node.attrs.get("ceil_mode"):  # a window can't start in the padding at the end
        count = write.at_most(write.ceil_div(room, stride), write.ceil_div(write("Add", size, before), stride))
    else:
        count = write("Div", room, stride)
    return count, write.fixed_size(before), write.fixed_size(after)


def _is_beyond_the_layer(node: gs.Node) -> bool:
    return (
        any(dilation != 1 for dilation in node.attrs.get("dilations", []))
        or len(node.attrs.get("kernel_shape", [])) > _MOST_LAYER_AXES
        or len(node.outputs) > 1
        or node.attrs.get("p", 2) not in (1, 2)
    )


@POOLING.rule("MaxPool", where=_is_beyond_the_layer)
def max_pool(node: gs.Node, write: NodeWriter) -> list[gs.Tensor | None]:
    """Of equal values the first has the index, as in onnxruntime and PyTorch."""
    x = node.inputs[0]
    values = x if nodes.type_name(x) in nodes.FLOATS else write.cast(x, np.float32)
    indices = _numbered(write, write("Shape", x))
    no_index = np.iinfo(np.int32).max
    for windows in _windows(node, write):
        taps = windows.taps(write, values, -np.inf)
        values = windows.reduce(write, "ReduceMax", taps)
        is_lower = write("Less", taps, write("Unsqueeze", values, axes=[windows.axis + 1]))
        candidates = write("Where", is_lower, no_index, windows.taps(write, indices, no_index))
        indices = windows.reduce(write, "ReduceMin", candidates)

    if node.attrs.get("storage_order"):
        order = [0, 1, *reversed(range(2, 2 + len(node.attrs["kernel_shape"])))]
        column_major = write("Transpose", _numbered(write, write("Gather", write("Shape", x), order)), perm=order)
        indices = write("Gather", write("Reshape", column_major, [-1]), indices)
    return [write.cast(values, nodes.dtype(x)), write.cast(indices, np.int64)]


def _numbered(write: NodeWriter, shape: gs.Tensor) -> gs.Tensor:
    """An int32 tensor of this shape, whose elements count up from 0."""
    return write("Reshape", write.cast(write.arange(write("ReduceProd", shape)), np.int32), shape)


@POOLING.rule("AveragePool", where=_is_beyond_the_layer)
def average_pool(node: gs.Node, write: NodeWriter) -> gs.Tensor:
    x = node.inputs[0]
    means = write.cast(x, np.float32)
    for windows in _windows(node, write):
        counted = windows.in_padded_input if node.attrs.get("count_include_pad") else windows.in_input
        counts = write("ReduceSum", write.cast(counted, np.float32), axes=[1], keepdims=0)
        means = write("Div", windows.reduce(write, "ReduceSum", windows.taps(write, means, 0)), write("Max", counts, 1))
    return write.cast(means, nodes.dtype(x))


@POOLING.rule("LpPool", where=_is_beyond_the_layer)
def lp_pool(node: gs.Node, write: NodeWriter) -> gs.Tensor:
    x = node.inputs[0]
    power = node.attrs.get("p", 2)
    sums = write("Pow", write("Abs", write.cast(x, np.float32)), power)
    for windows in _windows(node, write):
        sums = windows.reduce(write, "ReduceSum", windows.taps(write, sums, 0))
    return write.cast(write("Pow", sums, 1 / power), nodes.dtype(x))


@UNPOOL.rule("MaxUnpool")
def max_unpool(node: gs.Node, write: NodeWriter) -> gs.Tensor:
    """Indices count in `output_shape`, if that is given. Before onnx 1.24, ONNX's reference had this wrong."""
    x, indices, shape = nodes.padded(node, 3)
    if shape is None:
        kernel = np.array(node.attrs["kernel_shape"])
        strides = np.array(node.attrs.get("strides", [1] * len(kernel)))
        pads = np.array(node.attrs.get("pads", [0] * 2 * len(kernel))).reshape(2, -1).sum(axis=0)
        strided = write("Mul", write("Shape", x), [1, 1, *strides.tolist()])
        shape = write("Add", strided, [0, 0, *(kernel - strides - pads).tolist()])
    zeros = write("Expand", np.zeros(1, nodes.dtype(x)), write("ReduceProd", shape))
    flat = write("ScatterElements", zeros, write("Reshape", indices, [-1]), write("Reshape", x, [-1]))
    return write("Reshape", flat, shape)
