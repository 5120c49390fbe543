"""Read a checkpoint file: torch.save's format or safetensors. state_dicts.py finds the weights in what is read.

No code in the file runs unless the spec says `allow_pickle`. Yet people save all sorts of objects beside their
weights, so each class that torch does not trust is read as an inert stand-in.
"""

import collections
import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from enginebuild.common import filetype
from enginebuild.errors import StepError

PICKLE_ADVICE = "Loading that runs code from the file. If you trust it, set `allow_pickle: true` under `torch`"

_REFUSAL_CAUSE = r"(?<=WeightsUnpickler error:)\s*[^\n]*?(?=\. |\n)|Trying to load[^\n]*blocked"
"""The one useful sentence in torch's long message about a pickle that it refuses."""


class _Inert:
    """Stands in for an object of a class that torch does not trust. It notes only whether that was an nn.Module."""

    def __new__(cls, *_: Any, **__: Any) -> "_Inert":
        return object.__new__(cls)

    def __init__(self, *_: Any, **__: Any) -> None:
        self.is_module = False

    def __setstate__(self, state: Any) -> None:
        self.is_module = isinstance(state, dict) and "_parameters" in state


def check_download(path: Path, label: str) -> None:
    """Raise StepError if the file is a failed download: a Git LFS pointer, a web page, or cut short."""
    with path.open("rb") as file:
        head = file.read(filetype.HEAD_BYTES)
    kind = filetype.identify(head)
    if kind in (filetype.LFS_POINTER, filetype.WEB_PAGE):
        raise StepError(f"{label} is {kind}")
    if not head or (head.startswith(b"PK") and not zipfile.is_zipfile(path)):
        raise StepError(f"{label} is truncated, at {path.stat().st_size:,} bytes: copy or download it again")


def read(path: Path, label: str, allow_pickle: bool) -> Any:
    """Whatever the file holds, with its tensors on the CPU. `label` is what messages call the file."""
    check_download(path, label)
    is_safetensors = _is_safetensors(path)
    try:
        if is_safetensors:
            from safetensors.torch import load_file

            return load_file(path)
        if allow_pickle:
            return torch.load(path, map_location="cpu", weights_only=False)
        return _read_with_stand_ins(path)
    except pickle.UnpicklingError as error:
        match = re.search(_REFUSAL_CAUSE, str(error))
        cause = match[0].strip() if match else str(error)
        raise StepError(f"{label} is not a checkpoint of plain weights ({cause}). {PICKLE_ADVICE}") from error
    except ImportError:
        raise
    except Exception as error:
        if "TorchScript" in str(error):
            raise StepError(f"{label} is TorchScript: write a factory that returns torch.jit.load of it") from error
        raise StepError(f"{label} is truncated, damaged or no checkpoint ({type(error).__name__}: {error})") from error


def _is_safetensors(path: Path) -> bool:
    """That format starts with a length of 8 bytes, and then a JSON object."""
    with path.open("rb") as file:
        return file.read(10)[8:] in (b'{"', b"{}")


def _read_with_stand_ins(path: Path) -> Any:
    """torch names one untrusted class at a time, so load again and again, with one more stand-in each time."""
    stand_ins: dict[str, Any] = {}
    while True:
        try:
            with torch.serialization.safe_globals([(stand_in, name) for name, stand_in in stand_ins.items()]):
                return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except pickle.UnpicklingError as error:
            match = re.search(r"Unsupported global: GLOBAL (\S+)", str(error))
            if not match:
                raise
            name = match[1] if "." in match[1] else f"builtins.{match[1]}"
            if name in stand_ins:
                raise
            stand_ins[name] = _stand_in(name)


def _stand_in(name: str) -> Any:
    """What to call in place of the class `name`. torch's unpickler puts items only into real dicts and lists."""
    if name == "collections.defaultdict":
        return lambda *_: {}
    if name == "builtins.list":
        return list
    if name.lower().endswith(("dict", "cfgnode")):
        return collections.OrderedDict
    return _Inert


def has_unread_module(content: Any) -> bool:
    """Whether the checkpoint holds a pickled nn.Module, which was read as a stand-in."""
    values = content.values() if isinstance(content, Mapping) else [content]
    return any(getattr(value, "is_module", False) for value in values)


def whole_module(content: Any, label: str, key: str | None) -> torch.nn.Module:
    """The nn.Module that a checkpoint is, or holds at its top level. `key` picks one of several."""
    items = content.items() if isinstance(content, Mapping) else [(key, content)]
    found = {name: value for name, value in items if isinstance(value, torch.nn.Module)}
    if key is not None:
        found = {name: module for name, module in found.items() if name == key}
    if len(found) > 1:
        raise StepError(f"{label} holds several modules: set `key` to one of {', '.join(map(str, found))}")
    if not found:
        where = f" under {key!r}" if key else ""
        raise StepError(f"{label} holds no whole module{where}: add a `factory` to make one")
    return next(iter(found.values()))
