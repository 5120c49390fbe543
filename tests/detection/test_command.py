"""`detect` in a spec, and through the real command."""

import numpy as np
import onnx
import pytest

from enginebuild import spec
from enginebuild.errors import UsageError
from tests.detection import test_padding
from tests.detection.scenes import IOU, SCORE
from tests.models import ADA, BATCH, torch_model
from tests.project import REPO
from tests.surgery.workshop import model, noise, walk

OLD_RTX = REPO / ".tools/rtx-1.4/bin/python"

HEAD = model(
    """(float[batch, 8, 20, 20] x) => (float[batch, 7, 400] output0) {
    hidden = Conv(x, w1)  active = Relu(hidden)  raw = Conv(active, w2)  flat = Reshape(raw, shape)
    unit = Sigmoid(flat)  scaled = Mul(unit, scale)  output0 = Add(scaled, grid) }""",
    w1=noise(16, 8, 1, 1),
    w2=noise(7, 16, 1, 1) / 2,
    shape=[0, 7, 400],
    scale=np.float32([64, 64, 400, 400, 1, 1, 1])[:, None],
    grid=np.vstack([4000 + 32 * np.indices((20, 20)).reshape(2, 400), np.zeros((5, 400))]).astype(np.float32),
)
"""Its boxes are so far out that fp16 would round them to 4 pixels, and so large that their areas would overflow."""


def test_a_head_in_fp16_keeps_its_coordinates_in_fp32(project):
    project.write("m.onnx", HEAD)
    m = {"onnx": "m.onnx", "profiles": BATCH, "precisions": ["fp16"], "detect": {"layout": "yolov8", "max": 30}}
    project.spec({"m": m}, targets={"ada": ADA})
    assert not [step for step in project.make().built if step.startswith("mend")]

    entry = project.manifest["m/m.fp16.ada.engine"]
    assert {each["name"] for each in entry["rewrites"]} == {"detect", "selections"}
    assert entry["share"] == 1
    assert entry["check"]["metrics"]["unmatched"]["mismatch"]["max"] == 0.08
    assert 0 < entry["check"]["errors"]["boxes"] < 3e-5
    published = onnx.load(project / "build/m/m.fp16.onnx")
    assert "NonMaxSuppression" in [node.op_type for node in walk(published.graph)]  # for builders that have it

    assert project.make().built == set()
    m["detect"]["score"] = 0.5
    project.spec({"m": m}, targets={"ada": ADA})
    assert "detect.head.score" in project.run("status", code=None).text
    assert "prepare:m" in project.make("--until", "onnx").built


@pytest.mark.slow
def test_a_pytorch_head_in_other_precisions(project):
    project.write(
        "model.py",
        """
        import torch

        class Head(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.ReLU(), torch.nn.Linear(64, 64 * 7))
                self.register_buffer("grid", torch.rand(64, 2) * 3000)

            def forward(self, x):
                raw = self.layers(x).reshape(-1, 64, 7)
                boxes = torch.cat([self.grid + 8 * raw[..., :2], 300 * raw[..., 2:4].exp()], dim=2)
                return {"where": boxes, "what": (4 * raw[..., 4:] - 2).sigmoid()}
        """,
    )
    np.savez(project / "x.npz", x=noise(64, 8))
    detect = {"boxes": "where", "scores": "what", "format": "cxcywh", "max": 20}
    precisions = ["fp32", "bf16", "int8"]
    m = torch_model("model.py:Head", detect=detect, calibration="x.npz", precisions=precisions)
    project.spec({"m": {**m, "triton": {"precision": "fp32"}}}, targets={"ada": ADA})
    project.make()
    for precision in precisions:
        entry = project.manifest[f"m/m.{precision}.ada.engine"]
        assert (entry["check"]["status"], entry["check"]["against"]) == ("passed", "source")
        assert precision == "fp32" or entry["share"] == 1
        assert entry["check"]["errors"]["boxes"] < 1e-3


@pytest.mark.skipif(not OLD_RTX.exists(), reason="no RTX 1.4")
@pytest.mark.slow
@pytest.mark.parametrize("source", test_padding.SOURCES.values(), ids=test_padding.SOURCES)
def test_a_builder_that_parses_a_selection_and_cannot_build_it(project, source):
    project.write("m.onnx", source)
    m = {"onnx": "m.onnx", "detect": {"max": 12}}
    project.spec({"m": m}, defaults={"profiles": BATCH}, targets={"ada": {**ADA, "python": str(OLD_RTX)}})
    project.make()
    assert project.manifest["m/m.fp32.ada.engine"]["check"]["status"] == "passed"


def resolved(project, detect, **keys):
    project.spec({"m": {"onnx": "m.onnx", "detect": detect, **keys}})
    return spec.load(project / "engines.yaml").models["m"].detect


def test_the_defaults(project):
    assert resolved(project, True) == resolved(project, {}) == {"max": 100}
    assert resolved(project, False) is None
    head = {"layout": "yolov5", "outputs": ["out"], "format": "cxcywh", "iou": IOU, "score": SCORE}
    keys = {"outputs": ["out"], "tolerance": {"fp16": {"unmatched": 0.1}}}
    assert resolved(project, {"from": "out", "layout": "yolov5"}, **keys) == {"max": 100, "head": head}


@pytest.mark.parametrize(
    ("detect", "words"),
    [
        ({"from": "y"}, "add `layout: yolov8`"),
        ({"layout": "yolov9"}, "yolov8"),
        ({"boxes": "b"}, "give both `boxes` and `scores`"),
        ({"layout": "yolov8", "boxes": "b", "scores": "s"}, "give either"),
        ({"layout": "yolov8", "format": "xyxy"}, "`format` goes with"),
        ({"max": 10, "iou": 0.5}, "are for a raw head"),
        ({"layout": "yolov8", "iou": 45}, "iou"),
        ({"max": 0}, "max"),
    ],
    ids=range(8),
)
def test_keys_that_do_not_fit(project, detect, words):
    with pytest.raises(UsageError) as raised:
        resolved(project, detect)
    assert words in str(raised.value)
