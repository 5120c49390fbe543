"""`task: embedding`: one vector for each text, as sentence-transformers computes it.

A repository lists its stages in modules.json. They are rebuilt here from their files, so that library need not be
installed, and its `forward`, which branches on data, need not be exported. A stage that is not known is an error.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from enginebuild.common import repository
from enginebuild.common.settings import HubFiles
from enginebuild.errors import StepError
from enginebuild.pytorch import checkpoint, state_dicts

_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
"""How older files choose the modes, in the order in which their results are joined."""
_POOLED = "sentence_embedding"


class Stage(NamedTuple):
    """An entry of modules.json."""

    kind: str
    """The name of its class, such as `Pooling`."""
    files: HubFiles


def stages(files: HubFiles) -> list[Stage]:
    """Empty if the repository was not saved by sentence-transformers."""
    found = []
    for entry in repository.read_json(files, "modules.json"):
        package, _, name = entry["type"].rpartition(".")
        kind = name if package.startswith("sentence_transformers") else entry["type"]
        if ".." in entry["path"] or entry["path"].startswith("/"):
            raise StepError(f"{repository.label(files, 'modules.json')} names a folder outside it: {entry['path']}")
        found.append(Stage(kind, repository.inside(files, entry["path"])))
    return found


def transformer_files(files: HubFiles) -> HubFiles:
    """Where the first stage is, which is a model of transformers."""
    listed = stages(files)
    if not listed:
        return files
    if listed[0].kind != "Transformer":
        raise _unknown(listed[0])
    return listed[0].files


class Embedder(torch.nn.Module):  # type: ignore[misc]
    """It takes what the model takes, and gives `embedding`."""

    def __init__(self, model: Any, files: HubFiles) -> None:
        super().__init__()
        self.model = model.get_encoder() if model.config.is_encoder_decoder else model.base_model
        self._constants = {"use_cache": False} if getattr(self.model.config, "use_cache", False) else {}
        listed = stages(files)
        if not listed:
            self._modes = [_default_mode(model.config)]
        elif len(listed) > 1 and listed[1].kind == "Pooling":
            self._modes = _pooling_modes(listed[1])
        else:
            raise _unknown(listed[:2][-1])
        self.head = torch.nn.Sequential(*(_after_pooling(stage) for stage in listed[2:]))
        self._width = repository.read_json(files, "config_sentence_transformers.json").get("truncate_dim")

    def forward(self, **inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        states = self.model(**inputs, **self._constants)[0]
        mask = inputs.get("attention_mask")
        weights = torch.ones_like(states[..., :1]) if mask is None else mask.unsqueeze(-1).to(states.dtype)
        embedding = self.head(torch.cat([_POOLERS[mode](states, weights) for mode in self._modes], dim=-1))
        return {"embedding": embedding[:, : self._width] if self._width else embedding}


# Each pooler takes states [batch, tokens, width], and a mask of floats [batch, tokens, 1]. Padding is on either side.


def _weighted_mean(states: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return (states * (weights / weights.sum(1, keepdim=True).clamp(min=1))).sum(1)


def _first(states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return _at(states, _ranks(mask) == 1)


def _last(states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    ranks = _ranks(mask)
    return _at(states, ranks == ranks.amax(1, keepdim=True))


def _ranks(mask: torch.Tensor) -> torch.Tensor:
    """1 for the first token of a text, 2 for the second, and 0 for padding. Integers stay exact in fp16 graphs."""
    return mask.int().cumsum(1, dtype=torch.int32) * mask.int()


def _at(states: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    return torch.where(chosen, states, 0).sum(1)


_POOLERS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "cls": _first,
    "lasttoken": _last,
    "max": lambda states, mask: states.masked_fill(mask == 0, float("-inf")).amax(1),
    "mean": _weighted_mean,
    "mean_sqrt_len_tokens": lambda states, mask: _weighted_mean(states, mask) * mask.sum(1).sqrt(),
    "weightedmean": lambda states, mask: _weighted_mean(states, _ranks(mask).to(states.dtype)),
}


class _Dense(torch.nn.Module):  # type: ignore[misc]
    """Its attributes have the names that its checkpoint has."""

    def __init__(self, config: dict[str, Any], activation: torch.nn.Module) -> None:
        super().__init__()
        sizes = (config["in_features"], config["out_features"])
        self.linear = torch.nn.Linear(*sizes, bias=config.get("bias", True))
        self.activation_function = activation
        self.residual = None
        if config.get("use_residual"):
            self.residual = torch.nn.Identity() if sizes[0] == sizes[1] else torch.nn.Linear(*sizes, bias=False)

    def forward(self, embedding: torch.Tensor) -> torch.Tensor:
        projected = self.activation_function(self.linear(embedding))
        return projected if self.residual is None else projected + self.residual(embedding)


class _Normalize(torch.nn.Module):  # type: ignore[misc]
    """Gives each row the length 1."""

    def forward(self, embedding: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.normalize(embedding, dim=-1)


def _default_mode(config: Any) -> str:
    """What sentence-transformers does with a model that has no modules.json."""
    is_causal = any(name.endswith("ForCausalLM") for name in config.architectures or ())
    return "lasttoken" if is_causal and getattr(config, "is_causal", True) else "mean"


def _pooling_modes(stage: Stage) -> list[str]:
    config = _config(stage)
    modes = config.get("pooling_mode") or [mode for flag, mode in _POOLING_FLAGS.items() if config.get(flag)] or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    for mode in modes:
        if mode not in _POOLERS:
            raise StepError(f"{repository.label(stage.files)} pools by {mode!r}, which is not known: use `wrap`")
    return list(modes)


def _after_pooling(stage: Stage) -> torch.nn.Module:
    if stage.kind == "Dropout":
        return torch.nn.Identity()
    if stage.kind not in ("Normalize", "Dense", "LayerNorm"):
        raise _unknown(stage)
    config = repository.read_json(stage.files, "config.json") if stage.kind == "Normalize" else _config(stage)
    if {config.get("module_input_name"), config.get("module_output_name")} - {None, _POOLED}:
        raise _unknown(stage)
    if stage.kind == "Normalize":
        return _Normalize()
    if stage.kind == "Dense":
        return _with_weights(_Dense(config, _activation(config, stage)), stage)
    return _with_weights(torch.nn.ModuleDict({"norm": torch.nn.LayerNorm(config["dimension"])}), stage)["norm"]


def _config(stage: Stage) -> dict[str, Any]:
    config: dict[str, Any] = repository.read_json(stage.files, "config.json")
    if not config:
        raise StepError(f"{repository.label(stage.files, 'config.json')} is missing, and modules.json needs it")
    return config


def _activation(config: dict[str, Any], stage: Stage) -> torch.nn.Module:
    """Only a class of torch.nn is taken, so that a repository can't name code to run."""
    dotted_name = config.get("activation_function", "torch.nn.Tanh")
    activation = getattr(torch.nn, dotted_name.rpartition(".")[2], None)
    if not dotted_name.startswith("torch.nn.") or not isinstance(activation, type):
        raise StepError(f"{repository.label(stage.files)} has the activation {dotted_name}, which is not torch's")
    return activation()


def _with_weights(module: torch.nn.Module, stage: Stage) -> torch.nn.Module:
    path = repository.path(stage.files, "model.safetensors") or repository.path(stage.files, "pytorch_model.bin")
    label = repository.label(stage.files, path.name if path else "model.safetensors")
    if path is None:
        raise StepError(f"{label} is missing, and modules.json needs it")
    state_dicts.load_into(module, checkpoint.read(path, label, allow_pickle=False), label, key=None)
    return module


def _unknown(stage: Stage) -> StepError:
    return StepError(
        f"`task: embedding` can't rebuild the stage {stage.kind} of {stage.files['repo']}: it knows a Transformer, "
        "then Pooling, then Dense, LayerNorm and Normalize. Write a `torch.factory` that loads the model"
    )
