"""Hold the integers that TensorRT can't compute with in int32 or int64.

A rule takes its inputs with `held`, and returns its result with `restored`, which casts it to the type that the graph
expects. The next rule looks through that Cast, which is then dead. uint64 is held as the int64 with the same bits.
"""

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from enginebuild.graphs import nodes
from enginebuild.surgery.writer import NodeWriter

ABSENT_TYPES = ("int16", "uint16", "uint32", "uint64")
"""TensorRT has no tensors of these types."""


def holder(dtype: Any) -> np.dtype[Any]:
    """The type that holds integers of this one."""
    return np.dtype(np.int32 if np.can_cast(dtype, np.int32) else np.int64)


def held(write: NodeWriter, tensor: gs.Tensor) -> gs.Tensor:
    """The values of an integer or bool tensor, in its `holder`."""
    dtype = nodes.dtype(tensor)
    values = nodes.value(tensor)
    if values is not None:
        return write.constant(values.astype(holder(dtype)))
    cast = nodes.producer(tensor, "Cast")
    if cast is None or dtype.name not in ABSENT_TYPES:
        return write.cast(tensor, holder(dtype))
    source = cast.inputs[0]
    if getattr(source, "holds_type", None) == dtype.name:
        return source
    if nodes.type_name(source) in ABSENT_TYPES:
        source = held(write, source)
    if nodes.type_name(source) != "int32" or dtype.name == "uint32":
        source = write.cast(source, np.int64)
    return write.cast(wrapped(write, source, dtype), holder(dtype))


def restored(write: NodeWriter, tensor: gs.Tensor, dtype: Any) -> gs.Tensor:
    """Cast held values, which must be in the range of `dtype`, to that type."""
    tensor.holds_type = np.dtype(dtype).name  # our own mark on the tensor, for `held`
    return write.cast(tensor, dtype)


def wrapped(write: NodeWriter, tensor: gs.Tensor, dtype: Any) -> gs.Tensor:
    """The values of an int32 or int64 tensor, wrapped around into the range of `dtype`, as an overflow would."""
    limits = np.iinfo(dtype)
    if limits.bits >= np.iinfo(nodes.dtype(tensor)).bits:
        return tensor
    period = 2**limits.bits
    values = remainder(write, tensor, period)
    values = write("Where", write("Less", values, limits.min), write("Add", values, period), values)
    if limits.min == 0:
        return values
    return write("Where", write("Greater", values, limits.max), write("Sub", values, period), values)


def remainder(write: NodeWriter, tensor: gs.Tensor, divisor: int) -> gs.Tensor:
    """It has the sign of `tensor`. Unlike Mod's, it does not depend on how a parser rounds a quotient down."""
    return write("Sub", tensor, write("Mul", write("Div", tensor, divisor), divisor))
