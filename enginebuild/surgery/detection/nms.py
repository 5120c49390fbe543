"""Class-aware NMS for a batch of pictures, with a result of fixed size, around ONNX's NonMaxSuppression."""

import numpy as np
import onnx_graphsurgeon as gs

from enginebuild.common.detection import COUNT, DetectorNote, Thresholds
from enginebuild.errors import StepError
from enginebuild.graphs import detector_note, nodes
from enginebuild.surgery.detection import tensors
from enginebuild.surgery.writer import NodeWriter

_CLASSES_IN_A_ROW = 10


def select(
    write: NodeWriter, boxes: gs.Tensor, scores: gs.Tensor, labels: gs.Tensor, thresholds: Thresholds, most: int
) -> gs.Tensor:
    """The indices [batch, most] of the boxes that torchvision's `batched_nms` keeps, the best first, and then -1.

    `boxes` are [batch, boxes, 4] as x1, y1, x2, y2. `scores` and `labels` are [batch, boxes].
    """
    score = np.array([thresholds["score"]], np.float32)
    iou = np.array([thresholds["iou"]], np.float32)
    apart = _with_classes_apart(write, boxes, labels, is_candidate=write("Greater", scores, score))
    selected = write("NonMaxSuppression", apart, write("Unsqueeze", scores, axes=[1]), [most], iou, score)

    # It gives one list for the whole batch, in the order of the pictures. A row is a picture, a class and a box.
    batch = write.axis_size(scores, 0)
    rows = tensors.pad_selection(write, selected, 0, write("Mul", batch, most))
    picture_of_row = write("Unsqueeze", write("Gather", rows, np.int64(0), axis=1), axes=[0])
    pictures = write("Unsqueeze", write.arange(batch), axes=[1])
    counts = tensors.count_true(write, write("Equal", picture_of_row, pictures), axis=1)
    is_earlier = write("And", write("Less", picture_of_row, pictures), write("Greater", picture_of_row, -1))
    starts = tensors.count_true(write, is_earlier, axis=1)
    places = np.arange(most, dtype=np.int64)[np.newaxis]
    indices = write("Gather", write("Gather", rows, np.int64(2), axis=1), write("Add", starts, places))
    return write("Where", write("Less", places, counts), indices, -1)


def _with_classes_apart(write: NodeWriter, boxes: gs.Tensor, labels: gs.Tensor, is_candidate: gs.Tensor) -> gs.Tensor:
    """Move each class to a cell of its own, so that one NMS serves them all.

    The cells are a grid and not a line, so that the coordinates stay small and keep their digits.
    """
    boxes = write("Where", write("Unsqueeze", is_candidate, axes=[2]), boxes, 0.0)
    low, high = tensors.corners(write, boxes, "xyxy")
    high = write("Max", low, high)  # ONNX would turn a box of negative size around; in torchvision it overlaps nothing
    extent = write("Sub", write("ReduceMax", high, axes=[1]), write("ReduceMin", low, axes=[1]))
    label = write("Unsqueeze", labels, axes=[2])
    row = write("Div", label, _CLASSES_IN_A_ROW)
    column = write("Sub", label, write("Mul", row, _CLASSES_IN_A_ROW))
    cell = write.cast(write("Concat", column, row, axis=2), np.float32)
    offset = write("Mul", cell, write("Mul", extent, 1.01))
    return write("Concat", write("Add", low, offset), write("Add", high, offset), axis=2)


def note_of_exported_detector(graph: gs.Graph) -> DetectorNote | None:
    """The note for a graph that has `select` in it already, as a torchvision detector's has. None for any other."""
    selections = [node for node in graph.nodes if node.op == "NonMaxSuppression" and tensors.is_padded(node)]
    if not selections:
        return None
    needed = (COUNT, "boxes", "scores", "labels")
    if not set(needed) <= {tensor.name for tensor in graph.outputs}:
        raise StepError(f"a detector returns at least {', '.join(needed)}: add them to `outputs`, or leave that out")
    iou, score = (float(nodes.value(tensor).item()) for tensor in selections[-1].inputs[3:5])
    return {"version": detector_note.VERSION, "thresholds": {"iou": iou, "score": score}}
