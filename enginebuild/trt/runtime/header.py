"""Read an engine file's first bytes before TensorRT does, which would only say "magic tag does not match".

NVIDIA does not document the layout. So the header is used only to pick the library or the file to try, and to
describe an engine. It never keeps TensorRT from trying a whole engine.
"""

import struct
from dataclasses import dataclass
from pathlib import Path

from enginebuild.common import filetype
from enginebuild.common.builders import CLASSIC, RTX, RTX_CAPABILITIES
from enginebuild.trt.runtime.errors import NotAnEngine

_LAYOUT = struct.Struct("<4s12xQ4B")
"""The magic tag, 12 bytes that are skipped, the size of the whole file (in RTX's engines), and the version."""
_RTX_GPUS = struct.Struct("<32xQ")
"""A bit for each compute capability that RTX lists, from the lowest. The next bit is for those that it does not."""


@dataclass(frozen=True)
class Header:
    """Which builder made an engine."""

    builder: str
    version: str | None
    """None before TensorRT 8.6."""
    capabilities: tuple[int, ...] | None = None
    """Those that it was built for, of which a portable engine has none. None if the header does not say."""


def read(path: Path) -> Header:
    """Who built the engine in `path`. Raises NotAnEngine for what is plainly not a whole engine."""
    try:
        with path.open("rb") as file:
            start = file.read(filetype.HEAD_BYTES)
            size = path.stat().st_size
    except OSError as error:
        raise NotAnEngine(f"can't read {path}: {error.strerror}") from None
    if start[1:4] != b"trt" or len(start) < _LAYOUT.size:
        raise NotAnEngine(f"{path} is not a TensorRT engine: it is {_describe_other_file(start)}")
    magic, full_size, *version = _LAYOUT.unpack_from(start)
    if magic == b"ptrt":  # before TensorRT 8.6, which put no version here
        return Header(CLASSIC, None)
    builder = RTX if magic == b"vtrt" and version[0] < 8 else CLASSIC
    if builder == RTX and size < full_size:
        raise NotAnEngine(f"{path} is truncated: it has {size:,} of its {full_size:,} bytes")
    capabilities = _rtx_capabilities(start, version) if builder == RTX else None
    return Header(builder, ".".join(map(str, version)), capabilities)


def _rtx_capabilities(start: bytes, version: list[int]) -> tuple[int, ...] | None:
    """The bits were read off engines of RTX 1.4 and 1.7. Older and newer layouts are not guessed at."""
    if not [1, 4] <= version[:2] <= [1, 7] or len(start) < _RTX_GPUS.size:
        return None
    listed = [sm for sm in RTX_CAPABILITIES if sm != 121 or version[:2] >= [1, 5]]
    (bits,) = _RTX_GPUS.unpack_from(start)
    found = tuple(sm for index, sm in enumerate(listed) if bits >> index & 1)
    if not bits >> len(listed):
        return found or None
    return () if list(found) == listed[1:] else None


def _describe_other_file(start: bytes) -> str:
    """What a file that is no engine seems to be, from its first bytes."""
    if not start:
        return "empty"
    if start[4:6] == b'{"':
        return "wrapped in another tool's JSON header, as Ultralytics' exports are"
    kind = filetype.identify(start)
    if kind == filetype.ONNX:
        return f"{kind}: build it with `enginebuild make`"
    if kind and kind != filetype.ENGINE:
        return kind
    return "damaged, or something else"
