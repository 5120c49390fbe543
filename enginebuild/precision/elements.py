"""ONNX's element types, and which inputs and outputs of a node change when it computes in another float type.

Throughout this package, an `element` is ONNX's number for a type, such as TensorProto.FLOAT16.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from enginebuild.common.precisions import FloatType
from enginebuild.graphs import nodes

FP32 = TensorProto.FLOAT
FP16 = TensorProto.FLOAT16
BF16 = TensorProto.BFLOAT16

FLOATS: dict[int, FloatType] = {FP32: "fp32", FP16: "fp16", BF16: "bf16"}
"""The float types that a node can be made to compute in, and their names."""

BY_NAME = {name: element for element, name in FLOATS.items()}
"""The element type for each name in FLOATS."""

TRT_DOMAIN = "trt"
DYNAMIC_QUANTISE = "TRT_FP4DynamicQuantize"
"""TensorRT's own operator that quantises an activation in blocks. Its first input may have any float type."""

DATA_MOVERS = frozenset(
    {"Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Pad"}
    | {"Reshape", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Trilu", "Unsqueeze", "Where"}
)
"""Operators that do no arithmetic: their outputs hold only values from their inputs."""


class Retypable(NamedTuple):
    """The indexes of those inputs and outputs of a node that have the float type that the node computes in."""

    inputs: list[int]
    outputs: list[int]


class _Allowed(NamedTuple):
    """For each formal input and output of an operator, whether ONNX allows it to have a given type."""

    inputs: list[bool]
    outputs: list[bool]


def of(tensor: gs.Tensor) -> int:
    """ONNX's number for the tensor's type. It is 0 if the type is unknown."""
    return 0 if tensor.dtype is None else nodes.element_type(tensor.dtype)


def is_float(tensor: gs.Tensor) -> bool:
    """Whether the tensor's type is one of FLOATS."""
    return of(tensor) in FLOATS


def cast_node(source: gs.Tensor, target: gs.Variable) -> gs.Node:
    """A node that casts `source` to the type of `target`, and writes `target`."""
    return gs.Node("Cast", f"{target.name}/Cast{of(target)}", {"to": of(target)}, [source], [target])


def variable_like(tensor: gs.Tensor, suffix: str, element: int) -> gs.Variable:
    """A new tensor of type `element`, with the shape of `tensor` and a name made from its name."""
    return gs.Variable(f"{tensor.name}/{suffix}", nodes.numpy_type(element), tensor.shape)


def retypable(node: gs.Node, opset: int, element: int) -> Retypable | None:
    """The inputs and outputs that change type if `node` computes in `element`. None if the node can't."""
    if (node.domain, node.op) == (TRT_DOMAIN, DYNAMIC_QUANTISE):
        return Retypable([0], [])
    if node.domain not in (None, "", "ai.onnx") or any(node.subgraphs()):
        return None
    allowed = _allowed(node.op, opset, element)
    if allowed is None:
        return None
    if any(tensor.name and not of(tensor) for tensor in (*node.inputs, *node.outputs)):  # a type is unknown
        return None
    inputs = _float_indexes(node.inputs, allowed.inputs)
    outputs = _float_indexes(node.outputs, allowed.outputs)
    if node.op == "LayerNormalization":  # its other outputs are statistics, which have the type of `stash_type`
        outputs = outputs[:1]
    if node.op == "Resize":  # its region of interest is coordinates
        inputs = inputs[:1]
    if not inputs and not outputs:
        return None
    return Retypable(inputs, outputs)


def float_nodes(graph: gs.Graph) -> list[str]:
    """The names of the nodes whose float type can be chosen, in the order that they run."""
    return [node.name for _, node in nodes.walk(graph) if retypable(node, graph.opset, FP32) is not None]


def _float_indexes(tensors: Sequence[gs.Tensor], allowed: list[bool]) -> list[int]:
    last_formal = len(allowed) - 1  # if it is variadic, it stands for all later tensors
    return [index for index, tensor in enumerate(tensors) if is_float(tensor) and allowed[min(index, last_formal)]]


@cache
def _allowed(op: str, opset: int, element: int) -> _Allowed | None:
    """Where an operator may have the type `element`. None for an operator that is never retyped."""
    if op == "Constant" or "Sequence" in op or "Optional" in op:
        return None
    schema = nodes.schema(op, opset)
    if schema is None:
        return None
    type_name = f"tensor({TensorProto.DataType.Name(element).lower()})"
    return _Allowed(
        inputs=[type_name in formal.types for formal in schema.inputs],
        outputs=[type_name in formal.types for formal in schema.outputs],
    )


def set_type_attributes(node: gs.Node, element: int) -> None:
    """Set to `element` each attribute of the node that states the type of a float output."""
    if node.op == "ConstantOfShape":
        fill = nodes.value(node.attrs["value"]) if "value" in node.attrs else np.zeros(1)
        node.attrs["value"] = gs.Constant("value", fill.astype(nodes.numpy_type(element)))
    if node.op.startswith("Random"):
        node.attrs["dtype"] = element
    for key in ("to", "dtype", "output_dtype", "output_datatype"):
        if node.attrs.get(key) in FLOATS:
            node.attrs[key] = element
