"""Mask R-CNN and RetinaNet as engines, beside eager torchvision. Needs a GPU, and torchvision with CUDA.

python benchmarks/detection.py [flags of `enginebuild make`, in place of --require-verified]
"""

import statistics
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from seeded_detectors import pictures, seeded
from torchvision.models import detection
from torchvision.models.detection.roi_heads import paste_masks_in_image
from torchvision.ops import box_iou

from enginebuild.accuracy.metrics.boxes import MIN_IOU, pair_up
from enginebuild.trt.runtime.loader import load_engine

HERE = Path(__file__).parent
FOLDER = HERE / "build/detection"
FACTORIES = {"maskrcnn": detection.maskrcnn_resnet50_fpn, "retinanet": detection.retinanet_resnet50_fpn}
SIDE = 800
MOST = 100
"""As `detect.max` in the spec."""
SAMPLES = 2
OTHER_PICTURES = 16
ROUNDS = 7
CALLS = 10


def write_files():
    """The checkpoints and samples that the spec names. Returns the models."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    images = pictures(SAMPLES, SIDE, SIDE)
    np.savez(FOLDER / "pictures.npz", images=images)
    models = {}
    for name, factory in FACTORIES.items():
        path = FOLDER / f"{name}.pt"
        if not path.exists():
            torch.save(seeded(factory, images[0], weights=None, weights_backbone=None).state_dict(), path)
        models[name] = factory(weights=None, weights_backbone=None).eval().requires_grad_(False)
        models[name].load_state_dict(torch.load(path))
    return models


def detect(model, image, tf32):
    """torchvision's best detections. By default, torch lets its convolutions use TF32, and not its matrix products."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=tf32):
        [found] = model([image])
    return {name: rows[:MOST] for name, rows in found.items()}


def detect_by_engine(engine, image):
    """In the form that torchvision gives."""
    outputs = engine(image[None])
    found = {name: rows[0, : outputs["count"][0]] for name, rows in outputs.items() if name != "count"}
    if "masks" in found:
        found["masks"] = paste_masks_in_image(found["masks"][:, None], found["boxes"], (SIDE, SIDE))
    return found


def agreement(all_expected, all_actual):
    """How the detections of each picture match the expected ones, with none left out as borderline."""
    expected_total = 0
    actual_total = 0
    matches = 0
    mask_ious = []
    for expected, actual in zip(all_expected, all_actual, strict=True):
        overlaps = box_iou(actual["boxes"], expected["boxes"]) * (actual["labels"][:, None] == expected["labels"])
        rows, columns = pair_up(overlaps.cpu().numpy(), MIN_IOU)
        expected_total += len(expected["boxes"])
        actual_total += len(actual["boxes"])
        matches += len(rows)
        if "masks" in actual:
            ours = actual["masks"][rows].flatten(1) > 0.5
            theirs = expected["masks"][columns].flatten(1) > 0.5
            unions = (ours | theirs).sum(dim=1)
            mask_ious += ((ours & theirs).sum(dim=1) / unions)[unions > 0].tolist()
    text = f"{2 * matches / (expected_total + actual_total):.2%} of {expected_total} detections matched"
    return text + (f", mean IoU of pasted masks {statistics.mean(mask_ious):.4f}" if mask_ious else "")


def milliseconds(calls):
    """The median time to make each call and wait for it. The calls take turns, and the first round only warms up."""
    times = {label: [] for label in calls}
    for _ in range(1 + ROUNDS):
        for label, call in calls.items():
            start = time.perf_counter()
            for _ in range(CALLS):
                call()
                torch.cuda.synchronize()
            times[label].append(1000 * (time.perf_counter() - start) / CALLS)
    return {label: statistics.median(each[1:]) for label, each in times.items()}


def compare(name, model, images):
    image = images[0]

    def eager():
        # The engine does not paste masks into the picture, so torchvision is spared that too.
        with mock.patch("torchvision.models.detection.transform.paste_masks_in_image", lambda masks, *_: masks):
            model([image])

    def autocast():
        with torch.autocast("cuda"):
            eager()

    def without_tf32():
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            eager()

    expected = [detect(model, each, tf32=False) for each in images]
    print(f"{name}, eager: {agreement(expected, (detect(model, each, tf32=True) for each in images))}", flush=True)
    calls = {"eager": eager, "eager, no TF32": without_tf32, "eager, autocast": autocast}
    if name == "maskrcnn":
        calls["eager, pasting masks"] = lambda: model([image])
    for path in sorted((FOLDER / "engines" / name).glob("*.engine")):
        engine = load_engine(path)
        print(f"{path.name}: {agreement(expected, (detect_by_engine(engine, each) for each in images))}", flush=True)
        calls[path.name] = lambda engine=engine: engine(image[None])
    times = milliseconds(calls)
    for label, value in times.items():
        print(f"{name}, {label}: {value:.2f} ms, {value / times['eager']:.2f} of eager", flush=True)


if __name__ == "__main__":
    models = write_files()
    make = [sys.executable, "-m", "enginebuild", "make", "-f", HERE / "detection.yaml", "-k"]
    status = subprocess.run(make + (sys.argv[1:] or ["--require-verified"])).returncode
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    images = torch.from_numpy(pictures(OTHER_PICTURES, SIDE, SIDE, seed=1)).cuda()
    for name, model in models.items():
        compare(name, model.cuda(), images)
    sys.exit(status)
