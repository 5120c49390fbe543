"""Keep in fp32 the 16-bit nodes that a parser refused: the remedy where no rule applies.

A parser refuses a 16-bit node because it has no layer for that type, or because it mixes in a float32 constant of its
own. It makes such constants for float attributes (Gemm's alpha) and for inputs that are left out (a GRU's first state).

It also stops at the first such node. Widening only that one would take a build for each node, and widening its whole
operator would put every Gemm in fp32 for the sake of one. So the nodes that are alike in those respects go with it.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from enginebuild.graphs import nodes
from enginebuild.surgery.rewrite import Rewrite, Rule
from enginebuild.surgery.writer import NodeWriter

WIDEN = Rewrite("refused_16_bit", "a 16-bit node that the parser refuses is kept in fp32", when="refused")

_NARROW_TYPES = ("float16", "bfloat16")
_NARROW_ELEMENTS = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)

_TYPE_ATTRIBUTES = ("dtype", "output_datatype")
"""The attributes in which a node names the type of its output."""

_NEVER_WIDENED = ("Cast", "CastLike", "Constant", *nodes.QDQ)
"""Operators whose work is to give a type. Widening one would only put another Cast beside it."""


class _Form(NamedTuple):
    """What may make a parser refuse a node in 16 bits, and not in 32."""

    op: str
    types: set[str]
    """The 16-bit types among its inputs and outputs."""
    implied_constants: set[str]
    """The names of its float attributes that are not at their defaults, and of the inputs that it leaves out."""

    def covers(self, other: "_Form") -> bool:
        """Whether a parser that refuses this form is likely to refuse `other` too."""
        return self.op == other.op and self.types <= other.types and self.implied_constants <= other.implied_constants


def candidates(graph: gs.Graph, refused_nodes: Collection[str]) -> list[str]:
    """The names of a typed graph's refused 16-bit nodes and of those like them, in the order that they run."""
    forms = {}
    for _, node in nodes.walk(graph):
        if form := _form(node, graph.opset):
            forms[node.name] = form
    refused_forms = [form for name, form in forms.items() if name in refused_nodes]
    return [name for name, form in forms.items() if any(refused.covers(form) for refused in refused_forms)]


def rule(names: Collection[str]) -> Rule:
    """The rule that widens these nodes. They keep their names."""
    return WIDEN.rule(where=lambda node: node.name in names and bool(_narrow_types(node)))(_widen)


def _narrow_types(node: gs.Node) -> set[str]:
    return {nodes.type_name(tensor) for tensor in (*node.inputs, *node.outputs)} & set(_NARROW_TYPES)


def _form(node: gs.Node, opset: int) -> _Form | None:
    """None for a node that has nothing to widen, or can't be widened: a plugin, or one with a subgraph."""
    schema = nodes.schema(nodes.kind(node), opset)
    types = _narrow_types(node)
    if schema is None or not types or node.op in _NEVER_WIDENED or any(node.subgraphs()):
        return None
    tensors = nodes.present([*node.inputs, *node.outputs])
    if any(tensor.dtype is None or nodes.is_sequence(tensor) for tensor in tensors):
        return None

    implied = {formal.name for index, formal in enumerate(schema.inputs) if nodes.given(node, index) is None}
    for name, attribute in schema.attributes.items():
        value = node.attrs.get(name)
        if isinstance(value, float) and value != attribute.default_value.f:
            implied.add(name)
    return _Form(node.op, types, implied)


def _widen(node: gs.Node, write: NodeWriter) -> list[gs.Tensor]:
    """A copy of the node in fp32, between casts from and to the types that it had."""
    attrs: dict[str, object] = {}
    for key, value in node.attrs.items():
        if key in _TYPE_ATTRIBUTES and value in _NARROW_ELEMENTS:
            attrs[key] = onnx.TensorProto.FLOAT
        elif isinstance(value, gs.Constant):
            attrs[key] = _in_float32(value, write)
    inputs = [_in_float32(tensor, write) for tensor in node.inputs]
    outputs = write.copy_of(node, inputs, len(node.outputs), **attrs)

    results = []
    for old, new in zip(node.outputs, outputs, strict=True):
        is_narrow = nodes.type_name(old) in _NARROW_TYPES
        results.append(write.cast(new, nodes.dtype(old)) if is_narrow else new)
    return results


def _in_float32(tensor: gs.Tensor, write: NodeWriter) -> gs.Tensor:
    """A 16-bit tensor in float32, or any other as it is. A constant stays one, since a parser may insist on that."""
    if nodes.type_name(tensor) not in _NARROW_TYPES:
        return tensor
    if isinstance(tensor, gs.Constant):
        return write.constant(nodes.value(tensor).astype(np.float32))
    return write.cast(tensor, np.float32)
