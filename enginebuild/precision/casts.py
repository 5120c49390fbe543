"""Make each node compute in the float type chosen for it, with a Cast only where two types meet.

onnxruntime's converter can't serve: it has no bfloat16, needs the model in one protobuf (2 GB at most), and
casts down and up again between two nodes that are both kept in fp32, which is the overflow to be avoided.

The inputs and outputs of subgraphs and plugins keep their types. So do the graph's, unless `convert.io` names them.
"""

from collections import ChainMap
from collections.abc import Mapping
from fnmatch import fnmatchcase

import onnx_graphsurgeon as gs

from enginebuild.accuracy import cases
from enginebuild.errors import StepError
from enginebuild.graphs import nodes
from enginebuild.precision import elements

_Versions = ChainMap[tuple[str, int], gs.Tensor]
"""By an original tensor's name and an element type, the tensor that holds its value in that type.

A subgraph sees the versions of the scopes around it, and adds its own in a child map.
"""

_AS_COMPUTED = 0
"""In place of an element type in `_Versions`: the version that the tensor's node writes, before any Cast."""


def retype(graph: gs.Graph, types: Mapping[str, int]) -> None:
    """Make each node compute in its element type, in place. `types` is by the node's name.

    A node is left as it is if it has no type there, or one that ONNX does not allow it.
    """
    _retype_scope(graph, types, graph.opset, ChainMap())
    graph.cleanup()


def _retype_scope(scope: gs.Graph, types: Mapping[str, int], opset: int, versions: _Versions) -> None:
    """Build the scope's list of nodes again, with casts among them, so that it stays sorted."""
    originals = scope.nodes
    scope.nodes = []
    for node in originals:
        for subgraph in node.subgraphs():
            _retype_scope(subgraph, types, opset, versions.new_child())
        element = types.get(node.name, 0)
        retypable = elements.retypable(node, opset, element) if element else None
        if retypable is None:
            scope.nodes.append(node)
            continue
        for index in retypable.inputs:
            node.inputs[index] = _version_in(element, node.inputs[index], scope, versions)
        scope.nodes.append(node)
        if retypable.outputs:
            elements.set_type_attributes(node, element)
        if node.op == "Cast" and retypable.inputs and retypable.outputs:  # both now have the same type
            _make_identity(node)
        for index in retypable.outputs:
            _retype_output(node, index, element, scope, versions)


def _version_in(element: int, tensor: gs.Tensor, scope: gs.Graph, versions: _Versions) -> gs.Tensor:
    """The value of `tensor` in the type `element`. The first use adds a Cast, or converts a constant."""
    if elements.of(tensor) == element:
        return tensor
    if (tensor.name, element) not in versions:
        version = elements.variable_like(tensor, elements.FLOATS[element], element)
        if isinstance(tensor, gs.Constant):
            version = gs.Constant(version.name, nodes.value(tensor).astype(version.dtype))
        else:
            source = versions.get((tensor.name, _AS_COMPUTED), tensor)
            scope.nodes.append(elements.cast_node(source, version))
        versions[tensor.name, element] = version
    return versions[tensor.name, element]


def _retype_output(node: gs.Node, index: int, element: int, scope: gs.Graph, versions: _Versions) -> None:
    """Make the node write a new tensor of type `element`, which a Cast turns back into the original output."""
    original = node.outputs[index]
    if elements.of(original) == element:
        return
    computed = elements.variable_like(original, elements.FLOATS[element], element)
    node.outputs[index] = computed
    versions[original.name, _AS_COMPUTED] = computed
    versions[original.name, element] = computed
    scope.nodes.append(elements.cast_node(computed, original))  # cleaned up if nothing reads it


def _make_identity(node: gs.Node) -> None:
    node.op = "Identity"
    node.attrs = {}


def retype_io(graph: gs.Graph, io: Mapping[str, str]) -> None:
    """Change the types of the graph's float inputs and outputs. `io` maps globs to types, and the last match wins."""
    wanted = _wanted_io_types(graph, io)
    for index, inner in enumerate(graph.inputs):
        if inner.name in wanted and wanted[inner.name] != elements.of(inner):
            outer = _take_name(inner, wanted[inner.name])
            graph.inputs[index] = outer
            _cast_input(graph, outer, inner)
    for index, inner in enumerate(graph.outputs):
        if inner.name in wanted and wanted[inner.name] != elements.of(inner):
            outer = _take_name(inner, wanted[inner.name])
            graph.outputs[index] = outer
            _cast_output(graph, inner, outer)
    graph.cleanup()


def _wanted_io_types(graph: gs.Graph, io: Mapping[str, str]) -> dict[str, int]:
    """The element type for each input and output that a glob of `io` matches."""
    floats = [tensor.name for tensor in (*graph.inputs, *graph.outputs) if elements.is_float(tensor)]
    wanted = {}
    for pattern, dtype in io.items():
        matches = [name for name in floats if name == pattern or fnmatchcase(name, pattern)]
        if not matches:
            choices = ", ".join(floats) if floats else "none"
            raise StepError(f"convert.io: {pattern!r} matches no float input or output; they are {choices}")
        for name in matches:
            wanted[name] = nodes.element_type(cases.dtype(dtype))
    return wanted


def _take_name(inner: gs.Variable, element: int) -> gs.Variable:
    """A new tensor of type `element`, with the name and shape of `inner`. `inner` is renamed."""
    outer = gs.Variable(inner.name, nodes.numpy_type(element), inner.shape)
    inner.name += "/inner"
    return outer


def _cast_input(graph: gs.Graph, outer: gs.Variable, inner: gs.Variable) -> None:
    """Feed `inner` from the new input `outer`. A Cast that would only restore the outer type reads `outer` instead."""
    graph.nodes.insert(0, elements.cast_node(outer, inner))
    for reader in list(inner.outputs):
        if reader.op == "Cast" and reader.attrs["to"] == elements.of(outer):
            _make_identity(reader)
            reader.inputs = [outer]


def _cast_output(graph: gs.Graph, inner: gs.Variable, outer: gs.Variable) -> None:
    """Write the new output `outer` from `inner`. If `inner` was cast from the outer type, that Cast is bypassed."""
    producer = inner.inputs[0] if inner.inputs else None
    if producer is not None and producer.op == "Cast" and elements.of(producer.inputs[0]) == elements.of(outer):
        graph.nodes.append(gs.Node("Identity", f"{outer.name}/Identity", {}, [producer.inputs[0]], [outer]))
    else:
        graph.nodes.append(elements.cast_node(inner, outer))
