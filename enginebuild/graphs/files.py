"""Read and write ONNX files of any size.

Protobuf can't serialise more than 2 GB, and graphsurgeon's exporter copies every weight twice. So weights
stay out of protobuf for as long as possible: external ones are mapped from their file as read-only arrays,
and a graph is exported without its large weights, which are then written one at a time.
"""

import hashlib
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import TensorProto, helper, numpy_helper
from onnx_graphsurgeon.ir.tensor import LazyValues

from enginebuild.errors import StepError
from enginebuild.graphs import nodes, wire

INLINE_BYTES = 1 << 29
"""Weights go to a side file above this. Protobuf's limit is higher, but reading it takes twice the memory."""

_LARGE_ELEMENTS = 1024
_ALIGNMENT = 4096
_PACKED = {TensorProto.INT4, TensorProto.UINT4, TensorProto.FLOAT4E2M1}


def read(path: Path) -> gs.Graph:
    """The graph in `path`. The arrays of its constants may be read-only: replace them, don't edit them."""
    model, weights = parse(path)
    return from_proto(model, path.parent, weights)


def parse(path: Path) -> tuple[onnx.ModelProto, dict[str, Any]]:
    """The model in `path` without the large weights that the file itself holds, and those, by name."""
    with path.open("rb") as file:
        model, spans = wire.read(file)
        weights = {}
        for tensor in (tensor for tensor in model.graph.initializer if tensor.name in spans):
            offset, length = spans[tensor.name]
            file.seek(offset)
            weights[tensor.name] = _typed(np.fromfile(file, np.uint8, length), tensor)
    return model, weights


def from_proto(model: onnx.ModelProto, folder: Path, weights: Mapping[str, Any] | None = None) -> gs.Graph:
    """The graph of `model`, whose side files are in `folder`. `weights` are those that `parse` took out."""
    graph = gs.import_onnx(model)
    for scope in nodes.scopes(graph):
        for node in scope.nodes:  # an empty list is as good as none, and graphsurgeon can't export one
            node.attrs = {k: v for k, v in node.attrs.items() if not isinstance(v, list) or v}
    for constant in constants(graph):
        lazy = constant._values
        if isinstance(lazy, LazyValues) and getattr(lazy.tensor, "data_location", 0) == TensorProto.EXTERNAL:
            constant.values = _mapped(lazy.tensor, folder)
        elif weights and constant.name in weights and _is_hollow(lazy.tensor):
            constant.values = weights[constant.name]
        constant.data_location = None
    return graph


def constants(graph: gs.Graph) -> Iterator[gs.Constant]:
    """Every constant once: those of subgraphs and of attributes too."""
    seen = set()
    for scope in nodes.scopes(graph):
        held = [t for node in scope.nodes for t in (*node.inputs, *node.attrs.values())]
        for tensor in (*held, *scope.outputs):
            if isinstance(tensor, gs.Constant) and id(tensor) not in seen:
                seen.add(id(tensor))
                yield tensor


def _is_hollow(tensor: Any) -> bool:
    """Tells a weight that `parse` took out from a namesake in a subgraph."""
    return isinstance(tensor, TensorProto) and not any(field.name.endswith("_data") for field, _ in tensor.ListFields())


def _mapped(tensor: TensorProto, folder: Path) -> Any:
    where = {entry.key: entry.value for entry in tensor.external_data}
    path, offset, count = folder / where["location"], int(where.get("offset", 0)), math.prod(tensor.dims)
    dtype = nodes.numpy_type(tensor.data_type)
    size = (count + 1) // 2 if tensor.data_type in _PACKED else count * dtype.itemsize
    if Path(where["location"]).is_absolute() or ".." in Path(where["location"]).parts:
        raise StepError(f"the weight {tensor.name!r} names {where['location']}, outside the model's folder")
    if not path.is_file():
        raise StepError(f"the graph keeps its weights in {path}, which is missing: copy it beside the ONNX file")
    if path.stat().st_size < offset + size:
        raise StepError(f"{path} is truncated: {tensor.name!r} ends at byte {offset + size:,}, past its end")
    data = np.asarray(np.memmap(path, np.uint8, "r", offset, (size,))) if size else np.zeros(0, np.uint8)
    return _typed(data, tensor)


def _typed(data: Any, tensor: TensorProto) -> Any:
    if tensor.data_type in _PACKED:
        return numpy_helper.to_array(helper.make_tensor("", tensor.data_type, tensor.dims, data.tobytes(), raw=True))
    return data.view(nodes.numpy_type(tensor.data_type)).reshape(tuple(tensor.dims))


def skeleton(graph: gs.Graph) -> tuple[onnx.ModelProto, list[gs.Constant]]:
    """The model without its large weights, and those weights.

    Each is left as an external tensor whose location is its index in the list.
    """
    every = list(constants(graph))
    originals = [constant._values for constant in every]
    large: list[gs.Constant] = []
    try:
        for constant in every:
            if math.prod(constant.shape) > _LARGE_ELEMENTS:
                stub = TensorProto(dims=constant.shape, data_type=nodes.element_type(constant.dtype))
                _locate(stub, location=len(large))
                constant.values = LazyValues(stub)
                large.append(constant)
            elif isinstance(constant._values, np.ndarray):  # graphsurgeon would not pack 4-bit values
                constant.values = LazyValues(numpy_helper.from_array(constant.values))
        model = gs.export_onnx(graph, do_type_check=False)
        if len({constant.name for constant in every if constant.outputs}) == sum(bool(c.outputs) for c in every):
            _drop_copies(model.graph, frozenset())
        return model, large
    finally:
        for constant, values in zip(every, originals, strict=True):
            constant.values = values


def _drop_copies(graph: onnx.GraphProto, outer: frozenset[str]) -> None:
    """Graphsurgeon writes a constant into every scope that reads it, though the outermost would do."""
    returned = {value.name for value in graph.output}
    for index, tensor in reversed(list(enumerate(graph.initializer))):
        if tensor.name in outer and tensor.name not in returned:
            del graph.initializer[index]
    outer |= {tensor.name for tensor in graph.initializer}
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            _drop_copies(attribute.g, outer)


def write(graph: gs.Graph, path: Path) -> Path:
    """Write `graph` to `path`; the same graph gives the same bytes.

    A side file is named by its content, so the pair can be published under any name, and replaced safely.
    """
    model, large = skeleton(graph)
    inline = sum(constant._values.nbytes for constant in large) <= INLINE_BYTES

    def weight(stub: TensorProto) -> gs.Constant:
        return large[int(stub.external_data[0].value)]

    streamed = []
    for index, stub in reversed(list(enumerate(model.graph.initializer)) if inline else []):
        if stub.external_data:
            streamed.append((TensorProto(name=stub.name, dims=stub.dims, data_type=stub.data_type), _raw(weight(stub))))
            del model.graph.initializer[index]
    stubs = [(tensor, weight(tensor)) for tensor in _tensors(model.graph) if tensor.external_data]
    if inline:
        for stub, constant in stubs:
            stub.ClearField("external_data")
            stub.ClearField("data_location")
            stub.raw_data = bytes(_raw(constant))
    else:
        _write_side_file(stubs, path.parent)
    with path.open("wb") as file:
        wire.write(file, model, streamed[::-1])
    return path


def _write_side_file(stubs: list[tuple[TensorProto, gs.Constant]], folder: Path) -> None:
    digest, spans, partial = hashlib.sha256(), [], folder / "weights.partial"
    with partial.open("wb") as file:
        for _, constant in stubs:
            padding, data = bytes(-file.tell() % _ALIGNMENT), _raw(constant)
            spans.append((file.tell() + len(padding), len(data)))
            for part in (padding, data):
                file.write(part)
                digest.update(part)
    name = f"weights-{digest.hexdigest()[:16]}.data"
    partial.replace(folder / name)
    for (stub, _), (offset, length) in zip(stubs, spans, strict=True):
        _locate(stub, location=name, offset=offset, length=length)


def _raw(constant: gs.Constant) -> bytes | memoryview:
    values = constant._values
    if isinstance(values, LazyValues):
        if data := getattr(values.tensor, "raw_data", b""):
            return bytes(data)
        values = values.load()
    if nodes.element_type(values.dtype) in _PACKED:
        return numpy_helper.from_array(values).raw_data
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data


def _locate(tensor: TensorProto, **where: int | str) -> None:
    tensor.data_location = TensorProto.EXTERNAL
    tensor.ClearField("external_data")
    for key, value in where.items():
        tensor.external_data.add(key=key, value=str(value))


def _tensors(graph: onnx.GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            elif attribute.HasField("g"):
                yield from _tensors(attribute.g)
