"""Find a model's state dict in a checkpoint, and load it strictly or not at all.

People save state dicts nested (`{"model": ..., "ema": ...}`) and prefixed (`module.conv.weight`). A state dict's
location is the dotted keys that lead to it, and then its prefix: `state_dict.model`. The spec's `key` names any part
of a location.
"""

import collections
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from enginebuild.common import words
from enginebuild.errors import StepError
from enginebuild.pytorch import checkpoint
from enginebuild.pytorch.transcript import Transcript

StateDict = dict[str, Any]

_MAX_DEPTH = 3
_MAX_LIST_ITEMS = 16
_NO_STORAGE = 0


def load_into(module: torch.nn.Module, content: Any, label: str, key: str | None) -> Transcript:
    """Load the state dict in `content` that fits `module`. `label` is what messages call the checkpoint.

    Returns the transcript of that, since the module's own hooks may read the weights.
    """
    own = module.state_dict()
    state = _choose(content, set(own), label, key)
    on_meta_device = any(getattr(value, "is_meta", False) for value in own.values())
    transcript = Transcript()
    transcript.admit(module)
    transcript.note_checkpoint(state)
    try:
        missing, unexpected = transcript.watch(
            lambda: module.load_state_dict(state, strict=False, assign=on_meta_device)
        )
    except RuntimeError as error:
        raise StepError(f"{label} does not fit the model; check the factory's `args`.\n{error}") from None

    # Tied weights are saved once, so a weight is not missing if it shares its storage with one that was loaded.
    loaded_storages = {_storage(value) for name, value in own.items() if name not in missing} - {_NO_STORAGE}
    missing = [name for name in missing if _storage(own[name]) not in loaded_storages]
    if not missing and not unexpected:
        return transcript
    lines = [f"{label} does not fit the model; check the factory, its `args` and `key`."]
    if missing:
        lines.append(f"missing keys ({len(missing)}): {words.few(missing, 20)}")
    if unexpected:
        lines.append(f"unexpected keys ({len(unexpected)}): {words.few(unexpected, 20)}")
    raise StepError("\n".join(lines))


def _choose(content: Any, wanted: set[str], label: str, key: str | None) -> StateDict:
    """The candidate that has most of the `wanted` names. Several that tie must be equal, unless `key` is one."""
    every = _candidates(content, wanted, key)
    candidates = {location: state for location, state in every.items() if not key or _has_part(location, key)}
    if not candidates:
        if checkpoint.has_unread_module(content):
            raise StepError(f"{label} holds a pickled module, not a state dict. {checkpoint.PICKLE_ADVICE}")
        if not key:
            raise StepError(f"{label} has no state dict")
        fitting = [location or "(the top level)" for location, state in every.items() if wanted & state.keys()]
        raise StepError(f"{label} has no state dict under {key!r}; it has {', '.join(fitting) or 'none'}")

    matched = {location: len(wanted & state.keys()) for location, state in candidates.items()}
    most = max(matched.values())
    best = [location for location, count in matched.items() if count == most]
    if key is not None and key in best:
        return candidates[key]
    first, *others = [candidates[location] for location in best]
    if most > 0 and not all(_are_equal(first, other) for other in others):
        fix = f"set `key` under `torch` to one of {', '.join(best)}"
        raise StepError(f"{label} holds several state dicts that fit: {fix}")
    return first


def _candidates(content: Any, wanted: set[str], key: str | None) -> dict[str, StateDict]:
    """Each state dict that the checkpoint may hold for the model, by location, with its prefix taken off."""
    candidates = {}
    for path, state in dict(_tensor_mappings(content, "", 0)).items():
        for prefix in _prefixes(state, wanted):
            location = f"{path}.{prefix}".strip(".")
            prefixed = {}
            others = {}
            for name, value in state.items():
                if name.startswith(prefix):
                    prefixed[_without_data_parallel(name.removeprefix(prefix), wanted)] = value
                else:
                    others[name] = value
            if key and _has_part(location, key) and not _has_part(path, key):
                candidates[location] = prefixed  # `key` names the prefix, and so picks only what is under it
            else:
                candidates[location] = others | prefixed  # the others will be reported as unexpected
    return candidates


def _tensor_mappings(content: Any, path: str, depth: int) -> Iterator[tuple[str, StateDict]]:
    """Each mapping of tensors in a checkpoint, with the dotted keys that lead to it."""
    if isinstance(content, torch.nn.Module):
        content = content.state_dict()
    if isinstance(content, list | tuple):
        content = {str(index): item for index, item in enumerate(content[:_MAX_LIST_ITEMS])}
    if not isinstance(content, Mapping) or depth > _MAX_DEPTH:
        return
    named = {name: value for name, value in content.items() if isinstance(name, str)}
    # torch.compile puts `_orig_mod.` into the names.
    state = {name.replace("_orig_mod.", ""): value for name, value in named.items() if _is_weight(name, value)}
    if state:
        yield path, state
    for name, value in named.items():
        yield from _tensor_mappings(value, f"{path}.{name}".lstrip("."), depth + 1)


def _prefixes(state: StateDict, wanted: set[str]) -> list[str]:
    """What stands before most of the model's own names, such as `module.` or Lightning's `model.`. Several may tie."""
    counts: collections.Counter[str] = collections.Counter()
    for name in state:
        for cut in (0, *(dot.end() for dot in re.finditer(r"\.", name))):
            if _without_data_parallel(name[cut:], wanted, start=1) in wanted:
                counts[name[:cut]] += 1
    if not counts:
        return [""]
    most = max(counts.values())
    return [prefix for prefix, count in counts.items() if count == most]


def _without_data_parallel(name: str, wanted: set[str], start: int = 0) -> str:
    """`name` without the `.module` of any submodule that was wrapped in DataParallel, looking from index `start`."""
    if name in wanted:
        return name
    return name[:start] + name[start:].replace(".module.", ".")


def _has_part(location: str, key: str) -> bool:
    """Whether `key` is one or more whole parts of a dotted location."""
    return f".{key}." in f".{location}."


def _is_weight(name: str, value: Any) -> bool:
    return isinstance(value, torch.Tensor) or name.endswith("_extra_state")


def _are_equal(one: StateDict, other: StateDict) -> bool:
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


def _storage(value: Any) -> int:
    """The address of a tensor's data."""
    if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
        return int(value.data_ptr())
    return _NO_STORAGE
