"""Operators that select rows, in a graph that `detect` has given outputs of fixed size. See surgery/detection/."""

import numpy as np
import onnx_graphsurgeon as gs

from enginebuild.common.detection import NMS_DOMAIN, NMS_OPERATOR, Thresholds
from enginebuild.graphs import nodes
from enginebuild.surgery.detection import greedy, nms, tensors
from enginebuild.surgery.rewrite import Rewrite
from enginebuild.surgery.writer import NodeWriter

DETECTOR_NMS = Rewrite("detect", "torchvision's NMS gets a result of fixed size")
SELECTIONS = Rewrite("selections", "NonMaxSuppression and NonZero are written with ordinary operators", when="refused")


@DETECTOR_NMS.rule(f"{NMS_DOMAIN}.{NMS_OPERATOR}")
def exported_nms(node: gs.Node, write: NodeWriter) -> gs.Tensor:
    boxes, scores, labels = node.inputs
    thresholds: Thresholds = {"iou": node.attrs["iou"], "score": node.attrs["score"]}
    return nms.select(write, boxes, scores, labels, thresholds, node.attrs["most"])


@SELECTIONS.rule("NonMaxSuppression", where=tensors.is_padded)
def non_max_suppression(node: gs.Node, write: NodeWriter) -> gs.Tensor:
    """Each class of each picture is a group. The rows that the groups keep are then moved together."""
    boxes, scores, limit, iou, threshold = nodes.padded(node, 5)
    most = int(nodes.value(limit).item())
    classes = write.axis_size(scores, 1)
    box_count = write.axis_size(scores, 2)
    by_group = write("Flatten", scores, axis=2)
    if threshold is not None:
        by_group = write("Where", write("Greater", by_group, threshold), by_group, tensors.LOWEST)
    first, second = tensors.corners(write, boxes, "cxcywh" if node.attrs.get("center_point_box") else "xyxy")
    corners = write("Concat", write("Min", first, second), write("Max", first, second), axis=2)
    picture_of_group = write("Div", write.arange(write.axis_size(by_group, 0)), classes)
    candidates = greedy.Candidates(
        scores=by_group,
        corners=write("Flatten", corners, axis=2),
        first_rows=write("Unsqueeze", write("Mul", picture_of_group, box_count), axes=[1]),
        iou=write.constant(np.float32(0)) if iou is None else iou,
    )
    kept, counts = greedy.suppress(write, candidates, most)

    is_filled = write("Less", np.arange(most, dtype=np.int64)[np.newaxis], counts)
    positions, is_row = _true_positions(write, is_filled)
    picture, label = _unravel(write, write("Div", positions, most), [classes])
    box = write("Gather", write("Reshape", kept, [-1]), positions)
    return write("Transpose", _stacked_or_missing(write, [picture, label, box], is_row), perm=[1, 0])


@SELECTIONS.rule("NonZero", where=tensors.is_padded)
def non_zero(node: gs.Node, write: NodeWriter) -> gs.Tensor:
    data = node.inputs[0]
    positions, is_row = _true_positions(write, write.cast(data, np.bool_))
    inner_sizes = [write.axis_size(data, axis) for axis in range(1, len(data.shape))]
    return _stacked_or_missing(write, _unravel(write, positions, inner_sizes), is_row)


def _true_positions(write: NodeWriter, flags: gs.Tensor) -> tuple[gs.Tensor, gs.Tensor]:
    """The flat positions of the true flags, in order and followed by zeros; and which of them are not such zeros."""
    flags = write("Reshape", flags, [-1])
    size = write.axis_size(flags, 0)
    totals = write("CumSum", write.cast(flags, np.int64), np.int64(0))
    places = write("Where", flags, write("Sub", totals, 1), size)  # the false ones go to a spare place at the end
    zeros = write("Expand", np.int64(0), write("Add", size, 1))
    numbers = write.arange(size)
    positions = write.slice(write("ScatterElements", zeros, places, numbers), 0, 0, size)
    return positions, write("Less", numbers, tensors.count_true(write, flags, axis=0))


def _unravel(write: NodeWriter, positions: gs.Tensor, inner_sizes: list[gs.Tensor]) -> list[gs.Tensor]:
    """As numpy.unravel_index, given the length of every axis but the first."""
    indices = []
    for size in reversed(inner_sizes):
        quotient = write("Div", positions, size)
        indices.append(write("Sub", positions, write("Mul", quotient, size)))
        positions = quotient
    return [positions, *reversed(indices)]


def _stacked_or_missing(write: NodeWriter, vectors: list[gs.Tensor], is_row: gs.Tensor) -> gs.Tensor:
    """The vectors as the rows of a matrix, with -1 where `is_row` is false."""
    stacked = write("Concat", *(write("Unsqueeze", vector, axes=[0]) for vector in vectors), axis=0)
    return write("Where", write("Unsqueeze", is_row, axes=[0]), stacked, -1)
