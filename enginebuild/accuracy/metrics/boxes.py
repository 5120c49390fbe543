"""The metric `boxes`: how well a detector's detections match the source model's, in whatever order they come."""

from typing import NamedTuple

import numpy as np

from enginebuild.accuracy.cases import Arrays
from enginebuild.accuracy.metrics.base import Array, Batch, Metric, Unsuitable

MIN_IOU = 0.5
"""Two boxes of one class match if they overlap by at least this."""

MIN_SCORE = 0.25
"""Where a model has no output `count`, a box with a lower score is no detection."""

_CORNERS = 4
_PACKED = 6
"""The corners, and then the score and the class."""


class _Detections(NamedTuple):
    """What a model found in one picture, the highest score first."""

    corners: Array
    classes: Array


class BoxesF1(Metric):
    """The F1 score of all detections, with the source model's as the truth.

    The output is [batch, boxes, 4], as x1, y1, x2, y2, beside any of the outputs `scores`, `labels` and `count`.
    Or it is [batch, boxes, 6], with the score and the class after the corners.
    """

    def __init__(self, output: str) -> None:
        super().__init__(output)
        self._matches = 0
        self._detections = 0
        """Of both models together."""

    def add(self, batch: Batch) -> None:
        shape = batch.expected[self.output].shape
        if len(shape) != 3 or shape[2] not in (_CORNERS, _PACKED):
            raise Unsuitable(f"it needs detections as [batch, boxes, 4] or [batch, boxes, 6], and not {list(shape)}")
        for row in range(shape[0]):
            expected = self._found(batch.expected, row)
            actual = self._found(batch.actual, row)
            self._matches += _count_matches(expected, actual)
            self._detections += len(expected.corners) + len(actual.corners)

    def value(self) -> float:
        if not self._detections:
            raise Unsuitable("neither model detects anything in the samples")
        return 2 * self._matches / self._detections

    def _found(self, outputs: Arrays, row: int) -> _Detections:
        boxes = outputs[self.output][row].astype(np.float64)
        if boxes.shape[1] == _PACKED:
            scores = boxes[:, 4]
            classes = np.rint(boxes[:, 5])
        else:
            scores = _for_each_box(outputs, "scores", row, len(boxes))
            classes = _for_each_box(outputs, "labels", row, len(boxes))
        is_detection = np.arange(len(boxes)) < outputs["count"][row] if "count" in outputs else scores >= MIN_SCORE
        has_area = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])  # padding has none
        order = np.argsort(-scores.astype(np.float64), kind="stable")
        order = order[(is_detection & has_area)[order]]
        return _Detections(boxes[order, :_CORNERS], classes[order])


def _for_each_box(outputs: Arrays, name: str, row: int, boxes: int) -> Array:
    """One row of the output `scores` or `labels`. If the model has no such output, every box has 1."""
    if name not in outputs:
        return np.ones(boxes)
    values: Array = outputs[name][row]
    if values.size != boxes:
        raise Unsuitable(f"it needs one of {name!r} for each box, and a row has {values.size} for {boxes} boxes")
    return values.ravel()


def _count_matches(expected: _Detections, actual: _Detections) -> int:
    overlaps = ious(actual.corners, expected.corners)
    overlaps[actual.classes[:, np.newaxis] != expected.classes] = 0
    return len(pair_up(overlaps, MIN_IOU)[0])


def pair_up(likeness: Array, least: float) -> tuple[list[int], list[int]]:
    """Each row in turn takes the free column that it is most like, if that is enough. Returns the rows and columns."""
    is_free = np.ones(likeness.shape[1], bool)
    rows = []
    columns = []
    for row, candidates in enumerate(likeness):
        eligible = np.flatnonzero(is_free & (candidates >= least))
        if eligible.size:
            column = int(eligible[candidates[eligible].argmax()])
            is_free[column] = False
            rows.append(row)
            columns.append(column)
    return rows, columns


def ious(first: Array, second: Array) -> Array:
    """A row for each box of `first`, and a column for each of `second`. Boxes that share no area have 0."""
    top_left = np.maximum(first[:, np.newaxis, :2], second[:, :2])
    bottom_right = np.minimum(first[:, np.newaxis, 2:], second[:, 2:])
    intersections = np.clip(bottom_right - top_left, 0, None).prod(axis=2)
    unions = _areas(first)[:, np.newaxis] + _areas(second) - intersections
    found: Array = np.divide(intersections, unions, out=np.zeros_like(unions), where=intersections > 0)
    return found


def _areas(corners: Array) -> Array:
    areas: Array = (corners[:, 2:] - corners[:, :2]).prod(axis=1)
    return areas
