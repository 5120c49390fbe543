"""Remove the selections by a mask whose results need no size that depends on the data."""

import numpy as np
import onnx_graphsurgeon as gs

from enginebuild.graphs import nodes
from enginebuild.surgery import selections
from enginebuild.surgery.definitions import DEFINITION
from enginebuild.surgery.rewrite import Rewrite
from enginebuild.surgery.writer import END, NodeWriter

COMPRESS = Rewrite("compress", "Compress with a constant condition becomes Gather", when="refused")
ASSIGNMENT = Rewrite("masked_assignment", "an assignment by a mask is done without NonZero", when="refused")

_REDUCTIONS = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}


@COMPRESS.rule("Compress", where=lambda node: nodes.value(node.inputs[1]) is not None)
def compress(node: gs.Node, write: NodeWriter) -> gs.Tensor:
    x, condition = node.inputs
    if "axis" not in node.attrs:
        x = write("Reshape", x, [-1])
    return write("Gather", x, np.flatnonzero(nodes.value(condition)).astype(np.int64), axis=node.attrs.get("axis", 0))


def _loses_shape(node: gs.Node) -> bool:
    return node.outputs[0].shape is None and all(tensor.shape is not None for tensor in node.inputs)


@DEFINITION.rule("GreaterOrEqual", "LessOrEqual", where=_loses_shape, before_opset=16, refused_as=("NonZero",))
def comparison(node: gs.Node, write: NodeWriter) -> gs.Tensor:
    """ONNX infers no shape for these at older opsets, and the rules below need the mask's."""
    return write("Or", write(node.op.removesuffix("OrEqual"), *node.inputs), write("Equal", *node.inputs))


def _assigns_by_mask(node: gs.Node) -> bool:
    """Whether the indices are the coordinates of a mask that has the shape of the data's first axes."""
    data, indices, updates = node.inputs
    mask = selections.mask_of_coordinates(indices)
    if mask is None or data.shape is None or not updates.shape:
        return False
    return None not in mask.shape and list(mask.shape) == list(data.shape)[: len(mask.shape)]


# With static sizes, RTX 1.4 refuses the Expand that gives the values their number of rows, and names no NonZero.
@ASSIGNMENT.rule("ScatterND", where=_assigns_by_mask, refused_as=("NonZero", "Expand"))
def assign_by_mask(node: gs.Node, write: NodeWriter) -> gs.Tensor:
    """The nth true element takes the nth update, so no scatter is needed."""
    data, indices, updates = node.inputs
    mask = selections.mask_of_coordinates(indices)
    assert mask is not None  # the rule matched
    counts = selections.running_count(write, mask)
    rows = selections.FirstRows(write, write("Shape", counts))(updates)
    values = write("Reshape", write("Gather", rows, write.at_least(write("Sub", counts, 1), 0)), write("Shape", data))
    if node.attrs.get("reduction") in _REDUCTIONS:
        values = write(_REDUCTIONS[node.attrs["reduction"]], data, values)
    if row_axes := list(range(len(mask.shape), len(data.shape))):
        mask = write("Unsqueeze", mask, axes=row_axes)
    return write("Where", write.cast(mask, np.bool_), values, data)


def _reduces_by_mask(node: gs.Node) -> bool:
    return node.attrs.get("reduction") in _REDUCTIONS and _assigns_by_mask(node)


reduce_by_mask = ASSIGNMENT.rule("ScatterND", where=_reduces_by_mask)(assign_by_mask.apply)
"""For a parser that takes NonZero, and refuses the reduction."""


def _has_indices_from_mask(node: gs.Node) -> bool:
    _, indices, updates = node.inputs
    if nodes.rank(indices) != 2 or not updates.shape or not isinstance(indices.shape[1], int):
        return False
    return selections.mask_of_rows(indices) is not None


@ASSIGNMENT.rule("ScatterND", where=_has_indices_from_mask, refused_as=("NonZero",))
def assign_by_indices(node: gs.Node, write: NodeWriter) -> gs.Tensor:
    """There is an update for each element of the mask. The surplus goes to a spare row, which is then cut off."""
    data, indices, updates = node.inputs
    counts = selections.running_count(write, selections.mask_of_rows(indices))
    size = write("Shape", counts)
    first_rows = selections.FirstRows(write, size)
    is_wanted = write("Less", write.arange(size), write.cast(write.slice(counts, 0, -1, END), np.int64))

    length = write.axis_size(data, 0)
    places = first_rows(indices)
    is_first_axis = np.arange(indices.shape[1]) == 0
    counts_from_end = write("And", write("Less", places, 0), is_first_axis)
    places = write("Where", counts_from_end, write("Add", places, length), places)
    places = write("Where", write("Unsqueeze", is_wanted, axes=[1]), places, write("Where", is_first_axis, length, 0))
    with_spare_row = write("Concat", data, write.slice(data, 0, 0, 1), axis=0)
    return write.slice(write.copy_of(node, [with_spare_row, places, first_rows(updates)])[0], 0, 0, -1)
