"""Guess the inputs of a model of transformers from its config, where the repository has no processor that suits it.

Each function gives several guesses, the likeliest first. The model is then run to see which is right.
"""

from typing import Any

from enginebuild.common.shapes import Dim
from enginebuild.guessing.inputs import BATCH, SMALL_BATCH, Guess, TextLimits, floats, integers, setting, token_range

_SIDES = (224, 256, 384, 512)
_SAMPLES = [16000, 80000, 160000]
"""1, 5 and 10 seconds at the usual rate."""
_FRAMES = [100, 500, 1000]


def of_text(limits: TextLimits) -> list[Guess]:
    inputs = [integers("input_ids", 0, limits.vocabulary - 1, "batch", "tokens")]
    if limits.token_types and limits.token_types > 1:
        inputs.append(integers("token_type_ids", 0, 1, "batch", "tokens"))
    inputs.append(integers("attention_mask", 1, 1, "batch", "tokens"))
    return [Guess(inputs, {"batch": BATCH, "tokens": token_range(limits.longest)})]


def of_pictures(name: str, config: Any) -> list[Guess]:
    config = setting(config, "vision_config") or config
    backbone = setting(config, "backbone_config")
    channels = setting(config, "num_channels", "in_chans") or setting(backbone, "num_channels") or 3
    sizes = [setting(config, "image_size", "img_size", "crop_size"), setting(backbone, "image_size"), *_SIDES]
    frames = setting(config, "num_frames", "frames_per_clip")
    guesses = []
    for size in filter(None, sizes):
        sides = list(size) if isinstance(size, list | tuple) else [size, size]
        if frames:
            guesses.append(Guess([floats(name, "batch", frames, channels, *sides)], {"batch": SMALL_BATCH}))
        guesses.append(Guess([floats(name, "batch", channels, *sides)], {"batch": BATCH}))
    return guesses


def of_sound(name: str, config: Any) -> list[Guess]:
    config = setting(config, "audio_config", "encoder_config") or config
    bins = setting(config, "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel") or 80
    row_shapes: list[list[Dim]]
    if name == "input_values":
        row_shapes = [["samples"], [setting(config, "audio_channels") or 1, "samples"]]
        row_shapes.append([setting(config, "max_length") or 1024, bins])
    else:
        row_shapes = [[bins, 2 * (setting(config, "max_source_positions") or 1500)], ["frames", bins], [bins, "frames"]]
    ranges = {"batch": SMALL_BATCH, "samples": _SAMPLES, "frames": _FRAMES}
    return [Guess([floats(name, "batch", *shape)], ranges).only([name]) for shape in row_shapes]
