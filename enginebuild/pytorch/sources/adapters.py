"""`huggingface.adapter`: merge a PEFT adapter into its base, so that the graph is no slower than the base's."""

from pathlib import Path

import torch

from enginebuild.common import repository, words
from enginebuild.common.settings import HubFiles
from enginebuild.errors import StepError

CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


def weights_file(adapter: HubFiles) -> Path:
    for name in _WEIGHTS:
        if found := repository.path(adapter, name):
            return found
    raise StepError(f"the adapter {repository.label(adapter)} has no {_WEIGHTS[0]}")


def merge(base: torch.nn.Module, adapter: HubFiles) -> torch.nn.Module:
    import peft

    label = repository.label(adapter)
    config_file = repository.path(adapter, CONFIG)
    if config_file is None:
        raise StepError(f"{label} is no PEFT adapter: it has no {CONFIG}")
    folder = str(weights_file(adapter).parent)
    config = peft.PeftConfig.from_pretrained(folder)
    if config.is_prompt_learning or config.is_adaption_prompt:
        raise StepError(f"{label} adds a prompt, which can't be merged into weights: load it in a `torch.factory`")
    advice = "check `repo`, `class` and `args`"
    try:
        model = peft.PeftModel.from_pretrained(base, folder, torch_device="cpu")
        # That only warns of weights that found no place. Loading them again tells which.
        loaded = model.load_adapter(folder, "default", torch_device="cpu")
    except (ValueError, RuntimeError, KeyError) as error:
        raise StepError(f"{label} does not fit {type(base).__name__}; {advice}.\n{error}") from error
    if unplaced := [*loaded.missing_keys, *loaded.unexpected_keys]:
        raise StepError(f"{label} does not fit {type(base).__name__}; {advice}. Not matched: {words.few(unplaced)}")
    return model.merge_and_unload()
