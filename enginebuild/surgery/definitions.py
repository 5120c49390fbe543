"""Replace a node with the function by which ONNX defines its operator."""

from collections.abc import Collection

import onnx.inliner
import onnx_graphsurgeon as gs

from enginebuild.errors import StepError
from enginebuild.graphs import nodes
from enginebuild.surgery import folding
from enginebuild.surgery.rewrite import Rewrite, Rule
from enginebuild.surgery.writer import NodeWriter

DEFINITION = Rewrite("onnx_definition", "an operator is replaced by ONNX's definition of it", when="refused")

_DEFINED_BY_LOOPS = ("Range", "SequenceMap")
"""What a builder refuses in these, it refuses in their definitions too, and the message would be less clear."""


def is_defined(op: str, opset: int) -> bool:
    """Whether ONNX defines this `kind` of node by a function."""
    schema = nodes.schema(op, opset)
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def last_resort(graph: gs.Graph, refused_nodes: Collection[str]) -> Rule:
    """The rule for refused nodes that nothing else helps, and for the others with their operator, types and ranks.

    It is not among the `RULES`, since `graph.allow` would then apply it to every Relu and Softmax.
    """
    forms = [
        _form(node)
        for node in nodes.every(graph)
        if node.name in refused_nodes and is_defined(nodes.kind(node), graph.opset) and node.op not in _DEFINED_BY_LOOPS
    ]
    return DEFINITION.rule(where=lambda node: _form(node) in forms)(inline)


def _form(node: gs.Node) -> tuple[str, list[tuple[str, int | None]]]:
    return nodes.kind(node), [(nodes.type_name(tensor), nodes.rank(tensor)) for tensor in node.inputs]


def inline(node: gs.Node, write: NodeWriter) -> list[gs.Tensor | None]:
    """Write the nodes of the definition."""
    if nodes.schema(node.op, write.opset) is None:
        raise StepError(f"onnx {onnx.__version__} does not define {nodes.describe(node)}: install a later onnx")
    model = folding.single_node_model(node, write.opset)
    # Before version 1.24, onnx inlines a function without the defaults of its attributes.
    for name, attribute in onnx.defs.get_schema(node.op, write.opset).attributes.items():
        if name not in node.attrs and attribute.default_value.type:
            model.graph.node[0].attribute.append(attribute.default_value)
    if not all(tensor.name for tensor in node.inputs):  # old versions ask for the type of an input that is left out
        model.graph.value_info.add(name="").type.SetInParent()
    model = onnx.inliner.inline_selected_functions(model, [("", node.op)], inline_schema_functions=True)
    del model.graph.value_info[:]
    definition = gs.import_onnx(model)
    if any(inner.op == node.op for inner in definition.nodes):
        raise StepError(f"TensorRT refuses {nodes.describe(node)}, and ONNX has no definition of it to use")
    for inner in nodes.every(definition):
        inner.name = f"{write.stem}~{inner.op}"
        inner.domain = None

    distinct_inputs = {tensor.name: tensor for tensor in nodes.present(node.inputs)}
    results = iter(write.inline(definition, list(distinct_inputs.values())))
    return [next(results) if tensor.name else None for tensor in node.outputs]
