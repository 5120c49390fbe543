"""Describe a model of timm. Its `pretrained_cfg` has the size of its input, and how a picture becomes that."""

import math
from typing import Any, cast

import timm

from enginebuild.common import repository
from enginebuild.common.contracts import DescribeParams, FoundRepository, GuessedModel
from enginebuild.common.settings import ImageSettings
from enginebuild.core.job import Job
from enginebuild.guessing.inputs import BATCH, Guess, floats
from enginebuild.guessing.trial import Failed, Trial, bare_description
from enginebuild.pytorch import loading
from enginebuild.pytorch.sources import timm as source


def describe(found: FoundRepository, job: Job[DescribeParams]) -> GuessedModel:
    """No published weights are downloaded, as they say nothing about the input."""
    files = found["files"]
    args = job.params.get("args", {})
    description = cast("source.Description", {**bare_description(), "loader": "timm"})
    description["args"] = {**args, "pretrained": False}
    name = _listed_name(found)
    if name:
        description["name"] = name
    else:
        description["files"] = files
    if "weights" in job.params:
        description["weights"] = job.params["weights"]
    elif name and args.get("pretrained", True):
        source.hub_repo(name)  # it raises if there are no weights to fetch
    module = loading.load(description, job).module

    settings = timm.data.resolve_model_data_config(module)
    sizes = _input_sizes(settings, {**_saved_args(found), **args})
    guesses = [Guess([floats("images", "batch", *size)], {"batch": BATCH}) for size in sizes]
    try:
        guess, outputs = Trial(module).settle(guesses)
    except Failed as error:
        described = guesses[0].as_model([])
        described["notes"].append(f"it does not run at its own size, so correct `inputs`; it says: {error}")
    else:
        described = guess.as_model(_output_names(module, len(outputs)))
        if image := _image_settings(settings, sizes[guesses.index(guess)]):
            described["image"] = image
    if name:
        described["source"] = {"name": name}
    if not found["has_weights"] and "weights" not in job.params:
        described["notes"].append(f"{files['repo']} has no weights yet, and `make` will need them")
    return described


def _listed_name(found: FoundRepository) -> str | None:
    """The model's name in timm's own list, with its tag, if that name leads to these very weights."""
    files = found["files"]
    if files.get("timm") == "listed":
        name = files["repo"]
        published = source.listed(name)
        return f"{name}.{published.tag}" if published and published.tag and "." not in name else name
    name = files["repo"].rpartition("/")[2]
    is_listed = "revision" in files and name in timm.list_pretrained()
    return name if is_listed and source.listed(name).hf_hub_id == files["repo"] else None


def _saved_args(found: FoundRepository) -> dict[str, Any]:
    files = found["files"]
    return {} if "timm" in files else repository.read_json(files, "config.json").get("model_args") or {}


def _input_sizes(settings: dict[str, Any], args: dict[str, Any]) -> list[list[int]]:
    """Channels, height and width: as the arguments have them, which some releases leave out of `pretrained_cfg`."""
    channels, *sides = settings["input_size"]
    channels = args.get("in_chans") or channels
    asked = args.get("img_size") or sides
    return [[channels, *(asked if isinstance(asked, list | tuple) else [asked, asked])], [channels, *sides]]


def _output_names(module: Any, count: int) -> list[str]:
    if count > 1:
        return [f"features.{index}" for index in range(count)]
    return ["logits" if getattr(module, "num_classes", 0) else "features"]


def _image_settings(settings: dict[str, Any], size: list[int]) -> ImageSettings | None:
    """timm's transform as `preprocess.image`. None where that can't say it, and timm's own is then the default."""
    channels, height, width = size
    resize = [math.floor(side / settings["crop_pct"]) for side in (height, width)]
    if settings["crop_mode"] == "center" and height == width:
        resize = resize[:1]
    elif settings["crop_mode"] != "squash":
        return None
    is_known = settings["interpolation"] in ("nearest", "bilinear", "bicubic", "lanczos")
    if not is_known or settings["crop_pct"] > 1 or channels not in (1, 3) or len(settings["mean"]) != channels:
        return None
    if max(settings["mean"]) > 1:
        return None
    return {
        "resize": resize,
        "crop": [height] if height == width else [height, width],
        "interpolation": settings["interpolation"],
        "mean": list(settings["mean"]),
        "std": list(settings["std"]),
    }
