"""Move the large weights of a one-file model past protobuf, straight between the file and their arrays.

Through protobuf each is copied several times each way, which is most of the time of any step that rewrites
a graph. Only the framing of three fields is handled here, and the files are ordinary ONNX.
"""

from collections.abc import Iterator, Sequence
from typing import BinaryIO

from onnx import GraphProto, ModelProto, TensorProto

_GRAPH = ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER = GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = TensorProto.RAW_DATA_FIELD_NUMBER
_VARINT, _SIZED, _WIDTHS = 0, 2, {1: 8, 5: 4}
_LARGE_BYTES = 1 << 14

Span = tuple[int, int]
"""An offset and a length."""


def read(file: BinaryIO) -> tuple[ModelProto, dict[str, Span]]:
    """The model with its large initializers left empty, and where their bytes are, by name.

    Raises ValueError, or protobuf's DecodeError, if the file is not a whole protobuf message.
    """
    model, spans = ModelProto(), dict[str, Span]()
    size = file.seek(0, 2)
    rest, graphs = _split(file, (0, size), _GRAPH, 0)
    model.ParseFromString(rest)
    for graph in graphs:
        rest, initializers = _split(file, graph, _INITIALIZER, _LARGE_BYTES)
        model.graph.MergeFromString(rest)
        for initializer in initializers:
            rest, data = _split(file, initializer, _RAW_DATA, _LARGE_BYTES)
            tensor = model.graph.initializer.add()
            tensor.ParseFromString(rest)
            spans.update((tensor.name, span) for span in data)
    return model, spans


def _split(file: BinaryIO, message: Span, wanted: int, least: int) -> tuple[bytes, list[Span]]:
    """A message without the `wanted` fields that have at least so many bytes, and where those are."""
    rest, found, (kept, size) = [], [], message
    for number, start, (offset, length) in _fields(file, message):
        if number == wanted and length >= least:
            rest.append((kept, start))
            found.append((offset, length))
            kept = offset + length
    parts = []
    for start, end in [*rest, (kept, message[0] + size)]:
        file.seek(start)
        parts.append(file.read(end - start))
    return b"".join(parts), found


def _fields(file: BinaryIO, message: Span) -> Iterator[tuple[int, int, Span]]:
    """Each length-prefixed field: its number, where it starts, and its content."""
    position, end = message[0], sum(message)
    while position < end:
        start = file.seek(position)
        number, kind = divmod(_read_varint(file), 8)
        if kind not in (_VARINT, _SIZED, *_WIDTHS):
            raise ValueError(f"no protobuf field at byte {start}")
        value = _WIDTHS.get(kind) or _read_varint(file)
        offset = file.tell()
        position = offset if kind == _VARINT else offset + value
        if position > end:
            raise ValueError(f"the field at byte {start} runs past the end")
        if kind == _SIZED:
            yield number, start, (offset, value)


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return value
    raise ValueError("a number runs past the end")


def write(file: BinaryIO, model: ModelProto, weights: Sequence[tuple[TensorProto, bytes | memoryview]]) -> None:
    """Write `model` with further initializers, each an empty tensor and its bytes. It loses its graph."""
    parts: list[bytes | memoryview] = [model.graph.SerializeToString(deterministic=True)]
    for tensor, data in weights:
        head = tensor.SerializeToString(deterministic=True) + _prefix(_RAW_DATA, len(data))
        parts += [_prefix(_INITIALIZER, len(head) + len(data)) + head, data]
    model.ClearField("graph")
    file.writelines([model.SerializeToString(deterministic=True), _prefix(_GRAPH, sum(map(len, parts))), *parts])


def _prefix(number: int, length: int) -> bytes:
    made = bytearray([number << 3 | _SIZED])
    while length > 127:
        made.append(length & 127 | 128)
        length >>= 7
    return bytes([*made, length])
