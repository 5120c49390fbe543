"""From a node and TensorRT's message about it, to the cause and the next thing to try.

Each cause is a function that looks at the graph, and returns a Finding if it applies. `_CAUSES` has them in the order
in which they are tried. A cause that needs only the message belongs in messages.py.

Nothing here decides that a graph is refused: the installed builder has done that already.
"""

import re
from collections.abc import Callable

import numpy as np
import onnx_graphsurgeon as gs

from enginebuild.common import shapes
from enginebuild.diagnosis import cut, messages
from enginebuild.diagnosis.refused_graph import RefusedGraph
from enginebuild.graphs import nodes
from enginebuild.surgery import structure
from enginebuild.surgery.detection.tensors import SELECTIONS
from enginebuild.surgery.dimensions import quoted
from enginebuild.surgery.families import RULES, matrices, sorting
from enginebuild.surgery.findings import Finding
from enginebuild.surgery.rewrite import Rewrite

_UNKNOWN_OPERATOR = re.compile(
    r"^false$|[Pp]lugin.* not found|No importer registered|has no runners|Op type \w+ is not supported"
    r"|creator && getPluginCreatorVersion",
    re.MULTILINE,
)
"""The ways in which TensorRT says that it lacks an operator."""

_SHAPE_INPUTS = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
    "Tile": (1,),
    "TopK": (1,),
    "Upsample": (1,),
}
"""For each operator, the positions of the inputs whose values decide the shape of its output."""

_REWRITTEN_IF = {
    "CumProd": "its axis is a constant",
    "DFT": "its axis is a constant, and its input's last dimension is fixed",
    "DeformConv": "the shape of its weights is fixed",
    "Det": f"its matrices have a fixed size, of at most {matrices.MOST_ROWS} rows",
    "com.microsoft.Inverse": f"its matrices have a fixed size, of at most {matrices.MOST_ROWS} rows",
    "RoiAlign": "it has a `sampling_ratio`, or its `mode` is avg",
}
"""Operators that a rewrite writes with others only on some condition."""

_MAX_FROZEN_ELEMENTS = 8
"""Freezing is suggested only for an input this small."""


def find(refused: RefusedGraph, node: gs.Node, message: str) -> Finding:
    """Why TensorRT refused `node`, of which it said `message`."""
    for cause in _CAUSES:
        if finding := cause(refused, node, message):
            return finding
    return messages.interpret(message, node)


def optional_rewrite(refused: RefusedGraph, node: gs.Node) -> Rewrite | None:
    """A rewrite that matches `node`, and that is made only if the spec lists it in `graph.allow`."""
    for rule in RULES:
        if rule.rewrite.when == "allowed" and rule.matches(node, refused.graph.opset):
            return rule.rewrite
    return None


def _rewrite_not_allowed(refused: RefusedGraph, node: gs.Node, message: str) -> Finding | None:
    rewrite = optional_rewrite(refused, node)
    if rewrite is None:
        return None
    return Finding(node, rewrite.problem, rewrite.advice())


def _data_dependent_size(refused: RefusedGraph, node: gs.Node, message: str) -> Finding | None:
    if nodes.kind(node) not in cut.DATA_DEPENDENT or not _UNKNOWN_OPERATOR.search(message):
        return None
    advice = "Keep a fixed number of results with TopK."
    if node.op in SELECTIONS:
        advice = (
            "Add `detect: {max: 100}` to the model, with your own number: its outputs are then padded to that many "
            f"rows, which any builder takes. Or use `builder: tensorrt`, which has {node.op}."
        )
    return Finding(
        node,
        f"The size of {node.op}'s result depends on the data, and this builder can't run it.",
        advice + cut.advice(refused, node),
    )


def _unknown_operator(refused: RefusedGraph, node: gs.Node, message: str) -> Finding | None:
    if not _UNKNOWN_OPERATOR.search(message):
        return None
    cause = f"This builder has no {nodes.kind(node)} operator."
    if any(nodes.is_sequence(tensor) for tensor in (*node.inputs, *node.outputs)):
        cause = "TensorRT has no sequences, and the items of this one can't be listed when the engine is built."
        advice = "Fix the size or the trip count that decides its length, or use one tensor in the model."
    elif condition := _REWRITTEN_IF.get(nodes.kind(node)):
        advice = f"enginebuild writes it with other operators if {condition}."
    elif node.domain == "com.microsoft":
        advice = "It is onnxruntime's own: use the ONNX file from before onnxruntime optimised or quantised it."
    elif nodes.schema(nodes.kind(node), refused.graph.opset) is None:
        advice = (
            f"{messages.REPLACE_OPERATOR}, or load a plugin that provides it: `options: {{plugins: [libplugin.so]}}`."
        )
    else:
        advice = f"{messages.REPLACE_OPERATOR}."
    return Finding(node, cause, advice + cut.advice(refused, node))


def _k_too_large(refused: RefusedGraph, node: gs.Node, message: str) -> Finding | None:
    match = re.search(r"K exceeds the maximum value allowed \((\d+)\)", message)
    if node.op != "TopK" or match is None:
        return None
    limit = match[1]
    k = nodes.value(nodes.given(node, 1))
    and_k = "" if k is None else f", and K is {k.item()}"
    return Finding(
        node,
        f"TensorRT keeps at most {limit} results in a TopK{and_k}. "
        "A sort or argsort exports as a TopK of the whole axis.",
        f"enginebuild does it in parts for a K of up to {sorting.MOST_IN_PASSES}. Ask the model for fewer results "
        f"(`torch.topk` in place of `sort`), or lower the axis's max in `profiles`.{cut.advice(refused, node)}",
    )


def _branches_differ_in_rank(refused: RefusedGraph, node: gs.Node, message: str) -> Finding | None:
    if node.op != "If":
        return None
    outputs = _outputs_of_different_rank(node)
    if outputs is None:
        return None
    then_shape, else_shape = (nodes.shape_text(tensor.shape) for tensor in outputs)
    cause = f"Its branches return {then_shape} and {else_shape}, but an engine's ranks are fixed."
    deciding = _dimensions_behind(refused, node.inputs[0])
    if not deciding or not refused.profiles:
        advice = "Make both return the same rank: in PyTorch, index with `[:, 0]` in place of `squeeze`."
        return Finding(node, cause, advice)
    ranges = []
    for name, (low, usual, high) in refused.profiles[0].items():
        ranges.append(f"{name}: {usual}" if name in deciding else f"{name}: {[low, usual, high]}")
    return Finding(
        node,
        f"{cause} The branch depends on {', '.join(map(repr, deciding))}; `squeeze` of a dynamic dimension "
        "exports like this.",
        f"Fix that to one size in every profile:\n  profiles: {{default: {{{', '.join(ranges)}}}}}",
    )


def _outputs_of_different_rank(node: gs.Node) -> tuple[gs.Tensor, gs.Tensor] | None:
    """The first output of an If whose rank is known to differ between the branches, as each branch has it."""
    pairs = zip(node.attrs["then_branch"].outputs, node.attrs["else_branch"].outputs, strict=True)
    for then_output, else_output in pairs:
        then_rank = nodes.rank(then_output)
        else_rank = nodes.rank(else_output)
        if then_rank is not None and else_rank is not None and then_rank != else_rank:
            return then_output, else_output
    return None


def _dimensions_behind(refused: RefusedGraph, tensor: gs.Tensor) -> list[str]:
    """The named dimensions that the value of `tensor` is computed from."""
    dims = []
    for source in structure.upstream(tensor, lambda each: each.name in refused.shape_values):
        if source.name in refused.shape_values:
            dims += [dim for dim in refused.shape_values[source.name].flat if dim]
    return shapes.names(dims)


def _float_input_decides_shape(refused: RefusedGraph, node: gs.Node, message: str) -> Finding | None:
    sources = []
    for position in _SHAPE_INPUTS.get(node.op, ()):
        if deciding := nodes.given(node, position):
            # The search stops at a Shape node, since what lies behind that gives its shape and not its values.
            sources += structure.upstream(deciding, lambda each: nodes.producer(each, "Shape") is not None)
    inputs = [tensor for tensor in refused.graph.inputs if tensor in sources and _is_small_float(tensor)]
    if not inputs:
        return None
    examples = ", ".join(f"{quoted(tensor.name)}: {np.full(tensor.shape, 2.0).tolist()}" for tensor in inputs)
    return Finding(
        node,
        f"The size of its result depends on the value of the input {inputs[0].name!r}, and TensorRT can't "
        "plan for a float there.",
        f"Freeze the input to the value that you use, such as:\n  graph: {{freeze: {{{examples}}}}}",
    )


def _data_decides_shape(refused: RefusedGraph, node: gs.Node, message: str) -> Finding | None:
    if "isInFlight" not in message or node.op not in _SHAPE_INPUTS:
        return None
    return Finding(
        node,
        "The size of its result is computed from the data, and this builder can't plan for that.",
        f"Use a fixed size with a mask in the model, or make that size an input.{cut.advice(refused, node)}",
    )


def _is_small_float(tensor: gs.Tensor) -> bool:
    if nodes.type_name(tensor) not in nodes.FLOATS or not nodes.is_static(tensor.shape):
        return False
    return bool(np.prod(tensor.shape) <= _MAX_FROZEN_ELEMENTS)


def _invalid_onnx(refused: RefusedGraph, node: gs.Node, message: str) -> Finding | None:
    fault = refused.onnx_faults.get(node.name)
    if not fault:
        return None
    return Finding(
        node,
        f"It is not valid ONNX: {fault}.",
        "Check the shapes and types in `inputs`, and any edit made to the graph since its export.",
    )


_CAUSES: list[Callable[[RefusedGraph, gs.Node, str], Finding | None]] = [
    _rewrite_not_allowed,
    _data_dependent_size,
    _unknown_operator,
    _k_too_large,
    _branches_differ_in_rank,
    _float_input_decides_shape,
    _data_decides_shape,
    _invalid_onnx,
]
