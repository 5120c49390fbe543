"""`detect` on the GPU, through the real command."""

import json
from importlib.util import find_spec

import numpy as np
import pytest

from enginebuild.trt.runtime.loader import load_engine
from tests.detection import test_padding, test_torchvision
from tests.detection.scenes import IOU, assert_detections, candidates, kept_by_nms, passing_on, scene, yolov8
from tests.detection.test_command import HEAD
from tests.gpu.test_make import machine
from tests.models import BATCH

__all__ = ["machine"]

BOXES = 8400
CLASSES = 80
MOST = 100

BATCHED_NMS = """
import json, numpy, torch, torchvision
given = numpy.load("candidates.npz")
arguments = [torch.from_numpy(given[name]) for name in ("xyxy", "scores", "labels")]
print(json.dumps([
    torchvision.ops.batched_nms(*(each[given["picture"] == picture] for each in arguments), {iou}).tolist()
    for picture in range({pictures})
]))
"""


def torchvisions_nms(project, scenes):
    """A stand-in for `kept_by_nms` that gives torchvision's answers for these scenes' pictures, one after another."""
    pictures = [picture for each in scenes for picture in candidates(*each)]
    xyxy, scores, labels = (np.concatenate(parts) for parts in zip(*pictures, strict=True))
    picture = np.repeat(np.arange(len(pictures)), [len(each[0]) for each in pictures])
    np.savez(project / "candidates.npz", xyxy=xyxy, scores=scores, labels=labels, picture=picture)
    answers = iter(json.loads(project.python(BATCHED_NMS.format(iou=IOU, pictures=len(pictures)))))
    return lambda *_: next(answers)


@pytest.mark.gpu
def test_a_yolo_head_gives_the_boxes_of_batched_nms(project):
    kinds = [
        ({"confident": 0}, range(1)),
        ({"confident": 0.005}, range(5, MOST)),
        ({"objects": 300, "confident": 0.1}, range(MOST + 1, BOXES)),
        ({"objects": 2, "confident": 0.8}, range(4, MOST)),  # thousands are suppressed, so it takes many chunks
    ]
    cases = [(scene(batch, BOXES, CLASSES, **keys), totals) for keys, totals in kinds for batch in (1, 8)]
    np.savez(project / "samples.npz", x=yolov8(*scene(2, BOXES, CLASSES, objects=40, confident=0.02)))
    project.write("m.onnx", passing_on(["batch", 4 + CLASSES, BOXES]))
    model = {"onnx": "m.onnx", "samples": "samples.npz", "profiles": {"default": {"batch": [1, 4, 8]}}}
    project.spec({"m": {**model, "detect": {"from": "output0", "layout": "yolov8"}, "precisions": ["fp32", "fp16"]}})
    project.make("--require-verified")

    engines = [load_engine(project / f"build/m/m.{precision}.default.engine") for precision in ("fp32", "fp16")]
    scenes = [each for each, _ in cases] * len(engines)
    nms = torchvisions_nms(project, scenes) if find_spec("torchvision") else kept_by_nms
    for engine in engines:
        for (boxes, scores), totals in cases:
            found = assert_detections(engine(yolov8(boxes, scores)), boxes, scores, MOST, nms)
            assert all(total in totals for total in found)


@pytest.mark.gpu
@pytest.mark.parametrize("source", test_padding.SOURCES.values(), ids=test_padding.SOURCES)
def test_a_file_with_its_own_selection(project, source):
    names = [each.name for each in source.graph.input]
    for index, confident in enumerate((0, 0.012, 0.9)):
        np.savez(project / f"{index}.npz", **{name: test_padding.feeds(1, confident)[name] for name in names})
    project.write("m.onnx", source)
    model = {"onnx": "m.onnx", "samples": "*.npz", "detect": {"max": 12}}
    project.spec({"m": model}, defaults={"profiles": {"default": {"batch": [1, 2, 4]}}})
    project.make("--require-verified")
    assert project.manifest["m/m.fp32.default.engine"]["verification"]["errors"]["unmatched"] == 0


def test_engines_from_a_locked_graph_are_verified_by_matching(project, machine):
    project.write("m.onnx", HEAD)
    m = {"onnx": "m.onnx", "profiles": BATCH, "precisions": ["fp16"], "detect": {"layout": "yolov8", "max": 30}}
    project.spec({"m": m})
    project.run("lock", "--until", "onnx")
    (project / "m.onnx").unlink()
    project.make("--from", "onnx", "--require-verified")
    errors = project.manifest["m/m.fp16.default.engine"]["verification"]["errors"]
    assert set(errors) == {"unmatched", "boxes", "scores"}


@pytest.mark.gpu
@test_torchvision.needs_torchvision
@pytest.mark.parametrize("name", test_torchvision.OTHER_OUTPUTS)
def test_torchvisions_detectors(project, name):
    test_torchvision.write_detectors(project, [name], precisions=["fp32", "fp16"])
    project.make("--require-verified")
    for precision in ("fp32", "fp16"):
        print(name, precision, project.manifest[f"{name}/{name}.{precision}.default.engine"]["verification"])
    verification = project.manifest[f"{name}/{name}.fp32.default.engine"]["verification"]
    assert verification["errors"]["unmatched"] <= 0.01
    assert "caveats" not in verification
