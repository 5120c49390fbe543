"""Read and write ONNX files of any size.

Protobuf can't serialise more than 2 GB, and graphsurgeon's exporter copies every weight twice. So weights
stay out of protobuf for as long as possible: external ones are mapped from their file as read-only arrays,
and a graph is exported without its large weights, which are then written one at a time.
"""

import hashlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import TensorProto, helper, numpy_helper
from onnx_graphsurgeon.ir.tensor import LazyValues

from enginebuild.errors import StepError

MODEL = "model.onnx"
"""The name of the graph among a step's files."""

INLINE_BYTES = 1 << 29
"""Weights go to a side file above this. Protobuf's limit is higher, but reading it takes twice the memory."""

_LARGE_ELEMENTS = 1024
_ALIGNMENT = 4096
_PACKED = {TensorProto.INT4, TensorProto.UINT4, TensorProto.FLOAT4E2M1}


def read(path: Path) -> gs.Graph:
    """The graph in `path`. The arrays of its constants may be read-only: replace them, don't edit them."""
    return from_proto(onnx.load(path, format="protobuf", load_external_data=False), path.parent)


def from_proto(model: onnx.ModelProto, folder: Path) -> gs.Graph:
    """The graph of `model`, whose side files are in `folder`."""
    graph = gs.import_onnx(model)
    for constant in constants(graph):
        lazy = constant._values
        if isinstance(lazy, LazyValues) and getattr(lazy.tensor, "data_location", 0) == TensorProto.EXTERNAL:
            constant.values = _mapped(lazy.tensor, folder)
        constant.data_location = None
    return graph


def constants(graph: gs.Graph) -> Iterator[gs.Constant]:
    """Every constant once: those of subgraphs and of attributes too."""
    seen = set()
    for scope in (graph, *graph.subgraphs(recursive=True)):
        held = [t for node in scope.nodes for t in (*node.inputs, *node.attrs.values())]
        for tensor in (*held, *scope.outputs):
            if isinstance(tensor, gs.Constant) and id(tensor) not in seen:
                seen.add(id(tensor))
                yield tensor


def _mapped(tensor: TensorProto, folder: Path) -> Any:
    where = {entry.key: entry.value for entry in tensor.external_data}
    path, offset, count = folder / where["location"], int(where.get("offset", 0)), math.prod(tensor.dims)
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    size = (count + 1) // 2 if tensor.data_type in _PACKED else count * dtype.itemsize
    if Path(where["location"]).is_absolute() or ".." in Path(where["location"]).parts:
        raise StepError(f"the weight {tensor.name!r} names {where['location']}, outside the model's folder")
    if not path.is_file():
        raise StepError(
            f"the graph keeps its weights in {path}, which is missing: copy it beside the ONNX file"
        )
    if path.stat().st_size < offset + size:
        raise StepError(f"{path} is truncated: {tensor.name!r} ends at byte {offset + size:,}, past its end")
    data = np.asarray(np.memmap(path, np.uint8, "r", offset, (size,))) if size else np.zeros(0, np.uint8)
    if tensor.data_type in _PACKED:
        return numpy_helper.to_array(
            helper.make_tensor("", tensor.data_type, tensor.dims, data.tobytes(), raw=True)
        )
    return data.view(dtype).reshape(tuple(tensor.dims))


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
                stub = TensorProto(dims=constant.shape, data_type=element_type(constant.dtype))
                _locate(stub, location=len(large))
                constant.values = LazyValues(stub)
                large.append(constant)
            elif isinstance(constant._values, np.ndarray):  # graphsurgeon would not pack 4-bit values
                constant.values = LazyValues(numpy_helper.from_array(constant.values))
        return gs.export_onnx(graph, do_type_check=False), large
    finally:
        for constant, values in zip(every, originals, strict=True):
            constant.values = values


def element_type(dtype: Any) -> int:
    """ONNX's number for a graphsurgeon type, which is either that number or a numpy type."""
    return dtype if isinstance(dtype, int) else helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def write(graph: gs.Graph, path: Path) -> Path:
    """Write `graph` to `path`; the same graph gives the same bytes.

    A side file is named by its content, so the pair can be published under any name, and replaced safely.
    """
    model, large = skeleton(graph)
    stubs = [(t, large[int(t.external_data[0].value)]) for t in _tensors(model.graph) if t.external_data]
    if sum(constant._values.nbytes for constant in large) <= INLINE_BYTES:
        for stub, constant in stubs:
            stub.ClearField("external_data")
            stub.ClearField("data_location")
            stub.raw_data = bytes(_raw(constant))
    else:
        _write_side_file(stubs, path.parent)
    path.write_bytes(model.SerializeToString(deterministic=True))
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
    if element_type(values.dtype) in _PACKED:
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
