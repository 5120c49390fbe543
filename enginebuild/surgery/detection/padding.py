"""Pad the rows that a graph's own NonMaxSuppression or NonZero selects, so that its outputs have a fixed size.

An output then has the source's first `detect.max` rows, followed by zeros. Rows that a later node chooses among are
padded to the most that there can be, so that nothing is lost on the way.
"""

import numpy as np
import onnx_graphsurgeon as gs

from enginebuild.common.detection import COUNT, DetectorNote
from enginebuild.errors import StepError
from enginebuild.graphs import detector_note, nodes
from enginebuild.surgery import structure
from enginebuild.surgery.detection import rows, tensors
from enginebuild.surgery.detection.tensors import LOWEST, SELECTIONS
from enginebuild.surgery.rewrite import Rewrite
from enginebuild.surgery.sweep import Sweep
from enginebuild.surgery.writer import NodeWriter

_MOST_KEPT = 10_000
"""The most boxes of one class that an NMS may keep for a later node to choose among."""

_IGNORED = {"NonZero": 0, "NonMaxSuppression": LOWEST, "ReduceMax": LOWEST, "ReduceMin": -LOWEST, "ReduceSum": 0}
"""For each operator that looks at all rows, a value that makes no difference to it."""

_SHAPE_ARITHMETIC = ("Cast", "Gather", "ReduceProd", "Squeeze")

_BEFORE_PADDING = Rewrite("detect", "the graph is simplified so that its rows can be followed")


def pad(graph: gs.Graph, most: int) -> DetectorNote:
    """Pad the outputs that have rows, and add the output `count`."""
    declared = {tensor.name: tensor.shape for tensor in graph.outputs}
    Sweep(graph).run([_branch_for_some_rows])
    _merge_equal_selections(graph)
    followed = rows.follow(graph)
    padded = {tensor.name: found for tensor in graph.outputs if (found := followed.find(tensor))}
    _check_outputs(graph, padded)

    write = tensors.writer(graph)
    counts: dict[str, gs.Tensor] = {}
    for name, each in followed.rows.items():
        if each.first_of is None:
            counts[name] = _pad_selection(write, each, most)
        else:
            counts[name] = _at_most(write, counts[each.first_of.rows], each.first_of.number)
    for node, index in followed.to_mask:
        _hide_padding(write, node, index, followed, counts)

    count = _at_most(write, counts[next(iter(padded.values())).name], most)
    outputs = {COUNT: write.cast(count, np.int32)}
    for tensor in graph.outputs:
        found = padded.get(tensor.name)
        outputs[tensor.name] = _first_rows(write, tensor, found.axis, count, most) if found else tensor
    tensors.set_outputs(graph, write, outputs)

    for tensor in graph.outputs[1:]:
        tensor.shape = declared[tensor.name]
        if tensor.name in padded:
            tensor.shape[padded[tensor.name].axis] = most
    return {"version": detector_note.VERSION, "axes": {name: found.axis for name, found in padded.items()}}


def _check_outputs(graph: gs.Graph, padded: dict[str, rows.Padded]) -> None:
    if not padded:
        listing = "".join(f"\n  {tensor.name}: {nodes.type_text(tensor)}" for tensor in graph.outputs)
        raise StepError(
            "`detect` has nothing to do: this is not one of torchvision's detectors, and no output has rows that "
            "NonMaxSuppression or NonZero selects, outside an If or a Loop. To add NMS to a raw head, set "
            f"`detect.layout`, or `detect.boxes` and `detect.scores`. The outputs are:{listing}"
        )
    if any(tensor.name == COUNT for tensor in graph.outputs):
        raise StepError(f"`detect` adds the output {COUNT!r}, and the model has one already: leave it out of `outputs`")
    first, *others = padded
    for other in others:
        if padded[other].name != padded[first].name:
            raise StepError(
                f"the outputs {first!r} and {other!r} have rows from different selections, and `detect` gives one "
                "`count`: leave one of them out of `outputs`"
            )


def _asks_if_rows_are_empty(node: gs.Node) -> bool:
    """Whether an If has the condition `x.numel() == 0`, for an x that follows a selection."""
    equal = nodes.producer(_before(node.inputs[0], "Cast"), "Equal")
    if equal is None or not np.array_equal(nodes.value(equal.inputs[1]), 0):
        return False
    size = nodes.producer(_before(equal.inputs[0], *_SHAPE_ARITHMETIC), "Shape", "Size")
    if size is None:
        return False
    sources = structure.upstream(size.inputs[0], lambda tensor: nodes.producer(tensor, *SELECTIONS) is not None)
    return any(nodes.producer(tensor, *SELECTIONS) for tensor in sources)


def _before(tensor: gs.Tensor, *kinds: str) -> gs.Tensor:
    """`tensor`, seen through any nodes of these kinds."""
    while (node := nodes.producer(tensor, *kinds)) is not None:
        tensor = node.inputs[0]
    return tensor


@_BEFORE_PADDING.rule("If", where=_asks_if_rows_are_empty)
def _branch_for_some_rows(node: gs.Node, write: NodeWriter) -> list[gs.Tensor]:
    """torchvision's `batched_nms` is exported with a branch for no boxes, which the other branch can stand in for."""
    return write.inline(node.attrs["else_branch"], [])


def _merge_equal_selections(graph: gs.Graph) -> None:
    """`boxes[mask]` and `scores[mask]` may be exported with a NonZero each. Their rows are the same."""
    first_by_mask: dict[str, gs.Node] = {}
    for node in graph.nodes:
        if node.op != "NonZero":
            continue
        mask = node.inputs[0]
        while (cast := nodes.producer(mask, "Cast")) and nodes.type_name(cast.inputs[0]) == "bool":
            mask = cast.inputs[0]
        first = first_by_mask.setdefault(mask.name, node)
        if first is not node:
            node.op = "Identity"
            node.inputs = [first.outputs[0]]


def _pad_selection(write: NodeWriter, selection: rows.Rows, most: int) -> gs.Tensor:
    """Give the readers of a selection a fixed number of rows. Returns how many are no padding, in the shape [1]."""
    node = selection.node
    axis = SELECTIONS[node.op]
    if node.op == "NonMaxSuppression":
        per_class = _limit_boxes_per_class(write, node, None if selection.are_all_needed else most)
        groups = write("Mul", write.axis_size(node.inputs[1], 0), write.axis_size(node.inputs[1], 1))
        possible = write("Mul", groups, per_class)
    else:
        possible = write("ReduceProd", write("Shape", node.inputs[0]), keepdims=1)
    length = possible if selection.are_all_needed else write.constant(np.array([most], np.int64))

    original = node.outputs[0]
    node.outputs[0] = gs.Variable(write.fresh_name("selected"), original.dtype, list(original.shape))
    indices = tensors.pad_selection(write, node.outputs[0], axis, length)
    is_row = write("Greater", indices, -1)
    write("Where", is_row, indices, 0)  # the padding points at the first item, which is sure to be there
    write.new_nodes[-1].outputs[0] = original
    return tensors.count_true(write, write("Gather", is_row, np.int64(0), axis=1 - axis), axis=0)


def _limit_boxes_per_class(write: NodeWriter, node: gs.Node, needed: int | None) -> int:
    """Lower an NMS's own limit to the rows that are `needed`, and to the boxes that there are. Returns the limit."""
    own = nodes.value(nodes.given(node, 2))
    if own is None or own.item() < 1:
        raise StepError(
            f"`detect` needs a constant above 0 for max_output_boxes_per_class of {nodes.describe(node)}. "
            "If that is an input, set it under `graph.freeze`"
        )
    boxes = _most_boxes(node)
    limit: int = min(each for each in (own.item(), needed, boxes) if each is not None)
    if limit > _MOST_KEPT:
        raise StepError(
            f"{nodes.describe(node)} may keep over {_MOST_KEPT:,} boxes of a class, and a later node looks at them "
            "all. Lower its max_output_boxes_per_class, or end the graph before that node with `graph.cut`"
        )
    node.inputs[2] = write.constant(np.array([limit], np.int64))
    return limit


def _most_boxes(node: gs.Node) -> int | None:
    """How many boxes an NMS is given, if that is a fixed number."""
    shape = node.inputs[0].shape
    return shape[1] if shape and isinstance(shape[1], int) else None


def _hide_padding(
    write: NodeWriter, node: gs.Node, index: int, followed: rows.Followed, counts: dict[str, gs.Tensor]
) -> None:
    """Put a value that the node ignores into the padding of one of its inputs."""
    tensor = node.inputs[index]
    padded = followed.find(tensor)
    assert padded
    numbers = write.arange(write.axis_size(tensor, padded.axis))
    is_row = write("Less", numbers, counts[padded.name])
    node.inputs[index] = _fill_padding(write, tensor, padded.axis, is_row, _IGNORED[node.op])
    if node.op == "NonMaxSuppression" and nodes.given(node, 4) is None:
        iou = nodes.given(node, 3) or write.constant(np.zeros(1, np.float32))
        node.inputs = [*node.inputs[:3], iou, write.constant(np.array([LOWEST], np.float32))]


def _first_rows(write: NodeWriter, tensor: gs.Tensor, axis: int, count: gs.Tensor, most: int) -> gs.Tensor:
    """Exactly `most` rows, of which those after `count` are zero."""
    numbers = np.arange(most, dtype=np.int64)
    is_row = write("Less", numbers, count)
    gathered = write("Gather", tensor, write("Where", is_row, numbers, np.int64(0)), axis=axis)
    return _fill_padding(write, gathered, axis, is_row, 0)


def _fill_padding(write: NodeWriter, tensor: gs.Tensor, axis: int, is_row: gs.Tensor, value: float) -> gs.Tensor:
    along_axis = write("Reshape", is_row, [-1 if each == axis else 1 for each in range(len(tensor.shape))])
    if nodes.type_name(tensor) == "bool":  # onnxruntime has no Where for those
        return write("And", along_axis, tensor)
    return write("Where", along_axis, tensor, value)


def _at_most(write: NodeWriter, count: gs.Tensor, limit: int) -> gs.Tensor:
    return write("Where", write("Less", count, limit), count, limit)
