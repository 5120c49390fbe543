"""Add NMS to a raw head. Each box has one class, its best, as in YOLO's own post-processing."""

import numpy as np
import onnx_graphsurgeon as gs

from enginebuild.common.detection import COUNT, DetectorNote, HeadSettings, Thresholds
from enginebuild.errors import StepError
from enginebuild.graphs import detector_note, nodes
from enginebuild.surgery.detection import nms, tensors
from enginebuild.surgery.writer import END, NodeWriter

_YOLO_SHAPES = {"yolov5": "[batch, boxes, 5 + classes]", "yolov8": "[batch, 4 + classes, boxes]"}

_MOST_CLASSES = 2000
"""A head with more classes than this, and fewer boxes than classes, is taken to have its axes the other way round."""


def add_nms(graph: gs.Graph, head: HeadSettings, most: int) -> DetectorNote:
    """Replace the graph's outputs with `count`, `boxes`, `scores` and `labels`."""
    outputs = _find_outputs(graph, head)
    names = [tensor.name for tensor in outputs]
    batch = outputs[0].shape[0] if outputs[0].shape else None
    write = tensors.writer(graph)
    if head["layout"]:
        raw_boxes, class_scores = _split_yolo(write, outputs[0], head["layout"])
    else:
        raw_boxes, class_scores = _align(write, *outputs)
    boxes = write("Concat", *tensors.corners(write, raw_boxes, head["format"]), axis=2)
    scores = write("ReduceMax", class_scores, axes=[2], keepdims=0)
    labels = write("ArgMax", class_scores, axis=2, keepdims=0)

    thresholds: Thresholds = {"iou": head["iou"], "score": head["score"]}
    indices = nms.select(write, boxes, scores, labels, thresholds, most)
    is_found = write("Greater", indices, -1)
    indices = write("Where", is_found, indices, 0)
    corner_indices = write("Expand", write("Unsqueeze", indices, axes=[2]), [1, 1, 4])
    found_boxes = write("GatherElements", boxes, corner_indices, axis=1)
    detections = {
        COUNT: write.cast(write("Squeeze", tensors.count_true(write, is_found, axis=1), axes=[1]), np.int32),
        "boxes": write("Where", write("Unsqueeze", is_found, axes=[2]), found_boxes, 0.0),
        "scores": write("Where", is_found, write("GatherElements", scores, indices, axis=1), 0.0),
        "labels": write("Where", is_found, write("GatherElements", labels, indices, axis=1), 0),
    }
    tensors.set_outputs(graph, write, detections)
    for tensor, shape in zip(graph.outputs, ([], [most, 4], [most], [most]), strict=True):
        tensor.shape = [batch, *shape]
    return {"version": detector_note.VERSION, "thresholds": thresholds, "head": names}


def _find_outputs(graph: gs.Graph, head: HeadSettings) -> list[gs.Tensor]:
    by_name = {tensor.name: tensor for tensor in graph.outputs}
    listing = "".join(f"\n  {tensor.name}: {nodes.type_text(tensor)}" for tensor in graph.outputs)
    if not head["outputs"]:
        if len(by_name) > 1:
            raise StepError(f"set `detect.from` to the output that is the head. The model has:{listing}")
        return list(graph.outputs)
    for name in head["outputs"]:
        if name not in by_name:
            raise StepError(f"`detect` names {name!r}, and the model has no such output. It has:{listing}")
    return [by_name[name] for name in head["outputs"]]


def _split_yolo(write: NodeWriter, head: gs.Tensor, layout: str) -> tuple[gs.Tensor, gs.Tensor]:
    """The boxes [batch, boxes, 4] and the scores [batch, boxes, classes]."""
    has_objectness = layout == "yolov5"
    first_class = 5 if has_objectness else 4
    is_not = f"`detect`: {layout}'s head is {_YOLO_SHAPES[layout]}, and {head.name!r} is {nodes.type_text(head)}"
    if nodes.rank(head) != 3 or nodes.type_name(head) not in nodes.FLOATS:
        raise StepError(is_not)
    rows = write.cast(head, np.float32)
    if not has_objectness:
        rows = write.move_axis(rows, 1, 2)
    _, boxes, width = rows.shape
    if isinstance(width, int) and width <= first_class:
        raise StepError(f"{is_not}, which leaves no room for a class")
    if isinstance(boxes, int) and isinstance(width, int) and width > max(boxes, _MOST_CLASSES):
        other = next(name for name in _YOLO_SHAPES if name != layout)
        raise StepError(f"{is_not}, which would be {width - first_class} classes. Did you mean `layout: {other}`?")
    scores = write.slice(rows, 2, first_class, END)
    if has_objectness:
        scores = write("Mul", scores, write.slice(rows, 2, 4, 5))
    return write.slice(rows, 2, 0, 4), scores


def _align(write: NodeWriter, boxes: gs.Tensor, scores: gs.Tensor) -> tuple[gs.Tensor, gs.Tensor]:
    """Separate boxes and scores, in the shapes that `_split_yolo` returns."""
    problem = (
        "`detect` needs boxes as [batch, boxes, 4], and scores as [batch, boxes, classes] or [batch, boxes]. "
        f"{boxes.name!r} is {nodes.type_text(boxes)}, and {scores.name!r} is {nodes.type_text(scores)}"
    )
    if nodes.rank(boxes) != 3 or _differ(boxes.shape[2], 4) or nodes.rank(scores) not in (2, 3):
        raise StepError(problem)
    if nodes.rank(scores) == 2:
        scores = write("Unsqueeze", scores, axes=[2])
    elif scores.shape[1] != boxes.shape[1] and scores.shape[2] == boxes.shape[1]:  # as NonMaxSuppression takes them
        scores = write.move_axis(scores, 1, 2)
    if _differ(boxes.shape[1], scores.shape[1]):
        raise StepError(problem)
    return write.cast(boxes, np.float32), write.cast(scores, np.float32)


def _differ(first: int | str | None, second: int | str | None) -> bool:
    """Whether two dimensions are known to differ."""
    return isinstance(first, int) and isinstance(second, int) and first != second
