"""NMS on a raw head: as prepared, with ONNX's operator, and as adapted for a builder that has none."""

import numpy as np
import onnx
import pytest

from enginebuild.accuracy import detections
from enginebuild.graphs import detector_note
from enginebuild.spec.detect import Detect
from tests.detection.scenes import assert_detections, corners, passing_on, scene, yolov8
from tests.surgery.workshop import Prepared, failure, model, run

OUTPUTS = ("count", "boxes", "scores", "labels")


def settings(**keys):
    return Detect.model_validate(keys).settings()


class ThreeWays:
    """The prepared graph, the adapted one and the reference's own NMS."""

    def __init__(self, tmp_path, source, **keys):
        self.prepared = Prepared(tmp_path, source, detect=settings(**keys))
        self.native = self.prepared.path
        assert "NonMaxSuppression" in self.prepared.ops
        assert "NonMaxSuppression" not in self.prepared.adapt().ops
        onnx.checker.check_model(self.prepared.path, full_check=True)
        names = [output.name for output in source.graph.output]
        self.reference = detections.reference(
            lambda feeds: dict(zip(names, run(self.prepared.source, feeds), strict=True)),
            settings(**keys),
            detector_note.read(self.native),
        )

    def assert_detections(self, feeds, boxes, scores, most):
        for path in (self.native, self.prepared.path):
            assert_detections(dict(zip(OUTPUTS, run(path, feeds), strict=True)), boxes, scores, most)
        return assert_detections(self.reference(feeds), boxes, scores, most)


@pytest.fixture(scope="module")
def yolo(tmp_path_factory):
    return ThreeWays(tmp_path_factory.mktemp("yolo"), passing_on(["batch", 24, 1200]), layout="yolov8", max=50)


def test_the_outputs_have_a_fixed_size_and_the_graph_builds(yolo):
    built = yolo.prepared.build(batch=[1, 4, 8])["outputs"]
    assert [(each["name"], each["dtype"], each["shape"][1:]) for each in built] == [
        ("count", "int32", []),
        ("boxes", "float32", [50, 4]),
        ("scores", "float32", [50]),
        ("labels", "int64", [50]),
    ]
    assert yolo.prepared.facts["outputs"][1]["shape"] == ["batch", 50, 4]


@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize(
    ("keys", "fewest", "most"),
    [({"confident": 0}, 0, 0), ({"confident": 0.02}, 5, 49), ({"objects": 100}, 51, 1200)],
    ids=["none", "a few", "more than max"],
)
def test_yolov8(yolo, batch, keys, fewest, most):
    boxes, scores = scene(batch, 1200, 20, **keys)
    totals = yolo.assert_detections({"x": yolov8(boxes, scores)}, boxes, scores, 50)
    assert fewest <= min(totals) and max(totals) <= most


def test_a_box_is_found_below_any_number_of_better_ones_that_are_suppressed(yolo):
    boxes, scores = scene(3, 1200, 20, objects=2, confident=1)
    boxes[0, -1] = [2000, 2000, 10, 10]
    scores[0, -1] = np.eye(20)[3] * 0.26
    scores[1] = 0  # the pictures of a batch need different numbers of chunks
    totals = yolo.assert_detections({"x": yolov8(boxes, scores)}, boxes, scores, 50)
    assert 1 < totals[0] < 50 and totals[1] == 0


def test_a_chain_in_which_each_box_suppresses_the_next(yolo):
    """Each round settles only one more of them."""
    boxes, scores = scene(1, 1200, 20, confident=0)
    boxes[0, :81] = [[100 + 30 * index, 100, 100, 100] for index in range(81)]
    scores[0, :81, 5] = np.linspace(0.9, 0.5, 81)
    assert yolo.assert_detections({"x": yolov8(boxes, scores)}, boxes, scores, 50) == [41]


def test_boxes_of_no_size_or_less_overlap_nothing(yolo):
    boxes, scores = scene(1, 1200, 20, confident=0.03)
    boxes[0, ::3, 2:] *= -1
    boxes[0, 1::3, 2] = 0
    yolo.assert_detections({"x": yolov8(boxes, scores)}, boxes, scores, 50)


def test_yolov5_at_an_old_opset_with_any_number_of_boxes(tmp_path):
    head = ThreeWays(tmp_path, passing_on(["batch", "boxes", 8], opset=11), layout="YOLOv5", max=20)
    for count in (5, 700):
        boxes, scores = scene(2, count, 3, confident=0.8)
        objectness = np.full((2, count, 1), 0.5, np.float32)
        feeds = {"x": np.concatenate([boxes, objectness, scores], axis=2)}
        assert all(head.assert_detections(feeds, boxes, scores / 2, 20))
    head.prepared.build(boxes=[5, 700, 900])


@pytest.mark.parametrize(
    ("box_format", "shape"), [("xyxy", "2, 40, 3"), ("xywh", "2, 3, 40"), ("cxcywh", "2, 40")], ids=str
)
def test_boxes_and_scores(tmp_path, box_format, shape):
    """The source's outputs have the names of ours, and `max` is more than there are boxes."""
    source = model(
        f"""(float[2, 40, 4] b, float[{shape}] s) => (float[2, 40, 4] boxes, float[{shape}] scores) {{
        boxes = Identity(b)  scores = Relu(s) }}"""
    )
    head = ThreeWays(tmp_path, source, boxes="boxes", scores="scores", format=box_format, max=60)
    boxes, scores = scene(2, 40, 1 if shape == "2, 40" else 3, objects=4, confident=0.8)
    forms = {"xyxy": corners(boxes), "cxcywh": boxes, "xywh": np.dstack([corners(boxes)[..., :2], boxes[..., 2:]])}
    given = {"2, 40, 3": scores, "2, 3, 40": scores.transpose(0, 2, 1), "2, 40": scores[..., 0]}[shape]
    assert all(head.assert_detections({"b": forms[box_format], "s": given}, boxes, scores, 60))


TWO = model("(float[1, 6, 9] x) => (float[1, 6, 9] a, float[1, 6, 9] b) { a = Relu(x)  b = Neg(x) }")


@pytest.mark.parametrize(
    ("source", "keys", "words"),
    [
        (TWO, {"layout": "yolov8"}, "set `detect.from`"),
        (TWO, {"layout": "yolov8", "from": "c"}, "no such output. It has:\n  a: float32[1, 6, 9]"),
        (TWO, {"boxes": "a", "scores": "b"}, "needs boxes as [batch, boxes, 4]"),
        (TWO, {}, "To add NMS to a raw head, set `detect.layout`"),
        (passing_on([1, 8400, 84]), {"layout": "yolov8"}, "Did you mean `layout: yolov5`?"),
        (passing_on([1, 4, 100]), {"layout": "yolov8"}, "no room for a class"),
        (passing_on([84, 100]), {"layout": "yolov8"}, "yolov8's head is [batch, 4 + classes, boxes]"),
        (passing_on([1, 6, 9], opset=10), {"layout": "yolov8"}, "needs opset 11"),
    ],
    ids=range(8),
)
def test_a_head_that_does_not_fit(tmp_path, source, keys, words):
    assert words in failure(tmp_path, source, detect=settings(**keys))
