"""What a source model's outputs come to under `detect`, in plain numpy that shares no code with the graph's."""

from collections.abc import Callable

import numpy as np

from enginebuild.accuracy.cases import Arrays
from enginebuild.accuracy.metrics.base import Array
from enginebuild.accuracy.metrics.boxes import ious
from enginebuild.common.detection import COUNT, DetectorNote, DetectSettings, HeadSettings


def reference(
    source: Callable[[Arrays], Arrays], settings: DetectSettings, note: DetectorNote
) -> Callable[[Arrays], Arrays]:
    """A model with the outputs that the prepared graph should give.

    `source` may have those already: a torchvision detector is wrapped to, and the prepared graph may be standing in.
    """

    def run(inputs: Arrays) -> Arrays:
        outputs = source(inputs)
        if "head" in note and not _has_detections(outputs):
            return _detect([outputs[name] for name in note["head"]], settings["head"], settings["max"])
        if "axes" in note and not _is_padded(outputs, note["axes"], settings["max"]):
            return _pad(outputs, note["axes"], settings["max"])
        return outputs

    return run


def _has_detections(outputs: Arrays) -> bool:
    return list(outputs) == [COUNT, "boxes", "scores", "labels"] and outputs[COUNT].dtype == np.int32


def _is_padded(outputs: Arrays, axes: dict[str, int], most: int) -> bool:
    return COUNT in outputs and all(outputs[name].shape[axis] == most for name, axis in axes.items())


def _pad(outputs: Arrays, axes: dict[str, int], most: int) -> Arrays:
    padded = dict(outputs)
    for name, axis in axes.items():
        padded[COUNT] = np.array([min(outputs[name].shape[axis], most)], np.int32)
        padded[name] = _resized(outputs[name], axis, most)
    return padded


def _resized(array: Array, axis: int, length: int) -> Array:
    """Cut, or followed by zeros, to this length along an axis."""
    widths = [(0, length if each == axis else 0) for each in range(array.ndim)]
    return np.pad(array, widths).take(np.arange(length), axis)


def _detect(head_outputs: list[Array], head: HeadSettings, most: int) -> Arrays:
    counts = []
    found: dict[str, list[Array]] = {"boxes": [], "scores": [], "labels": []}
    for boxes, class_scores in zip(*_boxes_and_scores(head_outputs, head), strict=True):
        scores = class_scores.max(axis=1)
        labels = class_scores.argmax(axis=1).astype(np.int64)
        kept = _greedy_nms(boxes, scores, labels, head, most)
        counts.append(len(kept))
        for name, values in zip(found, (boxes, scores, labels), strict=True):
            found[name].append(_resized(values[kept], 0, most))
    return {COUNT: np.array(counts, np.int32), **{name: np.stack(rows) for name, rows in found.items()}}


def _boxes_and_scores(head_outputs: list[Array], head: HeadSettings) -> tuple[Array, Array]:
    """Corners [batch, boxes, 4] and scores [batch, boxes, classes]."""
    first, *others = (array.astype(np.float32) for array in head_outputs)
    if head["layout"] == "yolov5":
        boxes = first[..., :4]
        scores = first[..., 5:] * first[..., 4:5]
    elif head["layout"] == "yolov8":
        boxes = first[:, :4].swapaxes(1, 2)
        scores = first[:, 4:].swapaxes(1, 2)
    else:
        boxes = first
        scores = np.atleast_3d(others[0])
        if scores.shape[1] != boxes.shape[1]:
            scores = scores.swapaxes(1, 2)
    start, size = np.split(boxes, 2, axis=2)
    if head["format"] == "xywh":
        boxes = np.concatenate([start, start + size], axis=2)
    elif head["format"] == "cxcywh":
        boxes = np.concatenate([start - size / 2, start + size / 2], axis=2)
    return boxes, scores


def _greedy_nms(boxes: Array, scores: Array, labels: Array, head: HeadSettings, most: int) -> list[int]:
    order = np.argsort(-scores, kind="stable")
    left = order[scores[order] > np.float32(head["score"])]
    kept: list[int] = []
    while left.size and len(kept) < most:
        best = left[0]
        left = left[1:]
        kept.append(best)
        is_suppressed = (ious(boxes[[best]], boxes[left])[0] > head["iou"]) & (labels[left] == labels[best])
        left = left[~is_suppressed]
    return kept
