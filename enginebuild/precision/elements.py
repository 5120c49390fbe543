"""Types by ONNX's numbers, and which of a node's ends follow the type that it computes in."""

from functools import cache

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from enginebuild.graphs import nodes

FP32, FP16, BF16 = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16
FLOATS: dict[int, str] = {FP32: "fp32", FP16: "fp16", BF16: "bf16"}
MOVES = frozenset(
    {"Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Pad"}
    | {"Reshape", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Trilu", "Unsqueeze", "Where"}
)
"""Operators whose outputs are just some of their inputs' values."""


def of(tensor: gs.Tensor) -> int:
    """ONNX's number for the tensor's type; 0 if that is unknown."""
    return 0 if tensor.dtype is None else nodes.element_type(tensor.dtype)


def cast(source: gs.Tensor, target: gs.Variable) -> gs.Node:
    """A node that casts `source` to the type of `target`."""
    return gs.Node("Cast", f"{target.name}/Cast{of(target)}", {"to": of(target)}, [source], [target])


def like(tensor: gs.Tensor, suffix: str, element: int) -> gs.Variable:
    """A new tensor of the same shape."""
    return gs.Variable(f"{tensor.name}/{suffix}", nodes.numpy_type(element), tensor.shape)


def free_ends(node: gs.Node, opset: int, element: int) -> tuple[list[int], list[int]] | None:
    """The indexes of the inputs and outputs that change if `node` computes in `element`; None if it can't."""
    schema = None if node.domain not in (None, "", "ai.onnx") else _schema(node.op, opset, element)
    if schema is None or any(node.subgraphs()) or any(t.name and not of(t) for t in (*node.inputs, *node.outputs)):
        return None
    inputs, outputs = (
        [i for i, tensor in enumerate(tensors) if of(tensor) in FLOATS and free[min(i, len(free) - 1)]]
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
    if op == "Constant" or "Sequence" in op or "Optional" in op or not (schema := nodes.schema(op, opset)):
        return None
    name = f"tensor({TensorProto.DataType.Name(element).lower()})"
    inputs, outputs = ([name in formal.types for formal in end] for end in (schema.inputs, schema.outputs))
    return inputs, outputs


def set_type_attributes(node: gs.Node, element: int) -> None:
    """Make the attributes that state a float output's type say `element`."""
    if node.op == "ConstantOfShape":
        fill = nodes.value(node.attrs["value"]) if "value" in node.attrs else np.zeros(1)
        node.attrs["value"] = gs.Constant("value", fill.astype(nodes.numpy_type(element)))
    if node.op.startswith("Random"):
        node.attrs["dtype"] = element
    for key in ("to", "dtype", "output_dtype", "output_datatype"):
        if node.attrs.get(key) in FLOATS:
            node.attrs[key] = element
