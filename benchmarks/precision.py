"""Error, share, size and time of every precision on real models, beside onnxruntime's plain recipes.

    python benchmarks/precision.py [FOLDER]

Needs the `hf` and `rtx` extras, scikit-image and scikit-learn, and downloads ResNet-50 and MiniLM. No sample
that is checked was calibrated on. Times are the CPU seconds of a step's function, without its imports.
"""

import codecs
import contextlib
import io
import re
import sys
from pathlib import Path

import numpy as np

RESNET, MINILM = "microsoft/resnet-50", "sentence-transformers/all-MiniLM-L6-v2"
CALIBRATION_PHOTOS = [
    "astronaut.png", "brick.png", "camera.png", "coins.png", "grass.png", "hubble_deep_field.jpg", "ihc.png",
    "motorcycle_left.png", "retina.jpg", "china.jpg",
]  # fmt: skip
CHECKED_PHOTOS = ["chelsea.png", "coffee.png", "rocket.jpg", "flower.jpg"]


def photos(names, crops):
    import skimage.data
    import sklearn.datasets
    from PIL import Image, ImageOps

    folders = [Path(skimage.data.__file__).parent, Path(sklearn.datasets.__file__).parent / "images"]
    for name in names:
        image = Image.open(next(f / name for f in folders if (f / name).exists())).convert("RGB")
        views = np.stack([ImageOps.fit(image, (224, 224), bleed=0.06 + 0.12 * i) for i in range(crops)])
        pixels = (views / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        yield {"pixel_values": pixels.transpose(0, 3, 1, 2).astype(np.float32)}


def sentences():
    """Padded batches: scikit-learn's data set descriptions to calibrate on, the Zen of Python to check."""
    import sklearn.datasets
    from transformers import AutoTokenizer

    with contextlib.redirect_stdout(io.StringIO()):
        import this
    descriptions = sorted((Path(sklearn.datasets.__file__).parent / "descr").glob("*.rst"))
    text = " ".join(word for path in descriptions for word in path.read_text("utf-8").split())
    prose = re.findall(r"[A-Z][a-z]*(?: [\w,'-]+){3,40}\.", text)[:128]
    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    for lines in (prose, codecs.decode(this.s, "rot13").splitlines()[2:]):
        batches = (tokenizer(lines[i : i + 8], padding=True) for i in range(0, len(lines), 8))
        yield [{name: np.array(batch[name]) for name in ("input_ids", "attention_mask")} for batch in batches]


def write_data(folder):
    sets = {"resnet": [photos(CALIBRATION_PHOTOS, 2), photos(CHECKED_PHOTOS, 1)], "minilm": sentences()}
    for model, both in sets.items():
        for use, batches in zip(("calibration", "samples"), both, strict=True):
            (folder / model / use).mkdir(parents=True, exist_ok=True)
            for index, batch in enumerate(batches):
                np.savez(folder / model / use / f"{index:02d}.npz", **batch)
