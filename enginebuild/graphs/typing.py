"""Give a graph's tensors their types and shapes, and describe its two ends."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from enginebuild.graphs import files, nodes


def infer(graph: gs.Graph) -> None:
    """Fill in the type and shape of every tensor, in place, wherever ONNX can tell."""
    model, _ = files.skeleton(graph.toposort())
    inferred = onnx.shape_inference.infer_shapes(model, data_prop=True)
    known = {value.name: value.type.tensor_type for value in _values(inferred.graph)}
    for scope in nodes.scopes(graph):
        for tensor in (output for node in scope.nodes for output in node.outputs):
            found = known.get(tensor.name)
            if found is None or not found.elem_type:
                continue
            tensor.dtype = nodes.numpy_type(found.elem_type)
            if found.HasField("shape"):
                tensor.shape = [d.dim_value if d.HasField("dim_value") else d.dim_param for d in found.shape.dim]


def _values(graph: onnx.GraphProto) -> Iterator[onnx.ValueInfoProto]:
    yield from (*graph.value_info, *graph.output)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _values(attribute.g)


def normalise(graph: gs.Graph) -> None:
    """Sort and type `graph`, turn Constant nodes into weights, and give each node a name of its own."""
    infer(graph)
    taken = set()
    for index, (scope, node) in enumerate(nodes.walk(graph)):
        if not node.name or node.name in taken:
            node.name = f"{node.name or node.op}_{index}"
        taken.add(node.name)
        if node.op == "Constant" and (values := _held(node)) is not None and node.outputs[0] not in scope.outputs:
            tensor = node.outputs.pop()
            tensor.to_constant(values)
            tensor._export_dtype = None  # graphsurgeon forgets to set it
    for scope in nodes.scopes(graph):
        scope.nodes = [node for node in scope.nodes if node.outputs]


def _held(node: gs.Node) -> Any:
    ((key, value),) = node.attrs.items()
    if key.startswith("value_float"):
        return np.array(value, np.float32)
    return value._values if key == "value" else None


def signature(graph: gs.Graph) -> dict[str, list[dict[str, Any]]]:
    """The `inputs` and `outputs` facts: name, numpy's name of the type, and shape (None if unknown)."""

    def describe(tensor: gs.Tensor) -> dict[str, Any]:
        return {"name": tensor.name, "dtype": nodes.type_name(tensor), "shape": tensor.shape and list(tensor.shape)}

    return {"inputs": [describe(t) for t in graph.inputs], "outputs": [describe(t) for t in graph.outputs]}
