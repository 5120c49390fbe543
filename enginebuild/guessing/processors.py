"""Run a repository's own processor on made-up text, pictures or sound of several sizes.

The keys of what it makes are the inputs, and the axes whose lengths differ are the dynamic dimensions. Each function
raises if the repository has no such processor.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from enginebuild.accuracy.data import hub
from enginebuild.common import shapes
from enginebuild.common.contracts import GuessedInput
from enginebuild.common.settings import HubFiles
from enginebuild.guessing.inputs import BATCH, MAIN_INPUTS, SMALL_BATCH, Guess, TextLimits, token_range

_PICTURES = ((640, 480), (480, 640), (500, 500), (768, 384), (384, 768), (333, 251))
"""Widths and heights, the usual one first."""
_SECONDS = (5, 0.5, 20, 1.234567)
_LEAST_MULTIPLE = 8
"""Sizes that are all multiples of this, or of more, are taken to be so on purpose."""


def of_text(files: HubFiles, limits: TextLimits) -> Guess:
    """The model's limits may be tighter than the tokenizer's."""
    tokenizer = hub.tokenizer(files)
    made = [tokenizer("a", "b", return_tensors="np"), tokenizer("a b a b", "b a", return_tensors="np")]
    guess = _from_arrays(made, ["tokens"])
    for each in guess.inputs:
        if each["name"] == "input_ids":
            each["range"] = [0, limits.vocabulary - 1]
        elif each["name"] == "token_type_ids" and limits.token_types:
            each["range"] = [0, min(each["range"][1], limits.token_types - 1)]
    guess.ranges = {"batch": BATCH, "tokens": token_range(limits.longest, tokenizer.model_max_length)}
    return guess


def of_pictures(files: HubFiles) -> Guess:
    from PIL import Image

    process = hub.picture_processor(files)
    guess = _from_arrays([process(Image.new("RGB", size, "grey")) for size in _PICTURES], ["height", "width"])
    if len(guess.ranges) == 1:
        guess.ranges["batch"] = BATCH
    return guess


def of_sound(files: HubFiles) -> Guess:
    extractor = hub.feature_extractor(files)
    rate = extractor.sampling_rate
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, int(max(_SECONDS) * rate)).astype(np.float32)
    made = [extractor(noise[: int(seconds * rate)], sampling_rate=rate, return_tensors="np") for seconds in _SECONDS]
    return _from_arrays(made, ["samples" if "input_values" in made[0] else "frames"])


def _from_arrays(made: Sequence[Mapping[str, Any]], dim_names: list[str]) -> Guess:
    """`made` has what the processor gave for one item of each size. Dynamic dimensions take `dim_names` in turn."""
    guess = Guess([], {"batch": SMALL_BATCH}, offered=list(made[0]))
    dims: dict[tuple[int, ...], shapes.Dim] = {}  # by the lengths that an axis had
    for name in sorted(made[0], key=lambda name: name not in MAIN_INPUTS):
        arrays = [np.asarray(each[name]) for each in made]
        if arrays[0].dtype.kind not in "biuf" or any(array.shape[:1] != (1,) for array in arrays):
            continue
        shape: list[shapes.Dim] = ["batch"]
        for lengths in zip(*(array.shape[1:] for array in arrays), strict=True):
            if len(set(lengths)) > 1 and lengths not in dims:
                dim = dim_names[len(dims)] if len(dims) < len(dim_names) else f"{name}_{len(shape)}"
                step = math.gcd(*lengths)
                step = step if step >= _LEAST_MULTIPLE else 1
                dims[lengths] = shapes.substitute(f"{step}*{dim}", {})
                guess.ranges[dim] = [min(lengths) // step, lengths[0] // step, max(lengths) // step]
            shape.append(dims.get(lengths, lengths[0]))
        guess.inputs.append(_described(name, arrays, shape))
    return guess


def _described(name: str, arrays: list[Any], shape: list[shapes.Dim]) -> GuessedInput:
    dtype = arrays[0].dtype
    described: GuessedInput = {"name": name, "dtype": "float32" if dtype.kind == "f" else dtype.name, "shape": shape}
    if "mask" in name:
        described["range"] = [1, 1]  # the checks add a case with padding
    elif dtype.kind != "f":
        described["range"] = [min(int(array.min()) for array in arrays), max(int(array.max()) for array in arrays)]
    return described
