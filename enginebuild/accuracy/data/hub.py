"""A hub model's own processor and class names, from the hub or from a folder that save_pretrained wrote."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from enginebuild.accuracy.cases import Arrays
from enginebuild.accuracy.data import media
from enginebuild.accuracy.data.batches import Batcher
from enginebuild.common import repository
from enginebuild.common.contracts import TensorInfo
from enginebuild.common.settings import HubFiles
from enginebuild.errors import StepError

_ANY_LENGTH = 1 << 30


def class_names(files: HubFiles) -> dict[int, str]:
    """The name of each class. Empty if the model has only the names that transformers makes up."""
    if "timm" in files:
        names = _timm_config(files).get("label_names") or {}
        names = dict(enumerate(names)) if isinstance(names, list) else names
    else:
        from transformers import PretrainedConfig

        config, _ = _load(PretrainedConfig.get_config_dict, files, "config.json")
        names = config.get("id2label") or {number: name for name, number in (config.get("label2id") or {}).items()}
    if all(re.fullmatch(r"LABEL_\d+", str(name)) for name in names.values()):
        return {}
    return {int(number): str(name) for number, name in names.items()}


def picture_processor(files: HubFiles, inputs: Sequence[TensorInfo] = ()) -> Callable[[Any], Arrays]:
    """Pillow's backend is asked for, so that the inputs are the same with or without torchvision."""
    if "timm" in files:
        return _timm_processor(files, inputs)
    from transformers.models.auto import image_processing_auto

    has_backends = hasattr(image_processing_auto, "_resolve_backend")
    pillow: dict[str, object] = {"backend": "pil"} if has_backends else {"use_fast": False}
    load = functools.partial(image_processing_auto.AutoImageProcessor.from_pretrained, **pillow)
    processor = _load(load, files, "image processor")
    return lambda picture: dict(processor(picture, return_tensors="np"))


def _timm_processor(files: HubFiles, inputs: Sequence[TensorInfo]) -> Callable[[Any], Arrays]:
    """timm's transform for validation. It has the size of the model's input, where that is fixed."""
    import timm

    settings = timm.data.resolve_data_config(pretrained_cfg=_timm_config(files))
    shape = inputs[0]["shape"][-3:] if inputs else []
    if len(shape) == 3 and all(isinstance(dim, int) for dim in shape):
        settings["input_size"] = tuple(shape)
    channels = settings["input_size"][0]
    if channels not in (1, 3) or len(settings["mean"]) not in (1, channels):
        raise StepError(f"timm has no mean and deviation for the {channels} channels of this model: set `preprocess`")
    transform = timm.data.create_transform(**settings)
    return lambda picture: {"images": transform(picture.convert("L") if channels == 1 else picture).numpy()}


def _timm_config(files: HubFiles) -> dict[str, Any]:
    """The model's `pretrained_cfg`, with `label_names` if it has any."""
    if files["timm"] == "saved":
        config = repository.read_json(files, "config.json")
        return {**config, **config.get("pretrained_cfg", {})}
    import timm

    try:
        published = timm.models.get_pretrained_cfg(files["repo"])
    except RuntimeError as error:
        raise StepError(f"timm has no model {files['repo']}: {error}") from None
    return dict((published or timm.models.PretrainedCfg()).to_dict())


def feature_extractor(files: HubFiles) -> Any:
    from transformers import AutoFeatureExtractor

    extractor = _load(AutoFeatureExtractor.from_pretrained, files, "feature extractor")
    if not hasattr(extractor, "sampling_rate"):
        raise StepError(f"the processor of {files['repo']} is not for sound: set `preprocess`")
    return extractor


def tokenizer(files: HubFiles) -> Any:
    """In a diffusers pipeline, the folder `text_encoder_2` has its tokenizer in `tokenizer_2`."""
    from transformers import AutoTokenizer

    subfolder = files.get("subfolder", "")
    if subfolder.startswith("text_encoder") and not repository.path(files, "tokenizer_config.json"):
        files = {**files, "subfolder": subfolder.replace("text_encoder", "tokenizer", 1)}
    loaded = _load(AutoTokenizer.from_pretrained, files, "tokenizer")
    if len(loaded) <= len(loaded.all_special_ids):  # made up from config.json alone
        raise StepError(f"{files['repo']} has no tokenizer: set `preprocess: {{hub: org/name}}` to one that has")
    return loaded


def sound_processor(files: HubFiles, input_names: Sequence[str]) -> Callable[[media.Sound], Arrays]:
    extractor = feature_extractor(files)
    rate = extractor.sampling_rate
    options = {"return_attention_mask": True} if "attention_mask" in input_names else {}
    return lambda sound: dict(
        extractor(media.resampled(sound, rate), sampling_rate=rate, return_tensors="np", **options)
    )


class Tokenizer:
    """Turns texts into one batch, which is cut and padded to a length that a profile takes."""

    def __init__(self, files: HubFiles, batcher: Batcher) -> None:
        self._tokenizer = tokenizer(files)
        if self._tokenizer.pad_token is None:
            self._tokenizer.pad_token = self._tokenizer.eos_token
        self._batcher = batcher
        by_name = {tensor["name"]: tensor for tensor in batcher.inputs}
        ids = by_name.get("input_ids") or next(iter(batcher.inputs), None)
        self._tokens_dim = ids["shape"][-1] if ids and ids["shape"] else "tokens"
        self._options = {"return_token_type_ids": True} if "token_type_ids" in by_name else {}
        self.can_pad = "attention_mask" in by_name
        """Without a mask, a model would read padding as text."""

    def __call__(self, texts: Sequence[tuple[str, ...]]) -> Arrays:
        """Each item is one text, or a pair."""
        columns = [list(column) for column in zip(*texts, strict=True)]
        longest = min(self._batcher.nearest_length(self._tokens_dim, _ANY_LENGTH), self._tokenizer.model_max_length)
        encoded = self._tokenizer(*columns, truncation=True, max_length=longest, **self._options)
        needed = max(1, *map(len, encoded["input_ids"]))
        length = self._batcher.nearest_length(self._tokens_dim, needed)
        padded = self._tokenizer.pad(encoded, padding="max_length", max_length=length, return_tensors="np")
        return dict(padded)


def _load(from_pretrained: Callable[..., Any], files: HubFiles, what: str) -> Any:
    """A commit's files are downloaded once, and found without a network from then on."""
    repo = files["repo"]
    options = {"subfolder": files.get("subfolder", "")}
    try:
        folder = _download(repo, files["revision"]) if "revision" in files else repo
        return from_pretrained(folder, local_files_only=True, **options)
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        raise StepError(f"can't load the {what} of {repo}: {cause}\nSet `preprocess`, or correct it.") from error


@functools.cache
def _download(repo: str, commit: str) -> str:
    """The folder of a commit's small files.

    The hub is asked first: a folder that has only some of them, such as config.json, would load without an error.
    """
    import huggingface_hub

    patterns = ["*.json", "*.txt", "*.model", "*.spm", "*.codes", "*.tiktoken"]
    download = functools.partial(huggingface_hub.snapshot_download, repo, revision=commit, allow_patterns=patterns)
    try:
        return str(download())
    except Exception as error:
        print(f"the hub can't be asked, so the files that were downloaded earlier are used: {error}")
        return str(download(local_files_only=True))
