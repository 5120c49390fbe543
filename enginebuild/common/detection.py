"""The names and types that all parts of `detect` share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, TypedDict

if TYPE_CHECKING:
    from typing_extensions import NotRequired

COUNT = "count"
"""The output that says how many rows of the others are detections. The rest are padding."""

UNMATCHED = "unmatched"
"""The error that is the share of detections with no counterpart in the other model's."""

NMS_DOMAIN = "enginebuild"
NMS_OPERATOR = "BatchedNms"
"""What an exported torchvision detector has in place of `batched_nms`. The prepare step replaces it."""

Layout = Literal["yolov5", "yolov8"]
BoxFormat = Literal["xyxy", "xywh", "cxcywh"]


class HeadSettings(TypedDict):
    """How to read a raw head, and the thresholds of its NMS."""

    layout: Layout | None
    """None if boxes and scores are separate outputs."""
    outputs: list[str]
    """The output that has the layout, or else the boxes and the scores. Empty stands for the model's only output."""
    format: BoxFormat
    iou: float
    score: float


class DetectSettings(TypedDict):
    """A model's `detect`, with its defaults filled in."""

    max: int
    head: NotRequired[HeadSettings]
    """Left out for a model that selects its own boxes."""


class Thresholds(TypedDict):
    """Those of a detector's last NMS."""

    iou: float
    score: float


class DetectorNote(TypedDict):
    """What the prepare step made of `detect`. It is kept in the graph, and in each case of its reference.

    It has `thresholds` if the outputs are `count`, `boxes`, `scores` and `labels`, and `axes` if they are a file's own.
    """

    version: int
    thresholds: NotRequired[Thresholds]
    head: NotRequired[list[str]]
    """The source's outputs that NMS was added to."""
    axes: NotRequired[dict[str, int]]
    """For each output that was padded, the axis of its rows."""


def unmatched_tolerance(precision_tolerance: float) -> float:
    """The default limit on UNMATCHED. Rounding tips a few decisions of NMS, and each costs a whole detection."""
    return min(4 * precision_tolerance, 0.3)
