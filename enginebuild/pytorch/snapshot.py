"""Note what a module holds, to tell what a run has changed and to put it back.

copy.deepcopy would double the weights in memory, and many modules can't be copied. Loading the model again would apply
`wrap` twice to a module that the user's file makes once. So weights are only summed, and can't be put back.
"""

import inspect
import sys
from collections import deque
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from enginebuild.common import usercode

_MOST_COPIED = 1 << 24
"""A tensor with more elements is treated as a weight."""

_REGISTRIES = ("_modules", "_parameters", "_buffers")
"""The dicts in which a module keeps attributes. They are left out of paths."""


class Snapshot:
    """A module's attributes at one time, to any depth of submodules, containers and the user's own objects."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._weights: dict[str, object] = {}
        """By dotted path, a summary that changes with the weight."""
        self._values: dict[str, object] = {}
        """By dotted path, a copy of each other tensor, array, number and string."""
        self._containers: list[tuple[Any, list[Any]]] = []
        """Each dict, list, set and deque, with the items that it had."""
        self._originals: list[tuple[Any, Any]] = []
        """Each tensor and array, with its copy."""
        self._seen: set[int] = set()
        self._visit("", module)

    def differences(self, other: "Snapshot") -> list[str]:
        """The paths of all that is not the same in the two."""
        ours = self._values | self._weights
        theirs = other._values | other._weights
        return [path for path in ours | theirs if not _is_same(ours.get(path), theirs.get(path))]

    def has_weights_of(self, other: "Snapshot") -> bool:
        return self._weights == other._weights

    def restore(self) -> None:
        """Put back everything but the values of weights."""
        for container, items in self._containers:
            if list(map(id, _items(container))) != list(map(id, items)):
                _refill(container, items)
        for original, copy in self._originals:
            if _is_same(original, copy):
                continue
            if isinstance(original, np.ndarray):
                original[...] = copy
            elif original.shape == copy.shape and original.dtype == copy.dtype:
                original.data.copy_(copy)
            else:
                original.data = copy.clone()

    def _visit(self, path: str, value: Any) -> None:
        if value is None or isinstance(value, int | float | str):
            self._values[path] = value
        elif isinstance(value, tuple):
            self._visit_items(path, enumerate(value))
        elif id(value) not in self._seen:
            self._seen.add(id(value))
            self._visit_mutable(path, value)

    def _visit_mutable(self, path: str, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self._visit_tensor(path, value)
        elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            self._keep(path, value, value.copy())
        elif isinstance(value, dict | list | set | deque):
            self._containers.append((value, _items(value)))
            self._visit_items(path, value.items() if isinstance(value, dict) else enumerate(value))
        elif isinstance(value, torch.jit.ScriptModule):  # its attributes are in C++
            self._visit_items(path, value.named_buffers())
        elif isinstance(value, torch.nn.Module | SimpleNamespace) or _is_users_object(value):
            self._visit(path, vars(value))
        else:
            self._values[path] = type(value).__name__

    def _visit_items(self, path: str, items: Any) -> None:
        for key, item in items:
            is_registry = isinstance(key, str) and key in _REGISTRIES
            self._visit(path if is_registry else f"{path}.{key}".removeprefix("."), item)

    def _visit_tensor(self, path: str, tensor: torch.Tensor) -> None:
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        if not is_plain or tensor.is_meta or tensor.is_quantized or tensor.is_nested:
            self._weights[path] = type(tensor).__name__
        elif not isinstance(tensor, torch.nn.Parameter) and tensor.numel() <= _MOST_COPIED:
            self._keep(path, tensor, tensor.detach().clone())
        elif tensor.element_size() == 1:  # torch can't sum 8-bit floats
            self._weights[path] = tensor.shape
        else:
            self._weights[path] = (tensor.shape, str(tensor.sum().item()))  # as text, NaN equals itself

    def _keep(self, path: str, original: Any, copy: Any) -> None:
        self._values[path] = copy
        self._originals.append((original, copy))


def _is_users_object(value: object) -> bool:
    if not hasattr(value, "__dict__") or inspect.isclass(value):
        return False
    file = getattr(sys.modules.get(type(value).__module__), "__file__", None)
    return file is not None and not usercode.is_library(file)


def _items(container: Any) -> list[Any]:
    """For a dict, its keys and then its values."""
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        count = len(items) // 2
        container.update(zip(items[:count], items[count:], strict=True))
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def _is_same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, torch.Tensor):
        if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
            return False
        return bool(((one == other) | ((one != one) & (other != other))).all())
    if isinstance(one, np.ndarray):
        return np.array_equal(one, other, equal_nan=True)
    return repr(one) == repr(other)
