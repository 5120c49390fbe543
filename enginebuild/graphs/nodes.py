"""Questions about a graph's nodes and tensors."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from numpy.typing import NDArray
from onnx_graphsurgeon.ir.tensor import LazyValues

Array = NDArray[Any]
SEQUENCE = "sequence_type"
RETURN = "Return"
"""During a sweep a node of this kind reads each scope's outputs, so a tensor with no reader is unused."""
QDQ = ("QuantizeLinear", "DequantizeLinear")
FLOATS = ("float16", "bfloat16", "float32", "float64")


def scopes(graph: gs.Graph) -> Iterator[gs.Graph]:
    """The graph and all its subgraphs."""
    yield graph
    yield from graph.subgraphs(recursive=True)


def every(graph: gs.Graph) -> Iterator[gs.Node]:
    """Every node, in subgraphs too."""
    return (node for scope in scopes(graph) for node in scope.nodes)


def walk(graph: gs.Graph) -> Iterator[tuple[gs.Graph, gs.Node]]:
    """Every node with the graph that holds it, each after all that it reads."""
    for node in list(graph.nodes):
        for subgraph in node.subgraphs():
            yield from walk(subgraph)
        yield graph, node


def is_quantised(graph: gs.Graph) -> bool:
    """Whether the graph has Q/DQ nodes of its own."""
    return any(node.op in QDQ for node in every(graph))


def kind(node: gs.Node) -> str:
    """The operator, with its domain unless that is ONNX's own: `Conv`, `com.microsoft.FusedConv`."""
    return str(f"{node.domain}.{node.op}" if node.domain else node.op)


@cache
def schema(op: str, opset: int) -> onnx.defs.OpSchema | None:
    """ONNX's definition of a `kind`, if it has one at this opset."""
    return onnx.defs.get_schema(op, opset) if onnx.defs.has(op, opset) else None


def given(node: gs.Node, index: int) -> gs.Tensor | None:
    """An optional input."""
    return node.inputs[index] if index < len(node.inputs) and node.inputs[index].name else None


def padded(node: gs.Node, count: int) -> list[Any]:
    """The first `count` inputs, with None for those left out."""
    return [given(node, index) for index in range(count)]


def producer(tensor: gs.Tensor | None, *kinds: str) -> gs.Node | None:
    """The node that makes `tensor`, if it is of one of these kinds."""
    node = tensor.inputs[0] if tensor is not None and tensor.inputs else None
    return node if node is not None and kind(node) in kinds else None


def origin(tensor: gs.Tensor) -> gs.Tensor:
    """`tensor`, seen through any Identity nodes."""
    while (node := producer(tensor, "Identity")) is not None:
        tensor = node.inputs[0]
    return tensor


def value(tensor: gs.Tensor | None) -> Any:
    """The array of a constant; None for anything else."""
    tensor = None if tensor is None else origin(tensor)
    if not isinstance(tensor, gs.Constant):
        return None
    if type(tensor._values) is LazyValues:  # graphsurgeon would make one more copy
        tensor.values = onnx.numpy_helper.to_array(tensor._values.tensor)
    return np.asarray(tensor.values)


def element_type(dtype: Any) -> int:
    """ONNX's number for a graphsurgeon type, which is either that number or a numpy type."""
    return dtype if isinstance(dtype, int) else onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def numpy_type(element: int) -> np.dtype[Any]:
    return onnx.helper.tensor_dtype_to_np_dtype(element)


def dtype(tensor: gs.Tensor) -> Any:
    """The numpy type; None if unknown."""
    if tensor.dtype is None or isinstance(tensor.dtype, np.dtype):
        return tensor.dtype
    number = element_type(tensor.dtype)
    return numpy_type(number) if number else None


def type_name(tensor: gs.Tensor) -> str:
    found = dtype(tensor)
    return "?" if found is None else str(found.name)


def is_sequence(tensor: gs.Tensor) -> bool:
    return getattr(tensor, "type", None) == SEQUENCE


def is_static(shape: Any) -> bool:
    return shape is not None and all(isinstance(dim, int) for dim in shape)


def rank(tensor: gs.Tensor | None) -> int | None:
    return None if tensor is None or tensor.shape is None else len(tensor.shape)


def is_returned(tensor: gs.Tensor) -> bool:
    return any(reader.op == RETURN for reader in tensor.outputs)


def used(node: gs.Node) -> int:
    """How many of the node's outputs count, up to the last one that has a reader."""
    return max((index + 1 for index, tensor in enumerate(node.outputs) if tensor.outputs), default=1)


def shape_text(shape: Any) -> str:
    return "[...]" if shape is None else f"[{', '.join('?' if d is None else str(d) for d in shape)}]"


def typed(tensor: gs.Tensor) -> str:
    """`float32[batch, 3]`."""
    return ("sequence of " if is_sequence(tensor) else "") + type_name(tensor) + shape_text(tensor.shape)


def module(node: gs.Node) -> str | None:
    """The PyTorch module that a name such as /encoder/layer/0/dense/MatMul_12 comes from."""
    if not re.fullmatch(r"(/[\w.]+){2,}(~.*)?", node.name):
        return None
    path: list[str] = []
    for part in node.name.split("~")[0].split("/")[1:-1]:
        if path and part.startswith(f"{path[-1]}."):  # TorchScript writes /layer1/layer1.0/conv1
            path.pop()
        path.append(part)
    return ".".join(path)


def describe(node: gs.Node) -> str:
    """The node as a message leads with it: name, operator, module, and the shapes at both ends."""
    inputs, outputs = (", ".join(typed(t) for t in end if t.name) for end in (node.inputs, node.outputs))
    source = f", from the PyTorch module {found}" if (found := module(node)) else ""
    return f"node {node.name!r} ({kind(node)}: {inputs} -> {outputs}){source}"
