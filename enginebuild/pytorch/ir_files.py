"""Write and read a model of onnx_ir's, so that the optimiser makes of the copy what it would of the original.

ONNX alone loses four things that the optimiser can see. They go in a line of JSON before it: the counters that name
new values, each node's version, the last digits of float attributes, and the order in which a value's uses are listed.
"""

import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import onnx
import onnx_ir
import torch
from onnx_ir.tensor_adapters import TorchTensor

_FLOATS = (onnx_ir.AttributeType.FLOAT, onnx_ir.AttributeType.FLOATS)


def write(model: onnx_ir.Model, weights: Collection[str]) -> bytes:
    """The model, without the values of the initialisers that `weights` names."""
    tensors = {name: model.graph.initializers[name].const_value for name in weights}
    try:
        for name, tensor in tensors.items():
            absent = onnx_ir.ExternalTensor("checkpoint", None, None, tensor.dtype, shape=tensor.shape, name=name)
            model.graph.initializers[name].const_value = absent
        graph: bytes = onnx_ir.serde.serialize_model(model).SerializeToString()
    finally:
        for name, tensor in tensors.items():
            model.graph.initializers[name].const_value = tensor
    return json.dumps(_notes(model)).encode() + b"\n" + graph


def read(content: bytes, weights: Mapping[str, torch.Tensor]) -> onnx_ir.Model:
    """What `write` wrote, with `weights` for the initialisers that it left out."""
    line, _, graph = content.partition(b"\n")
    notes = json.loads(line)
    model = onnx_ir.serde.deserialize_model(onnx.ModelProto.FromString(graph))
    for name, value in model.graph.initializers.items():
        if isinstance(value.const_value, onnx_ir.ExternalTensor):
            value.const_value = TorchTensor(weights[name], name=name)
    for each, names in zip(model.graphs(), notes["names"], strict=True):
        for field, value in names.items():
            setattr(each._name_authority, field, set(value) if isinstance(value, list) else value)
    nodes = _nodes(model)
    for node, version, floats in zip(nodes, notes["versions"], notes["floats"], strict=True):
        node.version = version
        for name, value in floats.items():
            node.attributes[name] = onnx_ir.Attr(name, node.attributes[name].type, value)
    for number, index in notes["uses"]:
        nodes[number].replace_input_with(index, nodes[number].inputs[index])  # this makes it the value's last use
    return model


def is_faithful(copy: onnx_ir.Model, original: onnx_ir.Model) -> bool:
    """Whether `read` has given back the names, types and shapes, and all that the notes are for."""
    return not original.functions and _outline(copy) == _outline(original) and _notes(copy) == _notes(original)


def _notes(model: onnx_ir.Model) -> dict[str, Any]:
    nodes = _nodes(model)
    numbers = {node: number for number, node in enumerate(nodes)}
    return {
        "names": [_name_counters(graph) for graph in model.graphs()],
        "versions": [node.version for node in nodes],
        "floats": [_floats(node) for node in nodes],
        "uses": [(numbers[node], index) for value in _values(model) for node, index in value.uses()],
    }


def _name_counters(graph: onnx_ir.Graph) -> dict[str, Any]:
    fields = vars(graph._name_authority)
    return {field: sorted(value) if isinstance(value, set) else value for field, value in fields.items()}


def _floats(node: onnx_ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items() if attribute.type in _FLOATS}


def _outline(model: onnx_ir.Model) -> list[object]:
    return [(value.name, value.type, str(value.shape), value.const_value is None) for value in _values(model)]


def _nodes(model: onnx_ir.Model) -> list[onnx_ir.Node]:
    return [node for graph in model.graphs() for node in graph]


def _values(model: onnx_ir.Model) -> Iterator[onnx_ir.Value]:
    for graph in model.graphs():
        yield from graph.inputs
        yield from graph.initializers.values()
        for node in graph:
            yield from node.outputs
