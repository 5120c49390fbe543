"""Give a fixed number of rows to the tensors whose length depends on the data, by way of NonZero.

`x[mask]` has a row for each true element of the mask. Where each later node works on every row by itself, the same
nodes can run on more rows than that, and the surplus can be ignored at the end. Any other node is left to read the
original tensor. That is still right, but then NonZero stays in the graph.
"""

from collections.abc import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from enginebuild.graphs import nodes
from enginebuild.surgery import structure
from enginebuild.surgery.writer import END, NodeWriter

_ELEMENTWISE = {
    *("Abs", "Add", "And", "Atan", "Cast", "Ceil", "Clip", "Cos", "Div", "Elu", "Equal", "Erf", "Exp", "Floor", "Gelu"),
    *("Greater", "GreaterOrEqual", "HardSigmoid", "HardSwish", "LeakyRelu", "Less", "LessOrEqual", "Log", "Max", "Min"),
    *("Mod", "Mul", "Neg", "Not", "Or", "Pow", "Reciprocal", "Relu", "Round", "Sigmoid", "Sign", "Sin", "Softplus"),
    *("Sqrt", "Sub", "Sum", "Tan", "Tanh", "Where", "Xor"),
}

_DEFAULT_AXES = {
    **dict.fromkeys(("Concat", "GatherElements", "Split"), 0),
    **dict.fromkeys(("LayerNormalization", "LogSoftmax", "Softmax"), -1),
}
"""Operators that work along one axis, which is an attribute."""

_AXES_INPUTS = {
    **dict.fromkeys(("CumSum", "ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"), 1),
    "Slice": 3,
    "Squeeze": 1,
    "Unsqueeze": 1,
}
"""Operators that work along the axes that an input names, with its position. Older opsets have an attribute."""


def mask_of_coordinates(tensor: gs.Tensor) -> gs.Tensor | None:
    """The mask, if each row of `tensor` is the coordinates of one of its true elements."""
    transpose = nodes.producer(tensor, "Transpose")
    if transpose is None or list(transpose.attrs.get("perm", [1, 0])) != [1, 0]:
        return None
    non_zero = nodes.producer(transpose.inputs[0], "NonZero")
    return non_zero.inputs[0] if non_zero and nodes.rank(non_zero.inputs[0]) else None


def mask_of_rows(tensor: gs.Tensor) -> gs.Tensor | None:
    """The mask, if `tensor` is computed row by row from its coordinates, and so has a row for each true element."""

    def row_sources(node: gs.Node) -> list[gs.Tensor]:
        return [node.inputs[position] for position in _row_inputs(node)]

    def is_start(each: gs.Tensor) -> bool:
        return mask_of_coordinates(each) is not None or not each.inputs or not row_sources(each.inputs[0])

    masks = [mask_of_coordinates(start) for start in structure.upstream(tensor, is_start, row_sources)]
    return masks[0] if all(mask is masks[0] for mask in masks) else None


def running_count(write: NodeWriter, mask: gs.Tensor) -> gs.Tensor:
    """For each element of the flattened mask, how many are true up to and with that one."""
    flags = write.cast(write.cast(write("Reshape", mask, [-1]), np.bool_), np.int32)
    return write("CumSum", flags, np.int64(0))


def _row_inputs(node: gs.Node) -> list[int]:
    """The positions of the inputs whose nth rows make the nth row of the output. Empty if the node mixes rows."""
    op = nodes.kind(node)
    ranks = [nodes.rank(tensor) for tensor in node.inputs]
    rank = nodes.rank(node.outputs[0])
    if not rank or any(nodes.rank(tensor) is None for tensor in nodes.present(node.inputs)):
        return []
    if op in _ELEMENTWISE:
        return [index for index, tensor in enumerate(node.inputs) if ranks[index] == rank and tensor.shape[0] != 1]
    if op == "Gather":
        return [0] if node.attrs.get("axis", 0) % len(node.inputs[0].shape) else [1] if ranks[1] else []
    if op == "GatherND":
        return [1] if not node.attrs.get("batch_dims") and len(node.inputs[1].shape) > 1 else []
    if op == "MatMul":
        return [0] if ranks[1] == 2 and ranks[0] != 1 else []
    if op == "Gemm":
        return [0] if not node.attrs.get("transA") and 2 not in ranks[2:] else []

    axes = _axes(node)
    if not axes or any(axis % (rank if op == "Unsqueeze" else len(node.inputs[0].shape)) == 0 for axis in axes):
        return []
    return list(range(len(ranks))) if op in ("Concat", "GatherElements") else [0]


def _axes(node: gs.Node) -> Sequence[int]:
    """The axes that a node works along. Empty if they are not known."""
    op = nodes.kind(node)
    if op in _DEFAULT_AXES:
        return [node.attrs.get("axis", _DEFAULT_AXES[op])]
    if op not in _AXES_INPUTS:
        return []
    given = nodes.value(nodes.given(node, _AXES_INPUTS[op]))
    return list(node.attrs.get("axes", []) if given is None else given.flat)


def _follows_non_zero(tensor: gs.Tensor) -> bool:
    def is_non_zero(each: gs.Tensor) -> bool:
        return nodes.producer(each, "NonZero") is not None

    return any(map(is_non_zero, structure.upstream(tensor, is_non_zero)))


class FirstRows:
    """Writes tensors with `count` rows, which is a tensor of shape [1]. Call it with the tensor to stand in for."""

    def __init__(self, write: NodeWriter, count: gs.Tensor) -> None:
        self._write = write
        self._count = count
        self._written: dict[str, gs.Tensor] = {}

    def __call__(self, tensor: gs.Tensor) -> gs.Tensor:
        """The first rows of `tensor`. If it has too few, others follow: copies of its row, if it has only one."""
        if tensor.name not in self._written:
            rebuilt = self._from_inputs(tensor.inputs[0], tensor) if tensor.inputs else None
            if rebuilt is None:
                rebuilt = self._take(tensor, self._write.axis_size(tensor, 0))
            self._written[tensor.name] = rebuilt
        return self._written[tensor.name]

    def _take(self, tensor: gs.Tensor, length: gs.Tensor) -> gs.Tensor:
        write = self._write
        last = write.at_least(write("Sub", length, 1), 0)
        return write("Gather", tensor, write.at_most(write.arange(self._count), last))

    def _from_inputs(self, node: gs.Node, tensor: gs.Tensor) -> gs.Tensor | None:
        if (mask := mask_of_coordinates(tensor)) is not None:
            return self._coordinates(mask)
        op = nodes.kind(node)
        if op == "Slice" and _cuts_rows_off_the_end(node):
            return self(node.inputs[0])
        if op in ("Expand", "Reshape") and nodes.rank(node.inputs[0]) is not None:
            return self._resized(node)
        positions = _row_inputs(node)
        if not positions or not _follows_non_zero(tensor):
            return None
        inputs = [self(each) if index in positions else each for index, each in enumerate(node.inputs)]
        return self._write.copy_of(node, inputs)[node.outputs.index(tensor)]

    def _coordinates(self, mask: gs.Tensor) -> gs.Tensor:
        """Each true element's number is put at its place among the true ones. The false ones share a spare place."""
        write = self._write
        is_true = write.cast(write("Reshape", mask, [-1]), np.bool_)
        size = write("Shape", is_true)
        counts = write.cast(running_count(write, mask), np.int64)
        places = write("Where", is_true, write("Sub", counts, 1), size)
        zeros = write("Expand", np.zeros(1, np.int64), write("Add", size, 1))
        numbers = write("ScatterElements", zeros, places, write.arange(size))
        numbers = write("Unsqueeze", self._take(numbers, write.slice(counts, 0, -1, END)), axes=[1])

        columns: list[gs.Tensor] = []
        for axis in reversed(range(len(mask.shape))):
            length = write.axis_size(mask, axis)
            columns.insert(0, write("Mod", numbers, length))
            numbers = write("Div", numbers, length)
        return write("Concat", *columns, axis=1)

    def _resized(self, node: gs.Node) -> gs.Tensor | None:
        """For an Expand or a Reshape. Only the first of its sizes may depend on the data."""
        write = self._write
        source = node.inputs[0]
        row_shape = self._row_shape(node)
        if row_shape is None or (node.op == "Reshape" and not source.shape):
            return None
        shape = write("Concat", self._count, *row_shape, axis=0)
        if node.op == "Expand":
            has_rows = len(source.shape) == len(node.outputs[0].shape)
            return write("Expand", self(source) if has_rows else source, shape)
        elements = write("ReduceProd", shape)
        one_row = FirstRows(write, write.fixed_size(1))(source)
        rows = FirstRows(write, write.ceil_div(elements, write("ReduceProd", write("Shape", one_row))))(source)
        return write("Reshape", write.slice(write("Reshape", rows, [-1]), 0, 0, elements), shape)

    def _row_shape(self, node: gs.Node) -> list[gs.Tensor] | None:
        """The pieces of the shape that an Expand or a Reshape gives each row. None if they are not known."""
        shape = node.outputs[0].shape
        if not shape:
            return None
        if nodes.is_static(shape[1:]):
            return [self._write.fixed_size(size) for size in shape[1:]]
        concat = nodes.producer(node.inputs[1], "Concat")
        if node.op != "Expand" or concat is None or list(concat.inputs[0].shape or []) != [1]:
            return None
        return list(concat.inputs[1:]) if list(node.inputs[1].shape or []) == [len(shape)] else None


def _cuts_rows_off_the_end(node: gs.Node) -> bool:
    """Whether a Slice keeps the first rows, up to a number that is not a constant."""
    _, starts, ends, axes, steps = nodes.padded(node, 5)
    if ends is None or nodes.value(ends) is not None:
        return False
    wanted = ((starts, [0]), (axes, [0]), (steps, [1]))
    return all(tensor is None or np.array_equal(nodes.value(tensor), values) for tensor, values in wanted)
