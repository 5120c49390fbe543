"""Remove uint8 from the inside of a graph.

TensorRT has uint8 only for inputs and outputs, and casts it only to and from floats. So each node is given floats that
hold the same numbers, and its result is cast back to uint8. The next node looks through that Cast, which is then dead
unless it makes an output.
"""

from collections.abc import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from enginebuild.graphs import nodes
from enginebuild.surgery import definitions, structure
from enginebuild.surgery.rewrite import Rewrite
from enginebuild.surgery.writer import NodeWriter

UINT8 = Rewrite("uint8", "uint8 tensors inside the graph are held as floats with the same values")

_INTEGER_ARITHMETIC = {"Add", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor", "Div", "Mod", "Mul", "Sub"}
"""Operators that floats can't stand in for. They are computed in int32, and the result wraps around at 256."""

_LEFT_ALONE = {"Cast", "ConvInteger", "DequantizeLinear", "Loop", "MatMulInteger", "QuantizeLinear", "Scan"}
"""Operators that the general rule below skips. All but Scan have rules of their own."""

_ONLY_ON_BYTES = {"Pack", "Unpack"}
"""Operators that take no other type. They are replaced by ONNX's definitions of them."""

_CASTABLE = ("float32", "float16")
"""The types that TensorRT casts uint8 to and from."""


def from_floats(write: NodeWriter, floats: gs.Tensor) -> gs.Tensor:
    """Cast floats that are whole numbers from 0 to 255 to uint8."""
    floats.holds_uint8_values = True  # our own mark on the tensor, for `_to_floats`
    return write.cast(floats, np.uint8)


def _to_floats(write: NodeWriter, tensor: gs.Tensor) -> gs.Tensor:
    """The values of a uint8 tensor as floats. If a Cast made the tensor, they come from that Cast's input."""
    values = nodes.value(tensor)
    if values is not None:
        return write.constant(values.astype(np.float32))
    cast_node = nodes.producer(tensor, "Cast")
    if cast_node is None:
        return write.cast(tensor, np.float32)
    source = cast_node.inputs[0]
    if getattr(source, "holds_uint8_values", False):
        return source
    return _wrap_around(write, source)


def _wrap_around(write: NodeWriter, tensor: gs.Tensor) -> gs.Tensor:
    """What casting to uint8 would give, as float32: the whole part, modulo 256."""
    whole = tensor if nodes.type_name(tensor) == "int64" else write.cast(tensor, np.int32)
    return write.cast(write("Mod", whole, 256), np.float32)


def _is_uint8(tensor: gs.Tensor) -> bool:
    return nodes.type_name(tensor) == "uint8" and not nodes.is_sequence(tensor)


def _is_graph_input(tensor: gs.Tensor) -> bool:
    return not tensor.inputs and not isinstance(tensor, gs.Constant)


def _float_inputs(write: NodeWriter, node: gs.Node) -> list[gs.Tensor]:
    """The node's inputs, with floats in place of the uint8 ones."""
    return [_to_floats(write, tensor) if _is_uint8(tensor) else tensor for tensor in node.inputs]


def _uint8_outputs(write: NodeWriter, node: gs.Node, results: list[gs.Tensor]) -> list[gs.Tensor]:
    """The results, cast back to uint8 where the node's own outputs have that type."""
    pairs = zip(node.outputs, results, strict=True)
    return [from_floats(write, result) if _is_uint8(output) else result for output, result in pairs]


def _is_unsupported_cast(node: gs.Node) -> bool:
    """Whether a Cast is between uint8 and a type that TensorRT can't cast it to, or reads uint8 that can be avoided."""
    source = node.inputs[0]
    result = node.outputs[0]
    if not _is_uint8(source):
        return _is_uint8(result) and nodes.type_name(source) not in _CASTABLE
    needs_uint8 = _is_graph_input(source) or any(producer.op != "Cast" for producer in source.inputs)
    return not needs_uint8 or nodes.type_name(result) not in _CASTABLE


@UINT8.rule("Cast", where=_is_unsupported_cast, late=True)
def cast(node: gs.Node, write: NodeWriter) -> gs.Tensor:
    source = node.inputs[0]
    result = node.outputs[0]
    floats = _to_floats(write, source) if _is_uint8(source) else _wrap_around(write, source)
    if _is_uint8(result):
        return from_floats(write, floats)
    return write.cast(floats, nodes.dtype(result))


def _is_between_bytes(node: gs.Node) -> bool:
    return {nodes.type_name(node.inputs[0]), nodes.type_name(node.outputs[0])} == {"int8", "uint8"}


@UINT8.rule("BitCast", where=_is_between_bytes, late=True)
def bit_cast(node: gs.Node, write: NodeWriter) -> gs.Tensor:
    source = node.inputs[0]
    if not _is_uint8(source):
        return from_floats(write, _wrap_around(write, source))
    floats = _to_floats(write, source)
    return write.cast(write("Where", write("Greater", floats, 127), write("Sub", floats, 256), floats), np.int8)


def _computes_on_uint8(node: gs.Node) -> bool:
    if node.op == "ConstantOfShape":
        return _is_uint8(node.outputs[0])
    if node.domain or node.op in _LEFT_ALONE:
        return False
    return any(_is_uint8(tensor) for tensor in node.inputs)


@UINT8.rule(where=_computes_on_uint8, late=True)
def compute_in_floats(node: gs.Node, write: NodeWriter) -> Sequence[gs.Tensor | None]:
    """The general rule, for any operator."""
    if node.op in _ONLY_ON_BYTES:
        return definitions.inline(node, write)
    inputs = _float_inputs(write, node)
    if node.op == "ConstantOfShape":
        results = write.copy_of(node, inputs, value=_to_floats(write, node.attrs["value"]))
    elif node.op == "BitShift":
        results = [_bit_shift(write, inputs[0], inputs[1], node.attrs["direction"])]
    elif node.op in _INTEGER_ARITHMETIC:
        integers = [write.cast(tensor, np.int32) for tensor in inputs]
        results = [_wrap_around(write, write.copy_of(node, integers)[0])]
    else:
        results = write.copy_of(node, inputs)
    if node.op == "Resize" and node.attrs.get("mode", "nearest") != "nearest":
        # Interpolation makes fractions, and can overshoot.
        results = [write("Floor", write("Clip", results[0], 0, 255))]
    return _uint8_outputs(write, node, results)


def _bit_shift(write: NodeWriter, x: gs.Tensor, bits: gs.Tensor, direction: str) -> gs.Tensor:
    """A shift of floats that hold uint8 values, as a product or a quotient by a power of 2."""
    factor = write("Round", write("Pow", 2, bits))
    op = "Mul" if direction == "LEFT" else "Div"
    shifted = write(op, write.cast(x, np.int32), write.cast(factor, np.int32))
    return _wrap_around(write, shifted)


def _captured_uint8_inputs(node: gs.Node) -> list[gs.Tensor]:
    """The graph's uint8 inputs that the node's subgraphs read. For other uint8 tensors they read floats already."""
    return [tensor for tensor in structure.captured(node) if _is_uint8(tensor) and _is_graph_input(tensor)]


def _passes_uint8_to_or_from_subgraph(node: gs.Node) -> bool:
    return bool(_captured_uint8_inputs(node)) or any(_is_uint8(tensor) for tensor in node.outputs)


@UINT8.rule("If", "Loop", where=_passes_uint8_to_or_from_subgraph, late=True)
def control_flow(node: gs.Node, write: NodeWriter) -> list[gs.Tensor]:
    """Make only floats cross the edge of a subgraph."""
    # A captured input is cast to floats and back out here. The nodes inside then look through the second Cast.
    replacements = {}
    for tensor in _captured_uint8_inputs(node):
        replacements[id(tensor)] = from_floats(write, _to_floats(write, tensor))

    keys = ["body"] if node.op == "Loop" else ["then_branch", "else_branch"]
    subgraphs = {}
    for key in keys:
        subgraphs[key] = structure.clone(node.attrs[key], write.names, dict(replacements))
        _take_and_return_floats(subgraphs[key], NodeWriter(node.name, write.names, write.opset))
    results = write.copy_of(node, _float_inputs(write, node), **subgraphs)
    return _uint8_outputs(write, node, results)


def _take_and_return_floats(subgraph: gs.Graph, write: NodeWriter) -> None:
    """Change a subgraph's uint8 inputs and outputs to float32, with Casts inside it. `write` must be a new writer."""
    for index, tensor in enumerate(subgraph.inputs):
        if _is_uint8(tensor):
            float_input = gs.Variable(write.names.fresh(tensor.name), np.dtype(np.float32), tensor.shape)
            subgraph.inputs[index] = float_input
            cast_node = from_floats(write, float_input).inputs[0]
            cast_node.outputs = [tensor]
    subgraph.outputs = [write.cast(tensor, np.float32) if _is_uint8(tensor) else tensor for tensor in subgraph.outputs]
    subgraph.nodes += write.new_nodes
    structure.tidy(subgraph)
