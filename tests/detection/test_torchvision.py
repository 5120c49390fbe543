"""torchvision's detectors through the real command. Their checks compare with torchvision's own `forward`."""

import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.models import ADA
from tests.project import REPO

needs_torchvision = pytest.mark.skipif(not find_spec("torchvision"), reason="torchvision is not installed")
pytestmark = [needs_torchvision, pytest.mark.slow]

OTHER_OUTPUTS = {
    "faster": {},
    "mask": {"masks": [14, 14]},
    "keypoint": {"keypoints": [5, 3], "keypoints_scores": [5]},
    "retina": {},
    "fcos": {},
    "ssd": {},
}
HEIGHT = 72
WIDTH = 100
MOST = 40


def write_detectors(project, names, targets=None, **keys):
    shutil.copy(Path(__file__).with_name("tiny_detectors.py"), project.root)
    shutil.copy(REPO / "benchmarks/seeded_detectors.py", project.root)
    project.python(f"import tiny_detectors; tiny_detectors.save({list(names)}, {HEIGHT}, {WIDTH})")
    defaults = {
        "inputs": {"images": {"shape": ["batch", 3, HEIGHT, WIDTH]}},
        "profiles": {"default": {"batch": [1, 2, 3]}},
        "samples": "pictures.npz",
        "detect": {"max": MOST},
        **keys,
    }
    models = {name: {"torch": {"factory": f"tiny_detectors.py:{name}", "weights": f"{name}.pt"}} for name in names}
    project.spec(models, defaults=defaults, **({"targets": targets} if targets else {}))


@pytest.mark.parametrize("name", OTHER_OUTPUTS)
def test_one_engine_gives_torchvisions_detections(project, name):
    precisions = ["fp32", "fp16"] if name in ("mask", "retina") else ["fp32"]
    write_detectors(project, [name], {"ada": ADA}, precisions=precisions)
    project.make()
    shapes = {"count": [], "boxes": [MOST, 4], "scores": [MOST], "labels": [MOST]}
    shapes |= {output: [MOST, *shape] for output, shape in OTHER_OUTPUTS[name].items()}
    for precision in precisions:
        entry = project.manifest[f"{name}/{name}.{precision}.ada.engine"]
        assert {each["name"]: each["shape"][1:] for each in entry["outputs"]} == shapes
        assert (entry["check"]["status"], entry["check"]["against"]) == ("passed", "source")
        assert "caveats" not in entry["check"]
        assert precision == "fp32" or entry["share"] == 1
    errors = project.manifest[f"{name}/{name}.fp32.ada.engine"]["check"]["errors"]
    assert set(errors) == {"unmatched", *shapes} - {"count", "labels"}
    assert max(errors.values()) < 1e-4


@pytest.mark.parametrize(
    ("keys", "words"),
    [({"inputs": {"images": {"shape": ["batch", 3, "batch", WIDTH]}}}, "pictures whose size is fixed")],
    ids=["a dynamic height"],
)
def test_what_a_detector_cannot_have(project, keys, words):
    write_detectors(project, ["retina"], {"ada": ADA}, **keys)
    assert words in project.make(code=1).error
