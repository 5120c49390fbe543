"""Other ways for a model to compute the same thing, for when an exporter can't take the way that it was loaded with.

The reference step runs the model without them, so the check proves each. The exception is the fast path of torch's
own attention, which no graph can follow: it leaves zeros in place of the results for padding.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from enginebuild.pytorch import layers

_Patches = list[AbstractContextManager[Any]]


@dataclass(frozen=True)
class Adjustment:
    """One change to how a model computes. It lasts for one export."""

    name: str
    """What the manifest calls it."""
    patches: Callable[[torch.nn.Module], _Patches]
    """What to enter for it. There is nothing for a model that it does not apply to."""

    def applies_to(self, model: torch.nn.Module) -> bool:
        return bool(self.patches(model))

    @contextlib.contextmanager
    def applied(self, model: torch.nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for patch in self.patches(model):
                stack.enter_context(patch)
            yield


@contextlib.contextmanager
def without_fast_path() -> Iterator[None]:
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def _no_fast_path(model: torch.nn.Module) -> _Patches:
    has_attention = any(isinstance(module, torch.nn.MultiheadAttention) for module in model.modules())
    return [without_fast_path()] if has_attention else []


def _experts(model: torch.nn.Module) -> list[Any]:
    """transformers' layers of experts. Each asks its configuration which implementation to run."""
    marks = ("is_transposed", "down_proj", "config")
    return [module for module in model.modules() if all(hasattr(module, mark) for mark in marks)]


def has_grouped_experts(model: torch.nn.Module) -> bool:
    """Whether the model is set to use `grouped_mm`, which neither exporter takes."""
    chosen = [getattr(module.config, "_experts_implementation", None) for module in _experts(model)]
    return any(name in ("grouped_mm", "auto") for name in chosen)


def _dense_experts(model: torch.nn.Module) -> _Patches:
    return [
        mock.patch.object(module, "forward", functools.partial(layers.dense_experts, module))
        for module in _experts(model)
    ]


def _batched_experts(model: torch.nn.Module) -> _Patches:
    configs = [module.config for module in _experts(model)]
    return [mock.patch.dict(vars(config), _experts_implementation_internal="batched_mm") for config in configs]


def _eager_attention(model: torch.nn.Module) -> _Patches:
    patches: _Patches = []
    for module in model.modules():
        config = getattr(module, "config", None)
        if getattr(config, "_attn_implementation_internal", None) not in (None, "eager"):  # transformers
            patches.append(mock.patch.dict(vars(config), _attn_implementation_internal="eager"))
        if getattr(module, "fused_attn", None) is True:  # timm
            patches.append(mock.patch.object(module, "fused_attn", False))
    return patches


def _scan(model: torch.nn.Module) -> _Patches:
    """transformers' state space models each have a copy of one function, which loops over the tokens in Python."""
    names = {type(module).__module__ for module in model.modules()}
    files = [sys.modules[name] for name in sorted(names) if name.startswith("transformers.")]
    return [
        mock.patch.object(file, "mamba_selective_scan", layers.selective_scan)
        for file in files
        if hasattr(file, "mamba_selective_scan")
    ]


def _unpacked_output(model: torch.nn.Module) -> _Patches:
    return [_hooked(module) for module in model.modules() if isinstance(module, torch.nn.RNNBase)]


@contextlib.contextmanager
def _hooked(layer: torch.nn.Module) -> Iterator[None]:
    with layer.register_forward_hook(_use_packed_output):
        yield


def _use_packed_output(layer: torch.nn.Module, args: object, returned: tuple[Any, Any]) -> tuple[Any, Any]:
    """TorchScript's exporter fails on a packed sequence of which only the last state is used."""
    output, state = returned
    if not isinstance(output, torch.nn.utils.rnn.PackedSequence):
        return returned
    zero = torch.nn.utils.rnn.pad_packed_sequence(output)[0].mean() * 0
    return output, tuple(each + zero for each in state) if isinstance(state, tuple) else state + zero


NO_FAST_PATH = Adjustment("no fast path", _no_fast_path)
DENSE_EXPERTS = Adjustment("dense experts", _dense_experts)
BATCHED_EXPERTS = Adjustment("batched experts", _batched_experts)
EAGER_ATTENTION = Adjustment("eager attention", _eager_attention)
UNPACKED_OUTPUT = Adjustment("unpacked output", _unpacked_output)
SCAN = Adjustment("scan", _scan)
