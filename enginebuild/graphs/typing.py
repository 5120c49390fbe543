"""Give a graph's tensors their types and shapes, and describe its two ends."""

from collections.abc import Iterator
from typing import Any

import onnx
import onnx_graphsurgeon as gs

from enginebuild.graphs import files


def infer(graph: gs.Graph) -> None:
    """Fill in the type and shape of every tensor, in place, wherever ONNX can tell."""
    model, _ = files.skeleton(graph.toposort())
    inferred = onnx.shape_inference.infer_shapes(model, data_prop=True)
    known = {value.name: value.type.tensor_type for value in _values(inferred.graph)}
    for scope in (graph, *graph.subgraphs(recursive=True)):
        for tensor in (output for node in scope.nodes for output in node.outputs):
            found = known.get(tensor.name)
            if found is None or not found.elem_type:
                continue
            tensor.dtype = onnx.helper.tensor_dtype_to_np_dtype(found.elem_type)
            if found.HasField("shape"):
                tensor.shape = [d.dim_value if d.HasField("dim_value") else d.dim_param for d in found.shape.dim]


def _values(graph: onnx.GraphProto) -> Iterator[onnx.ValueInfoProto]:
    yield from (*graph.value_info, *graph.output)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _values(attribute.g)


def signature(graph: gs.Graph) -> dict[str, list[dict[str, Any]]]:
    """The `inputs` and `outputs` facts: name, numpy's name of the type, and shape (None if unknown)."""

    def describe(tensor: gs.Tensor) -> dict[str, Any]:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(files.element_type(tensor.dtype))
        return {"name": tensor.name, "dtype": dtype.name, "shape": tensor.shape and list(tensor.shape)}

    return {"inputs": [describe(t) for t in graph.inputs], "outputs": [describe(t) for t in graph.outputs]}
