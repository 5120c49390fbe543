"""A digest of all that a model holds, apart from the values of its parameters and buffers.

A transcript misses what reaches Python without a call of torch's in this thread: through a subprocess, another thread,
native code, or an array that was made before the weights were loaded. Such a value must be kept somewhere for `forward`
to use it, so it shows here. So does a tensor that was derived from the weights and is no parameter or buffer.
"""

import functools
import gc
import hashlib
import logging
import sys
import types
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from enginebuild.common import usercode
from enginebuild.pytorch import transcript
from enginebuild.pytorch.transcript import Gap

_NOT_STATE = {"__builtins__", "__cached__", "__doc__", "__file__", "__firstlineno__", "__loader__", "__path__"}
_NOT_STATE |= {"__spec__", "__warningregistry__", "_abc_impl"}
"""What Python keeps in modules and classes for itself. It differs between checkouts, or with a comment."""

_MOST_OBJECTS = 1_000_000
_MOST_BYTES = 1 << 28
"""With more than these in arrays and other tensors, tracing may be quicker than hashing."""

_TORCHSCRIPT = (torch.jit.ScriptModule, torch.jit.ScriptFunction, torch.ScriptMethod, torch.ScriptObject)


class PythonState:
    """All that can be reached from a model: attributes, and the globals, closures and classes of the user's code."""

    def __init__(self, model: torch.nn.Module, weights: Iterable[torch.Tensor]) -> None:
        """Raises Gap if no digest can stand for the model."""
        self.constants: dict[int, torch.Tensor] = {}
        """By id, the tensors whose values are in the digest."""
        self._weights = set(map(id, weights))
        self._bytes = 0
        self._storages: dict[int, int] = {}
        self.digest = hashlib.sha256(ascii(self._walk(model)).encode()).hexdigest()

    def _walk(self, model: torch.nn.Module) -> list[object]:
        """A word for each object that is reached: a plain value, a type with its number of parts, or a repeat."""
        seen: dict[int, tuple[int, object]] = {}  # it holds each object, so that no id is used again
        waiting: list[Any] = [model]
        words: list[object] = []
        while waiting:
            value = waiting.pop()
            if type(value) in transcript.PLAIN_TYPES:
                words.append(value)
            elif id(value) in seen:
                words.append([seen[id(value)][0]])
            else:
                seen[id(value)] = (len(seen), value)
                parts = self._parts(value)
                words.append((type(value).__qualname__, len(parts)))
                waiting += parts
                if len(words) + len(waiting) > _MOST_OBJECTS:
                    raise Gap("the model's code holds too many objects to compare")
        return words

    def _count(self, size: int) -> None:
        self._bytes += size
        if self._bytes > _MOST_BYTES:
            raise Gap("the model's code holds large arrays or tensors that are neither parameters nor buffers")

    def _parts(self, value: Any) -> list[Any]:
        kind = type(value)  # isinstance would run the code of a lazy module or a proxy
        if issubclass(kind, dict):
            return [*dict.keys(value), *dict.values(value)]
        if issubclass(kind, torch.Tensor):
            return self._tensor_parts(value)
        if issubclass(kind, np.ndarray | np.generic):
            self._count(value.nbytes)
            content = value.tolist() if value.dtype.hasobject else hashlib.sha256(value.tobytes()).digest()
            return [str(value.dtype), value.shape, content]
        if issubclass(kind, _TORCHSCRIPT):
            raise Gap("TorchScript runs some of the model's code")
        if issubclass(kind, type | types.ModuleType | types.FunctionType):
            return _code_parts(value)
        if issubclass(kind, logging.Logger | types.CodeType | types.FrameType):
            return []
        if issubclass(kind, int | float | str | bytes | bytearray):
            return [repr(value)]
        return gc.get_referents(value)

    def _tensor_parts(self, tensor: torch.Tensor) -> list[Any]:
        if not transcript.is_ordinary(tensor) or tensor.is_meta:
            raise Gap("the model has a tensor that is sparse, quantised, on the meta device or of a class of its own")
        storage = self._storages.setdefault(tensor.untyped_storage().data_ptr(), len(self._storages))
        parts = [*transcript.layout(tensor), tensor.requires_grad, storage, vars(tensor)]
        if id(tensor) not in self._weights:
            self._count(tensor.nbytes)
            self.constants[id(tensor)] = tensor
            values = tensor.detach().cpu().resolve_conj().resolve_neg().flatten()
            values = values.clone(memory_format=torch.contiguous_format)  # `numpy` would keep the original from growing
            parts.append(hashlib.sha256(values.view(torch.uint8).numpy()).digest())
        return parts


def _code_parts(code: Any) -> list[Any]:
    """What a module, a class or a function holds. One of a library's has only its name."""
    if isinstance(code, types.FunctionType):
        parts: list[Any] = [code.__qualname__, code.__closure__]  # a decorator holds the function that it wraps
        if _is_users(code.__code__.co_filename):
            parts += [code.__defaults__, code.__kwdefaults__, vars(code), sys.modules.get(code.__module__)]
        return parts
    if isinstance(code, type):
        parts = [code.__qualname__]
        module = sys.modules.get(code.__module__)
        if not _is_users_module(module):
            return parts
        parts += [module, *code.__bases__]
    elif _is_users_module(code):
        parts = []
    else:
        return [vars(code).get("__name__")]
    return parts + [part for item in vars(code).items() if item[0] not in _NOT_STATE for part in item]


def _is_users_module(module: object) -> bool:
    file = getattr(module, "__dict__", {}).get("__file__")
    return isinstance(file, str) and _is_users(file)


@functools.cache
def _is_users(file: str) -> bool:
    return not usercode.is_library(file)
