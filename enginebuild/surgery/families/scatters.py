"""Rewrite TensorScatter, and the scatters that have a reduction, which combines the updates that land on one place.

For a reduction, each update's index is compared with every place, and the updates that hit are reduced into it.
"""

from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from enginebuild.graphs import nodes
from enginebuild.surgery.rewrite import Rewrite
from enginebuild.surgery.writer import NodeWriter

SCATTER = Rewrite(
    "scatter_reduction",
    "a scatter with a reduction compares every update with every place, so memory grows with their product",
    when="allowed",
    problem="This builder can't scatter with a reduction (add, mul, max or min).",
)
CACHE_UPDATE = Rewrite("tensor_scatter", "TensorScatter becomes a gather and a Where", when="refused")


class _Reduction(NamedTuple):
    """How to compute one value of a scatter's `reduction` attribute."""

    reduce_op: str
    binary_op: str
    neutral: int | None
    """The number that changes nothing. Max and min have none, and use the data's own value."""


_REDUCTIONS = {
    "add": _Reduction("ReduceSum", "Add", 0),
    "mul": _Reduction("ReduceProd", "Mul", 1),
    "max": _Reduction("ReduceMax", "Max", None),
    "min": _Reduction("ReduceMin", "Min", None),
}


def _has_reduction_and_ranks(node: gs.Node) -> bool:
    """Whether the node has a reduction, and the ranks of its data and its indices are known."""
    return node.attrs.get("reduction") in _REDUCTIONS and all(nodes.rank(tensor) for tensor in node.inputs[:2])


def _reduce_into(
    write: NodeWriter, node: gs.Node, data: gs.Tensor, hits: gs.Tensor, updates: gs.Tensor, axis: int
) -> gs.Tensor:
    """Combine `data` with the `updates` for which `hits` is true.

    `hits` and `updates` have one more axis than `data`: `axis`, which runs over the updates.
    """
    reduction = _REDUCTIONS[node.attrs["reduction"]]
    neutral = write("Unsqueeze", data, axes=[axis]) if reduction.neutral is None else reduction.neutral
    candidates = write("Where", hits, updates, neutral)
    reduced = write(reduction.reduce_op, candidates, axes=[axis], keepdims=0)
    return write(reduction.binary_op, data, reduced)


def _is_supported_scatter_nd(node: gs.Node) -> bool:
    return _has_reduction_and_ranks(node) and isinstance(node.inputs[1].shape[-1], int)


@SCATTER.rule("ScatterND", where=_is_supported_scatter_nd)
def scatter_nd(node: gs.Node, write: NodeWriter) -> gs.Tensor:
    """The data is flattened to a matrix with one row for each place that an index can name."""
    data, indices, updates = node.inputs
    indexed_axes = indices.shape[-1]
    indices = write("Reshape", indices, [-1, indexed_axes])
    target_rows = write.constant([0])
    for axis in range(indexed_axes):
        size = write.axis_size(data, axis)
        index = write("Gather", indices, np.int64(axis), axis=1)
        index = write("Mod", index, size)  # a negative index counts from the end
        target_rows = write("Add", write("Mul", target_rows, size), index)

    rows = write("Flatten", data, axis=indexed_axes)
    updates = write("Reshape", updates, write("Concat", [-1], write.axis_size(rows, 1), axis=0))
    row_numbers = write("Unsqueeze", write.arange(write.axis_size(rows, 0)), axes=[1])
    hits = write("Equal", row_numbers, target_rows)  # [rows, updates]
    if node.attrs["reduction"] == "add" and nodes.type_name(data) in nodes.FLOATS:
        sums = write("MatMul", write.cast(hits, nodes.dtype(data)), updates)
        rows = write("Add", rows, sums)
    else:
        hits = write("Unsqueeze", hits, axes=[2])
        updates = write("Unsqueeze", updates, axes=[0])
        rows = _reduce_into(write, node, rows, hits, updates, axis=1)
    return write("Reshape", rows, write("Shape", data))


def _is_supported_scatter_elements(node: gs.Node) -> bool:
    """ONNX lets the indices be smaller than the data on the other axes too, which this rewrite can't express."""
    if not _has_reduction_and_ranks(node):
        return False
    data, indices = node.inputs[:2]
    scatter_axis = node.attrs.get("axis", 0) % len(data.shape)
    for axis, (data_size, index_size) in enumerate(zip(data.shape, indices.shape, strict=True)):
        if axis != scatter_axis and nodes.is_static((data_size, index_size)) and data_size != index_size:
            return False
    return True


@SCATTER.rule("ScatterElements", where=_is_supported_scatter_elements)
def scatter_elements(node: gs.Node, write: NodeWriter) -> gs.Tensor:
    """The scattered axis becomes two: first the places, and then the updates."""
    data, indices, updates = node.inputs
    rank = len(data.shape)
    axis = node.attrs.get("axis", 0) % rank
    size = write.axis_size(data, axis)
    places = write("Reshape", write.arange(size), [-1] + [1] * (rank - axis))
    indices = write("Mod", write.cast(indices, np.int64), size)  # a negative index counts from the end
    hits = write("Equal", places, write("Unsqueeze", indices, axes=[axis]))
    updates = write("Unsqueeze", updates, axes=[axis])
    return _reduce_into(write, node, data, hits, updates, axis + 1)


@CACHE_UPDATE.rule("TensorScatter", where=lambda node: bool(node.inputs[0].shape))
def tensor_scatter(node: gs.Node, write: NodeWriter) -> gs.Tensor:
    """Each place in the cache reads the update that lands on it, if there is one."""
    cache, updates, starts = nodes.padded(node, 3)
    rank = len(cache.shape)
    axis = node.attrs.get("axis", -2) % rank
    length = write.axis_size(cache, axis)
    sources = write("Reshape", write.arange(length), [-1] + [1] * (rank - 1 - axis))
    if starts is not None:
        sources = write("Sub", sources, write("Reshape", starts, [-1] + [1] * (rank - 1)))
    if node.attrs.get("mode") == "circular":
        sources = write("Mod", sources, length)
    clamped = write.at_most(write.at_least(sources, 0), write("Sub", write.axis_size(updates, axis), 1))
    values = write("GatherElements", updates, write("Expand", clamped, write("Shape", cache)), axis=axis)
    return write("Where", write("Equal", sources, clamped), values, cache)
