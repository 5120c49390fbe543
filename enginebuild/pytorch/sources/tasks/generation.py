"""`task: decoder` and `task: encoder`: the parts of a model that generates text, with its cache as plain tensors.

One decoder serves every step, as nothing in it depends on whether the cache is empty. The keys and values of
cross-attention would break that: transformers works them out in the first step, and keeps them. So here the encoder
works them out, and the decoder always takes them as `cross.N.key` and `cross.N.value`.
"""

import inspect
from typing import Any

import torch
import transformers
from transformers.modeling_outputs import BaseModelOutput

from enginebuild.errors import StepError

Layers = list[dict[str, torch.Tensor]]
"""The `key` and the `value` of each layer of a cache."""

_CACHE_GROUPS = ("past", "cross")
_HALVES = ("key", "value")


class Encoder(torch.nn.Module):  # type: ignore[misc]
    """It takes what the model's encoder takes. It gives `last_hidden_state`, and `cross` if that is wanted."""

    def __init__(self, model: Any, with_cross: bool) -> None:
        super().__init__()
        if not model.config.is_encoder_decoder:
            raise StepError(f"{type(model).__name__} is no encoder-decoder model: remove `task: encoder`")
        self.model = model
        self._with_cross = with_cross
        self._cache_argument = _cache_argument(model)

    def forward(self, **inputs: torch.Tensor) -> dict[str, object]:
        states = self.model.get_encoder()(**inputs)[0]
        if not self._with_cross:
            return {"last_hidden_state": states}
        # Only the decoder knows how it projects the states, so it takes a step. The exporter drops the rest of that.
        cache = transformers.EncoderDecoderCache(transformers.DynamicCache(), transformers.DynamicCache())
        self.model(
            encoder_outputs=BaseModelOutput(last_hidden_state=states),
            decoder_input_ids=states.new_zeros((states.shape[0], 1), dtype=torch.int64),
            use_cache=True,
            **{self._cache_argument: cache},
        )
        return {"last_hidden_state": states, "cross": _layers_of(cache.cross_attention_cache)}


class Decoder(torch.nn.Module):  # type: ignore[misc]
    """One step: new tokens and the cache so far, to `logits` and the longer cache, which is `present`."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        if not model.can_generate():
            raise StepError(f"{type(model).__name__} does not generate text: correct `class`, or remove `task`")
        self.model = model
        self._cache_argument = _cache_argument(model)
        self._takes_positions = "position_ids" in arguments(model)

    def forward(
        self,
        *,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        encoder_attention_mask: torch.Tensor | None = None,
        encoder_hidden_states: torch.Tensor | None = None,
        **cached: torch.Tensor,
    ) -> dict[str, object]:
        given = _layers_by_group(cached)
        own = _cache_of(given["past"])
        if self.model.config.is_encoder_decoder:
            cross = _cache_of(given["cross"])
            states = self._blank_states(given["cross"]) if encoder_hidden_states is None else encoder_hidden_states
            keywords = {
                "decoder_input_ids": input_ids,
                "encoder_outputs": BaseModelOutput(last_hidden_state=states),
                self._cache_argument: transformers.EncoderDecoderCache(own, cross),
            }
            if attention_mask is not None:
                keywords["decoder_attention_mask"] = attention_mask
            if encoder_attention_mask is not None:
                keywords["attention_mask"] = encoder_attention_mask
            logits = self.model(**keywords, use_cache=True).logits
            _require_every_layer("cross", given["cross"], _layers_of(cross))
        else:
            keywords = {"input_ids": input_ids, self._cache_argument: own}
            if attention_mask is not None:
                keywords["attention_mask"] = attention_mask
                if self._takes_positions:
                    keywords["position_ids"] = _positions(attention_mask, input_ids.shape[1])
            logits = self.model(**keywords, use_cache=True).logits
        present = _layers_of(own)
        _require_every_layer("past", given["past"], present)
        return {"logits": logits, "present": present}

    def _blank_states(self, cross: Layers) -> torch.Tensor:
        """With `cross` in its cache, the model reads only the shape of the encoder's states."""
        if not cross:
            raise StepError(
                "this decoder needs its encoder's outputs: add `cross.N.key` and `cross.N.value` to `inputs`"
            )
        key = cross[0]["key"]
        config = getattr(self.model.get_encoder(), "config", self.model.config)
        width = getattr(config, "hidden_size", 1)
        return key.new_zeros((key.shape[0], key.shape[2], width))


def arguments(module: torch.nn.Module) -> list[str]:
    """The names of the arguments of a module's `forward`."""
    return list(inspect.signature(module.forward).parameters)


def _cache_argument(model: torch.nn.Module) -> str:
    """Later releases of transformers renamed it."""
    return "cache" if "cache" in arguments(model) else "past_key_values"


def _positions(attention_mask: torch.Tensor, new: int) -> torch.Tensor:
    """The position of each new token. As in `generate`, padding takes up none."""
    positions = (attention_mask.long().cumsum(-1) - 1).clamp(min=0)
    return positions[:, attention_mask.shape[1] - new :]


def _layers_by_group(cached: dict[str, torch.Tensor]) -> dict[str, Layers]:
    """Sort inputs such as `past.0.key` into the layers of `past` and of `cross`."""
    remaining = dict(cached)
    groups: dict[str, Layers] = {}
    for group in _CACHE_GROUPS:
        layers: Layers = []
        while all(f"{group}.{len(layers)}.{half}" in remaining for half in _HALVES):
            layers.append({half: remaining.pop(f"{group}.{len(layers)}.{half}") for half in _HALVES})
        groups[group] = layers
    if remaining:
        raise StepError(
            f"a decoder has no input {next(iter(remaining))!r}: its cache is `past.N.key` and `past.N.value`, with N "
            "from 0. `enginebuild init` writes all of its inputs"
        )
    return groups


def _cache_of(layers: Layers) -> Any:
    """A cache that keeps every token. One that slid with a window would branch on its length; the mask does as well."""
    cache = transformers.DynamicCache()
    for index, layer in enumerate(layers):
        cache.update(layer["key"], layer["value"], index)
    return cache


def _layers_of(cache: Any) -> Layers:
    layers = [{"key": layer[0], "value": layer[1]} for layer in cache]
    if not layers or any(layer["key"] is None for layer in layers):
        raise StepError("this model's state is not a key and a value for each layer: remove `task`")
    return layers


def _require_every_layer(group: str, given: Layers, used: Layers) -> None:
    """A layer with no input would start from nothing, and give a wrong result with no error."""
    if given and len(given) != len(used):
        last = len(used) - 1
        raise StepError(f"the model has {len(used)} layers: write `{group}.{{0..{last}}}.{{key,value}}` in `inputs`")
