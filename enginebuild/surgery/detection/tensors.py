"""Pieces of graph that the modules of this package share. All of them work from opset 11."""

from collections.abc import Mapping

import numpy as np
import onnx_graphsurgeon as gs

from enginebuild.errors import StepError
from enginebuild.graphs import nodes
from enginebuild.surgery import inference, structure
from enginebuild.surgery.sweep import Sweep
from enginebuild.surgery.writer import NodeWriter

SELECTIONS = {"NonMaxSuppression": 0, "NonZero": 1}
"""The operators that select a number of rows which depends on the data, and the axis of those rows."""

LOWEST = -1e8
"""Lower than any score. It is finite, and too near zero for a conversion to take it for infinity and clamp it."""

_PADDING = "padding"


def writer(graph: gs.Graph) -> NodeWriter:
    """For nodes that are added to a graph, and replace none."""
    return NodeWriter("detect", structure.UniqueNames.of(graph), graph.opset)


def set_outputs(graph: gs.Graph, write: NodeWriter, outputs: Mapping[str, gs.Tensor]) -> None:
    """Add the written nodes to the graph, make it return these tensors under these names, and type it again."""
    copies = {name: write("Identity", tensor) for name, tensor in outputs.items()}
    graph.nodes += write.new_nodes
    for tensor in structure.tensors(graph):
        if tensor.name in outputs:
            if tensor in graph.inputs:
                raise StepError(f"`detect` makes an output {tensor.name!r}, and an input has that name: rename it")
            tensor.name = write.names.fresh(f"{tensor.name}~inner")
    for name, tensor in copies.items():
        tensor.name = name
    graph.outputs = list(copies.values())
    structure.tidy(graph)
    inference.forget(graph)
    Sweep(graph).run()


def pad_selection(write: NodeWriter, selected: gs.Tensor, axis: int, length: gs.Tensor) -> gs.Tensor:
    """The first `length` rows of what NonMaxSuppression or NonZero gives, with -1 in those that it lacks.

    `length` has the shape [1].
    """
    width = [selected.shape[1 - axis]]
    shape = write("Concat", *([length, width] if axis == 0 else [width, length]), axis=0)
    longer = write("Concat", selected, write("Expand", np.int64(-1), shape), axis=axis)
    write.new_nodes[-1].name = write.fresh_name(_PADDING)
    return write("Gather", longer, write.arange(length), axis=axis)


def is_padded(node: gs.Node) -> bool:
    """Whether only `pad_selection` reads a node. If so, it makes no difference if its result ends in rows of -1."""
    readers = node.outputs[0].outputs
    return nodes.kind(node) in SELECTIONS and len(readers) == 1 and f"~{_PADDING}" in readers[0].name


def count_true(write: NodeWriter, flags: gs.Tensor, axis: int) -> gs.Tensor:
    """How many are true along an axis, which is kept."""
    return write("ReduceSum", write.cast(flags, np.int64), axes=[axis], keepdims=1)


def corners(write: NodeWriter, boxes: gs.Tensor, box_format: str) -> tuple[gs.Tensor, gs.Tensor]:
    """The first and the second corner of boxes [batch, boxes, 4], each as [batch, boxes, 2]."""
    first = write.slice(boxes, 2, 0, 2)
    second = write.slice(boxes, 2, 2, 4)
    if box_format == "xywh":
        return first, write("Add", first, second)
    if box_format == "cxcywh":
        half = write("Mul", second, 0.5)
        return write("Sub", first, half), write("Add", first, half)
    return first, second
