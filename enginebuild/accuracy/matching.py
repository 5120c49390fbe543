"""The default measure under `detect`: pair each detection with its counterpart, and then compare the pairs.

Comparing row with row would fail a good engine, since the least rounding may swap two detections or tip one over a
threshold. For the same reason the errors are taken over all cases together: a picture may have only one detection.
"""

from typing import NamedTuple

import numpy as np

from enginebuild.accuracy.cases import Arrays, Case, is_discrete
from enginebuild.accuracy.metrics import boxes
from enginebuild.accuracy.metrics.base import Array
from enginebuild.common.detection import COUNT, UNMATCHED, DetectorNote, Thresholds

_PAIR_QUANTILE = 0.9
"""An output's error is one that this share of the pairs are within. The rest may be neighbours that NMS swapped."""

_SAME_ROW = 0.1
"""Rows of a file's own outputs are a pair if no output's values differ by more than this."""

# A detection with no counterpart is not counted if rounding explains it: its score is close to the least that is
# returned, or its IoU with a better detection is close to the threshold.
_LEAST_SCORE_MARGIN = 1e-3
_IOU_MARGIN = 0.01
_MOST_EXCUSED = 0.2
"""The share of all detections that can be left out so. Otherwise a model with equal scores could never fail."""

_LARGE_CASE = 20
"""A case with this many detections, of both models together, is judged alone if most of them are unmatched."""

_ALL_CASES = "all inputs together"


class _Unmatched(NamedTuple):
    """A detection that has no counterpart."""

    above_cutoff: float
    """How far its score is above the least that its picture's detections may have."""
    is_near_iou_threshold: bool


class Matching:
    """Collects the pairs of each case."""

    def __init__(self) -> None:
        self._has_cases = False
        self._detections = 0
        """Of both models together."""
        self._unmatched: list[_Unmatched] = []
        self._pair_errors: dict[str, list[Array]] = {}
        """By output."""
        self._worst_case = (0.0, _ALL_CASES)
        """The share of unmatched detections in the worst case that is judged alone, and its label."""

    def add(self, case: Case, outputs: Arrays) -> None:
        assert case.detector
        self._has_cases = True
        detections_before = self._detections
        unmatched_before = len(self._unmatched)
        if "axes" in case.detector:
            self._add_rows(case.outputs, outputs, case.detector["axes"])
        else:
            for picture in range(len(case.outputs[COUNT])):
                self._add_picture(case.outputs, outputs, picture, case.detector["thresholds"])
        detections = self._detections - detections_before
        unmatched = len(self._unmatched) - unmatched_before
        if detections >= _LARGE_CASE and 2 * unmatched > detections:
            self._worst_case = max(self._worst_case, (unmatched / detections, case.label))

    def errors(self) -> dict[str, tuple[float, str]]:
        """Each error, with the words for where it was found. There is none if no case was added."""
        if not self._has_cases:
            return {}
        found = {name: (self._pair_error(name), _ALL_CASES) for name in self._pair_errors}
        margin = max(3 * self._pair_error("scores"), _LEAST_SCORE_MARGIN)
        borderline = sum(each.above_cutoff <= margin or each.is_near_iou_threshold for each in self._unmatched)
        excused = min(borderline, max(_MOST_EXCUSED * self._detections, 2))
        share = (len(self._unmatched) - excused) / max(self._detections, 1)
        return {UNMATCHED: max((share, _ALL_CASES), self._worst_case), **found}

    def _pair_error(self, name: str) -> float:
        errors = np.sort(np.concatenate([np.zeros(0), *self._pair_errors.get(name, [])]))
        return float(errors[int(_PAIR_QUANTILE * (len(errors) - 1))]) if len(errors) else 0.0

    def _add_picture(self, expected_batch: Arrays, actual_batch: Arrays, picture: int, thresholds: Thresholds) -> None:
        expected = _detections(expected_batch, picture)
        actual = _detections(actual_batch, picture)
        overlaps = _overlaps(actual, expected)
        pairs = boxes.pair_up(overlaps, boxes.MIN_IOU)
        self._add_pairs(expected, actual, pairs)

        # Where a model fills every row, a detection must beat the last of them to be returned.
        most = expected_batch["scores"].shape[1]
        last_scores = [each["scores"].min() for each in (expected, actual) if len(each["scores"]) == most]
        cutoff = max([thresholds["score"], *last_scores])
        for found, paired in zip((actual, expected), pairs, strict=True):
            with_better = np.tril(_overlaps(found, found), -1)
            is_near = (np.abs(with_better - thresholds["iou"]) < _IOU_MARGIN) & (with_better > 0)
            for index in np.setdiff1d(np.arange(len(found["scores"])), paired):
                above_cutoff = abs(float(found["scores"][index] - cutoff))
                self._unmatched.append(_Unmatched(above_cutoff, bool(is_near[index].any())))

    def _add_rows(self, expected_outputs: Arrays, actual_outputs: Arrays, axes: dict[str, int]) -> None:
        expected = _rows(expected_outputs, axes)
        actual = _rows(actual_outputs, axes)
        distances = np.max([_distances(actual[name], expected[name]) for name in axes], axis=0)
        pairs = boxes.pair_up(1 - distances, 1 - _SAME_ROW)
        self._add_pairs(expected, actual, pairs)
        unmatched = sum(distances.shape) - 2 * len(pairs[0])
        self._unmatched += [_Unmatched(np.inf, False)] * unmatched

    def _add_pairs(self, expected: Arrays, actual: Arrays, pairs: tuple[list[int], list[int]]) -> None:
        actual_rows, expected_rows = pairs
        self._detections += sum(len(next(iter(each.values()))) for each in (expected, actual))
        for name, values in expected.items():
            if name == "labels":  # those of a pair are equal
                continue
            errors = self._pair_errors.setdefault(name, [])
            if actual_rows:
                errors.append(_errors_of_pairs(name, values[expected_rows], actual[name][actual_rows]))


def is_unpadded(output: str, note: DetectorNote) -> bool:
    """Whether an output has nothing to do with detections, and so is measured as any model's is."""
    return "axes" in note and output != COUNT and output not in note["axes"]


def _detections(outputs: Arrays, picture: int) -> Arrays:
    """One picture's outputs, without the padding."""
    count = max(int(outputs[COUNT][picture]), 0)
    return {name: array[picture, :count] for name, array in outputs.items() if name != COUNT}


def _rows(outputs: Arrays, axes: dict[str, int]) -> Arrays:
    """The padded outputs with their rows first, and without the padding."""
    count = max(int(outputs[COUNT][0]), 0)
    return {name: np.moveaxis(outputs[name], axis, 0)[:count] for name, axis in axes.items()}


def _overlaps(first: Arrays, second: Arrays) -> Array:
    """The IoU of each of the first detections with each of the second. It is 0 for two of different classes."""
    overlaps: Array = boxes.ious(_with_area(first["boxes"]), _with_area(second["boxes"]))
    overlaps[first["labels"][:, np.newaxis] != second["labels"]] = 0
    return overlaps


def _with_area(corners: Array) -> Array:
    """Boxes, grown a little. One that was clipped to a line at the picture's edge can then match its counterpart."""
    points = corners.astype(np.float64).reshape(-1, 2, 2)
    growth = 1e-3 * np.abs(points).max(axis=(1, 2), initial=1e-6)[:, np.newaxis]
    return np.concatenate([points.min(axis=1) - growth, points.max(axis=1) + growth], axis=1)


def _distances(actual: Array, expected: Array) -> Array:
    """The error of each actual row against each expected one, as `_errors_of_pairs` has it."""
    size = int(np.prod(expected.shape[1:]))
    first = actual.reshape(len(actual), size).astype(np.float64)
    second = expected.reshape(len(expected), size).astype(np.float64)
    norms = np.linalg.norm(second, axis=1)
    squares = np.square(first).sum(axis=1)[:, np.newaxis] + np.square(norms) - 2 * first @ second.T
    distances: Array = np.sqrt(np.maximum(np.nan_to_num(squares), 0))
    is_index = is_discrete(expected.dtype) and expected.dtype != np.bool_
    return distances if is_index else distances / np.maximum(norms, 1)


def _errors_of_pairs(name: str, expected: Array, actual: Array) -> Array:
    """The L2 error of each pair, relative to the expected norm where that is above 1. Each keypoint counts alone."""
    shape = (-1, expected.shape[-1]) if name == "keypoints" else (len(expected), -1)
    wanted = np.nan_to_num(expected.astype(np.float64).reshape(shape))
    got = np.nan_to_num(actual.astype(np.float64).reshape(shape))
    errors: Array = np.linalg.norm(got - wanted, axis=1) / np.maximum(np.linalg.norm(wanted, axis=1), 1)
    return errors
