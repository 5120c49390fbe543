"""What every pass needs to know of a graph: its nodes in order, and which of their ends are floats."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from numpy.typing import NDArray
from onnx import TensorProto, helper
from onnx_graphsurgeon.ir.tensor import LazyValues

from enginebuild.graphs import files, typing

FP32, FP16, BF16 = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16
FLOATS: dict[int, str] = {FP32: "fp32", FP16: "fp16", BF16: "bf16"}
QDQ = ("QuantizeLinear", "DequantizeLinear")
MOVES = frozenset(
    {"Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Pad"}
    | {"Reshape", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Trilu", "Unsqueeze", "Where"}
)
"""Operators whose outputs are just some of their inputs' values."""


def walk(graph: gs.Graph) -> Iterator[tuple[gs.Graph, gs.Node]]:
    """Every node with the graph that holds it, each after all that it reads."""
    for node in list(graph.nodes):
        for subgraph in node.subgraphs():
            yield from walk(subgraph)
        yield graph, node


def normalise(graph: gs.Graph) -> None:
    """Sort and type `graph`, turn Constant nodes into weights, and give each node a name of its own."""
    typing.infer(graph)
    taken = set()
    for index, (scope, node) in enumerate(walk(graph)):
        if not node.name or node.name in taken:
            node.name = f"{node.name or node.op}_{index}"
        taken.add(node.name)
        if node.op == "Constant" and (values := _held(node)) is not None and node.outputs[0] not in scope.outputs:
            tensor = node.outputs.pop()
            tensor.to_constant(values)
            tensor._export_dtype = None  # graphsurgeon forgets to set it
    for scope in (graph, *graph.subgraphs(recursive=True)):
        scope.nodes = [node for node in scope.nodes if node.outputs]


def _held(node: gs.Node) -> Any:
    ((key, value),) = node.attrs.items()
    if key.startswith("value_float"):
        return np.array(value, np.float32)
    return value._values if key == "value" else None


def kind(tensor: gs.Tensor) -> int:
    """ONNX's number for the tensor's type; 0 if that is unknown."""
    return 0 if tensor.dtype is None else files.element_type(tensor.dtype)


def numpy_type(element: int) -> np.dtype[Any]:
    return helper.tensor_dtype_to_np_dtype(element)


def values(constant: gs.Constant) -> NDArray[Any]:
    """A constant's values, with one copy fewer than `.values` makes."""
    if type(constant._values) is LazyValues:
        constant.values = onnx.numpy_helper.to_array(constant._values.tensor)
    return np.asarray(constant.values)


def cast(source: gs.Tensor, target: gs.Variable) -> gs.Node:
    """A node that casts `source` to the type of `target`."""
    return gs.Node("Cast", f"{target.name}/Cast{kind(target)}", {"to": kind(target)}, [source], [target])


def like(tensor: gs.Tensor, suffix: str, element: int) -> gs.Variable:
    """A new tensor of the same shape."""
    return gs.Variable(f"{tensor.name}/{suffix}", numpy_type(element), tensor.shape)


def free_ends(node: gs.Node, opset: int, element: int) -> tuple[list[int], list[int]] | None:
    """The indexes of the inputs and outputs that change if `node` computes in `element`; None if it can't."""
    schema = None if node.domain not in (None, "", "ai.onnx") else _schema(node.op, opset, element)
    if schema is None or any(node.subgraphs()) or any(t.name and not kind(t) for t in (*node.inputs, *node.outputs)):
        return None
    inputs, outputs = (
        [i for i, tensor in enumerate(tensors) if kind(tensor) in FLOATS and free[min(i, len(free) - 1)]]
        for tensors, free in zip((node.inputs, node.outputs), schema, strict=True)
    )
    if node.op == "LayerNormalization":  # its statistics have the type of `stash_type`
        outputs = outputs[:1]
    if node.op == "Resize":  # its region of interest is coordinates
        inputs = inputs[:1]
    return (inputs, outputs) if inputs or outputs else None


@cache
def _schema(op: str, opset: int, element: int) -> tuple[list[bool], list[bool]] | None:
    """Whether each formal input and output may have the type `element`."""
    if op == "Constant" or "Sequence" in op or "Optional" in op or not onnx.defs.has(op, opset):
        return None
    schema = onnx.defs.get_schema(op, opset)
    name = f"tensor({TensorProto.DataType.Name(element).lower()})"
    inputs, outputs = ([name in formal.types for formal in end] for end in (schema.inputs, schema.outputs))
    return inputs, outputs


def set_type_attributes(node: gs.Node, element: int) -> None:
    """Make the attributes that state a float output's type say `element`."""
    if node.op == "ConstantOfShape":
        fill = values(node.attrs["value"]) if "value" in node.attrs else np.zeros(1)
        node.attrs["value"] = gs.Constant("value", fill.astype(numpy_type(element)))
    if node.op.startswith("Random"):
        node.attrs["dtype"] = element
    for key in ("to", "dtype", "output_dtype", "output_datatype"):
        if node.attrs.get(key) in FLOATS:
            node.attrs[key] = element
