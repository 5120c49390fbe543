"""Compute in int32 or int64 what TensorRT won't in another integer type, or in bool.

It lacks some types altogether, and torch's exporter does every shift in those. It takes an int8 constant only as a
quantised weight, and it neither orders nor reduces bools.
"""

import numpy as np
import onnx_graphsurgeon as gs

from enginebuild.graphs import nodes
from enginebuild.surgery.families import bits
from enginebuild.surgery.held_integers import ABSENT_TYPES, held, restored, wrapped
from enginebuild.surgery.rewrite import Rewrite
from enginebuild.surgery.writer import NodeWriter

TYPES = Rewrite("integer_types", "other integers and bools are computed in int32 or int64", when="refused", opset=12)

_MOVES = {
    *("Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Pad", "Reshape", "ScatterElements"),
    *("ScatterND", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Trilu", "Unsqueeze", "Where"),
}
_SAME_BITS = {"BitwiseAnd", "BitwiseOr", "BitwiseXor", "Equal", "Shape", "Size"}
_WRAPPING = {"Add", "BitwiseNot", "CumSum", "Mul", "ReduceProd", "ReduceSum", "Sub"}
_SIGN_BLIND = _MOVES | _SAME_BITS | _WRAPPING | {"BitShift"}
"""The operators for which uint64 can be held as the int64 with the same bits."""

_ORDERING = {
    *("ArgMax", "ArgMin", "Clip", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Min", "ReduceMax"),
    *("ReduceMin", "TopK"),
}
_OVERFLOWING = _WRAPPING | {"Abs", "Div", "Neg"}
_OPERATORS = _SIGN_BLIND | _ORDERING | _OVERFLOWING | {"Mod", "Sign"}

_HELD_TYPES = (*ABSENT_TYPES, "int8")


def _has_refused_type(node: gs.Node) -> bool:
    types = {nodes.type_name(tensor) for tensor in node.inputs}
    if "uint64" in types:
        return node.op in _SIGN_BLIND
    has_int8_constant = any(isinstance(each, gs.Constant) and nodes.type_name(each) == "int8" for each in node.inputs)
    return has_int8_constant or _has_absent_type(node)


def _in_held_types(node: gs.Node, write: NodeWriter, types: tuple[str, ...]) -> list[gs.Tensor]:
    """A copy of the node, which is given its inputs of these types in their holders."""
    inputs = [held(write, tensor) if nodes.type_name(tensor) in types else tensor for tensor in node.inputs]
    results = []
    for old, new in zip(node.outputs, write.copy_of(node, inputs), strict=True):
        if nodes.type_name(old) in types:
            in_range = wrapped(write, new, nodes.dtype(old)) if node.op in _OVERFLOWING else new
            new = restored(write, in_range, nodes.dtype(old))
        results.append(new)
    return results


@TYPES.rule(*_OPERATORS, where=_has_refused_type, refused_as=("Cast", "Constant"))
def compute_in_holder(node: gs.Node, write: NodeWriter) -> gs.Tensor | list[gs.Tensor]:
    if node.op == "BitShift":  # what it computes depends on its type's width
        return bits.bit_shift.apply(node, write)
    return _in_held_types(node, write, _HELD_TYPES)


def _casts_from_absent_type(node: gs.Node) -> bool:
    source = nodes.type_name(node.inputs[0])
    if source == "uint64" and nodes.type_name(node.outputs[0]) in nodes.FLOATS:
        return False
    return source in ABSENT_TYPES and nodes.producer(node.inputs[0], "Cast") is not None


@TYPES.rule("Cast", where=_casts_from_absent_type, refused_as=("Cast", "Constant"))
def cast(node: gs.Node, write: NodeWriter) -> gs.Tensor:
    values = held(write, node.inputs[0])
    dtype = nodes.dtype(node.outputs[0])
    if dtype == np.int8:  # TensorRT's own cast to int8 saturates
        values = wrapped(write, values, dtype)
    return write.cast(values, dtype)


def _has_absent_type(node: gs.Node) -> bool:
    return any(nodes.type_name(tensor) in ABSENT_TYPES for tensor in node.inputs)


@TYPES.rule("CastLike", where=_has_absent_type, refused_as=("Cast", "Constant"))
def cast_like(node: gs.Node, write: NodeWriter) -> gs.Tensor:
    return write.cast(node.inputs[0], nodes.dtype(node.inputs[1]))


@TYPES.rule(*_ORDERING, where=lambda node: nodes.type_name(node.inputs[0]) in ("bool", "int8"))
def order_small_type(node: gs.Node, write: NodeWriter) -> list[gs.Tensor]:
    return _in_held_types(node, write, (nodes.type_name(node.inputs[0]),))
