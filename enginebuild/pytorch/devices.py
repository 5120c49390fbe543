"""Run on the CPU a model whose code names the GPU, as in `.cuda()` or `device="cuda:0"`.

The requests are redirected only once one has failed, since a model that is wholly on a GPU may need to stay there.
"""

import contextlib
import re
from collections.abc import Callable
from typing import Any, TypeVar
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

Value = TypeVar("Value")

redirection = contextlib.ExitStack()
"""Holds the redirection once it has begun. A worker serves one model, so only tests close it."""

_NO_GPU = (
    "not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|driver on your system is too old|cudaGetDeviceCount"
    "|on a CUDA device|type torch.cuda|Cannot initialize CUDA|_cuda_|invalid device ordinal|'CUDA' backend"
    "|on the same device|weight type .* should be the same"
)
"""What torch says if there is no such GPU, or if only some of the tensors are on it."""

_TENSOR_TYPES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")


def with_cpu_fallback(action: Callable[[], Value], before_retry: Callable[[], None] = lambda: None) -> Value:
    """Call `action`. If it fails over a GPU, give this process the CPU wherever it asks for one, and call it again."""
    try:
        return action()
    except (AssertionError, AttributeError, RuntimeError, TypeError) as error:
        if not re.search(_NO_GPU, str(error), re.IGNORECASE):
            raise
        print(f"the model's code asks for a GPU, and is given the CPU instead: {error}")
    _redirect()
    before_retry()
    return action()


def _redirect() -> None:
    load = torch.load

    def load_on_cpu(file: Any, map_location: object = None, *args: Any, **kwargs: Any) -> Any:
        return load(file, "cpu", *args, **kwargs)

    replacements: dict[str, Any] = {f"{name}Tensor": getattr(torch, f"{name}Tensor") for name in _TENSOR_TYPES}
    # dynamo keeps a table of these functions, and refuses one that is in it twice.
    replacements["synchronize"] = lambda device=None: None
    replacements["set_device"] = lambda device: None
    replacements["current_device"] = lambda: 0
    redirection.close()
    redirection.enter_context(mock.patch.multiple(torch.cuda, **replacements))
    redirection.enter_context(mock.patch.object(torch, "load", load_on_cpu))
    redirection.enter_context(_CpuForGpu())


class _CpuForGpu(TorchFunctionMode):  # type: ignore[misc]
    """Replaces each GPU among the arguments of torch's functions."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("cuda", "pin_memory"):
            return args[0]
        kwargs = dict(kwargs or {})
        if _is_gpu(kwargs.get("device")):
            kwargs["device"] = "cpu"
        if name == "to" and len(args) > 1 and _is_gpu(args[1]):
            args = (args[0], "cpu", *args[2:])
        if name == "type" and len(args) > 1:
            args = (args[0], _cpu_type(args[1]), *args[2:])
        return func(*args, **kwargs)


def _is_gpu(device: object) -> bool:
    if isinstance(device, str | torch.device):
        return str(device).startswith("cuda")
    return type(device) is int


def _cpu_type(tensor_type: Any) -> Any:
    """For `torch.cuda.FloatTensor` or its name, that of the CPU."""
    if isinstance(tensor_type, str):
        return tensor_type.replace(".cuda", "")
    return tensor_type.dtype if getattr(tensor_type, "is_cuda", False) else tensor_type
