"""Type one node at a time, so that typing, folding and rewriting can share one walk over the graph.

Whole-graph inference would have to start again after each fold, and can't say which node is at fault.
"""

import math
import re
from collections.abc import Sequence
from typing import Any

import onnx
import onnx_graphsurgeon as gs
from onnx import helper, numpy_helper
from onnx_graphsurgeon.exporters.onnx_exporter import OnnxExporter

from enginebuild.graphs import nodes
from enginebuild.surgery import symbols

_SMALL = 64
"""Constants that decide a shape (axes, pads, scales) have at most this many elements."""


def infer(node: gs.Node, opset: int, known: symbols.Known) -> str | None:
    """Give the node's outputs their types and shapes. Returns what is wrong with the node, if anything."""
    if any(node.subgraphs()):
        _leave(node)
        return None
    schema, inputs = nodes.schema(nodes.kind(node), opset), [t for t in node.inputs if t.name]
    if schema is None or any(nodes.dtype(tensor) is None for tensor in inputs):
        return None
    data = {
        tensor.name: numpy_helper.from_array(tensor.values)
        for tensor in inputs
        if isinstance(tensor, gs.Constant) and math.prod(tensor.shape) <= _SMALL
    }
    try:
        found = onnx.shape_inference.infer_node_outputs(
            schema,
            OnnxExporter.export_node(node),
            {tensor.name: type_proto(tensor) for tensor in inputs},
            data,
            opset_imports=[helper.make_opsetid("", opset)],
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        return re.sub(r"\[\w+Error\] ?", "", str(error)).strip()
    for tensor in node.outputs:
        if tensor.name in found:
            _assign(tensor, found[tensor.name])
    if (shape := symbols.output_shape(node, known)) is not None:
        node.outputs[0].shape = shape
    return _miscounted(node)


def type_proto(tensor: gs.Tensor) -> onnx.TypeProto:
    proto = helper.make_tensor_type_proto(nodes.element_type(tensor.dtype), tensor.shape)
    return helper.make_sequence_type_proto(proto) if nodes.is_sequence(tensor) else proto


def _assign(tensor: gs.Variable, proto: onnx.TypeProto) -> None:
    if proto.HasField("sequence_type"):
        tensor.type, tensor.shape, proto = nodes.SEQUENCE, None, proto.sequence_type.elem_type
    found = proto.tensor_type
    if found.elem_type:
        tensor.dtype = nodes.numpy_type(found.elem_type)
    if found.HasField("shape"):
        tensor.shape = [_dim(dim) for dim in found.shape.dim]


def _dim(dim: onnx.TensorShapeProto.Dimension) -> symbols.Dim:
    if dim.HasField("dim_value"):
        return dim.dim_value
    return None if dim.dim_param.startswith("unk__") else dim.dim_param or None


def _miscounted(node: gs.Node) -> str | None:
    if node.op != "Reshape":
        return None
    before, after = node.inputs[0].shape, node.outputs[0].shape
    if nodes.is_static(before) and nodes.is_static(after) and math.prod(before) != math.prod(after):
        return f"{math.prod(before)} elements can't be reshaped to {nodes.shape_text(after)}"
    return None


def enter(node: gs.Node) -> None:
    """Type the values that a Loop hands to its body. Their sizes may change from one trip to the next."""
    if nodes.kind(node) == "Loop":
        for start, inner in zip(node.inputs[2:], node.attrs["body"].inputs[2:], strict=True):
            _like(inner, start, None if start.shape is None else [None] * len(start.shape))


def _leave(node: gs.Node) -> None:
    if nodes.kind(node) == "If":
        branches = node.attrs["then_branch"].outputs, node.attrs["else_branch"].outputs
        for output, first, second in zip(node.outputs, *branches, strict=True):
            _like(output, first, _either(first.shape, second.shape))
    elif nodes.kind(node) == "Loop":
        starts, results = node.inputs[2:], node.attrs["body"].outputs[1:]
        for index, (output, result) in enumerate(zip(node.outputs, results, strict=False)):
            if index < len(starts):
                _like(output, result, _either(starts[index].shape, result.shape))
            else:
                _like(output, result, None if result.shape is None else [None, *result.shape])
    elif nodes.kind(node) == "Scan":
        for output, result in zip(node.outputs, node.attrs["body"].outputs, strict=False):
            _like(output, result, output.shape)


def _like(tensor: gs.Variable, model: gs.Tensor, shape: Any) -> None:
    if model.dtype is not None:
        tensor.dtype = nodes.dtype(model)
    tensor.shape, tensor.type = shape, getattr(model, "type", "tensor_type")


def _either(first: Sequence[Any] | None, second: Sequence[Any] | None) -> list[Any] | None:
    if first is None or second is None or len(first) != len(second):
        return None
    return [a if a == b else None for a, b in zip(first, second, strict=True)]


def forget(graph: gs.Graph) -> None:
    """Keep only the types and ranks that a file declares for its inner tensors: sizes there go stale."""
    inner = [t for body in graph.subgraphs(recursive=True) for t in body.inputs if t.shape != [1]]
    for tensor in (*inner, *(t for node in nodes.every(graph) for t in node.outputs)):
        tensor.dtype = nodes.dtype(tensor)
        tensor.shape = tensor.shape and [None] * len(tensor.shape)
