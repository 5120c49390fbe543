"""Check the parameters of Q/DQ nodes. TensorRT meets these faults with an assertion, or not at all."""

import math

import numpy as np
import onnx_graphsurgeon as gs

from enginebuild.errors import StepError
from enginebuild.graphs import nodes
from enginebuild.surgery.findings import Finding, render

_AGAIN = "Quantise the model again, or start from the float model and ask for `precisions: [int8]`."


def check(node: gs.Node) -> None:
    """Raise if this is a Q or DQ node with unusable parameters."""
    if nodes.kind(node) in nodes.QDQ:
        finding = _values(node) or _zero_point(node) or _count(node)
        if finding:
            raise StepError(render([finding]))


def _values(node: gs.Node) -> Finding | None:
    if nodes.type_name(node.inputs[1]).startswith(("int", "uint")):
        return Finding(node, f"Its scale is {nodes.type_name(node.inputs[1])}, not a float.", _AGAIN)
    if (scale := nodes.value(node.inputs[1])) is None:
        return None
    scale = scale.astype(np.float32).ravel()
    # Blocked weights are often stored with signed scales, and with zero for a block of zeros.
    blocked = node.attrs.get("block_size") and node.op == "DequantizeLinear"
    bad = np.flatnonzero(~np.isfinite(scale) if blocked else ~(np.isfinite(scale) & (scale > 0)))
    if not bad.size:
        return None
    where = f" for channel {bad[0]} ({bad.size} of {scale.size} are bad)" if scale.size > 1 else ""
    return Finding(
        node,
        f"Its scale is {scale[bad[0]]:g}{where}, but scales must be positive and finite. "
        "Calibration saw only zeros there, or NaN or inf.",
        _AGAIN,
    )


def _zero_point(node: gs.Node) -> Finding | None:
    data, scale, zero = nodes.padded(node, 3)
    if zero is None:
        return None
    stored, offset = nodes.type_name(data), nodes.type_name(zero)
    if offset in nodes.FLOATS:
        return Finding(node, f"Its zero point is {offset}, but it must have the quantised type.", _AGAIN)
    if node.op == "DequantizeLinear" and "?" not in (stored, offset) and stored != offset:
        return Finding(node, f"It reads {stored}, but its zero point is {offset}.", _AGAIN)
    if nodes.is_static(scale.shape) and nodes.is_static(zero.shape):
        scales, zeros = math.prod(scale.shape), math.prod(zero.shape)
        if scales != zeros:
            return Finding(node, f"It has {scales} scales but {zeros} zero points.", _AGAIN)
    return None


def _count(node: gs.Node) -> Finding | None:
    shape, scale, axis = node.inputs[0].shape, node.inputs[1], node.attrs.get("axis", 1)
    if shape is None or nodes.rank(scale) != 1 or node.attrs.get("block_size"):
        return None
    count, inside = scale.shape[0], -len(shape) <= axis < len(shape)
    if count == 1 or not isinstance(count, int):
        return None
    if inside and (shape[axis] == count or not isinstance(shape[axis], int)):
        return None
    cause = f"It has {count} scales for axis {axis}, "
    cause += f"whose size is {shape[axis]}." if inside else f"but its input has {len(shape)} dimensions."
    fitting = [index for index, size in enumerate(shape) if size == count]
    if "ConvTranspose" in _users(node):
        cause += " A ConvTranspose kernel has its output channels on axis 1; a Conv's has them on axis 0."
        fitting.sort(key=lambda index: index != 1)
    if not fitting:
        return Finding(node, cause, _AGAIN)
    return Finding(
        node,
        cause,
        f"Axis {fitting[0]} has size {count}: quantise with axis={fitting[0]}, "
        "or set `axis` on the Q and the DQ node in a `graph.surgery` function.",
    )


def _users(node: gs.Node) -> set[str]:
    readers = node.outputs[0].outputs
    return {op for r in readers for op in (_users(r) if r.op == "DequantizeLinear" else [r.op])}
