"""A model's `detect`: detections of a fixed number, from a torchvision detector, a raw head or an ONNX file's NMS."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from enginebuild.common.detection import BoxFormat, DetectSettings, Layout
from enginebuild.spec.values import Section

_MOST_DETECTIONS = 10_000


def _lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


class Detect(Section):
    """Makes a model return at most `max` detections, in outputs of fixed size. A raw head has NMS added."""

    max: Annotated[int, Field(ge=1, le=_MOST_DETECTIONS)] = 100
    """How many rows each output has."""
    layout: Annotated[Layout, BeforeValidator(_lower_case)] | None = None
    """A raw head in one output: [batch, boxes, 5 + classes] for yolov5, or [batch, 4 + classes, boxes] for yolov8."""
    from_: Annotated[str | None, Field(alias="from")] = None
    """The output that has that layout. Needed where the model has several."""
    boxes: str | None = None
    """A raw head in two outputs: the one that is [batch, boxes, 4]."""
    scores: str | None = None
    """The other one: [batch, boxes, classes], or [batch, boxes] for one class."""
    format: Annotated[BoxFormat, BeforeValidator(_lower_case)] = "xyxy"
    """What the four numbers of `boxes` are. `xywh` starts at a corner, and `cxcywh` at the centre."""
    iou: Annotated[float, Field(ge=0, le=1)] = 0.45
    """For a raw head: a box is dropped if its IoU with a better one of its class is above this."""
    score: Annotated[float, Field(ge=0, lt=1)] = 0.25
    """For a raw head: a detection's score must be above this."""

    @model_validator(mode="after")
    def _keys_fit_together(self) -> "Detect":
        given = self.model_fields_set
        has_two_outputs = bool(given & {"boxes", "scores"})
        if has_two_outputs and given & {"layout", "from_"}:
            raise ValueError("give either `layout` and `from`, or `boxes` and `scores`")
        if has_two_outputs and not (self.boxes and self.scores):
            raise ValueError("give both `boxes` and `scores`")
        if "from_" in given and not self.layout:
            raise ValueError("add `layout: yolov8` or `layout: yolov5`, to say what is in that output")
        if "format" in given and not has_two_outputs:
            raise ValueError("`format` goes with `boxes` and `scores`; a `layout` has its own")
        if given & {"iou", "score"} and not (self.layout or has_two_outputs):
            raise ValueError(
                "`iou` and `score` are for a raw head: add `layout`, or `boxes` and `scores`. A model with its own "
                "NMS keeps its own thresholds; torchvision's take them under `args`"
            )
        return self

    def settings(self) -> dict[str, Any]:
        """The DetectSettings that these keys come to."""
        settings: DetectSettings = {"max": self.max}
        if self.layout or self.boxes:
            settings["head"] = {
                "layout": self.layout,
                "outputs": [name for name in (self.from_, self.boxes, self.scores) if name],
                "format": "cxcywh" if self.layout else self.format,
                "iou": self.iou,
                "score": self.score,
            }
        return dict(settings)
