"""Follow the rows that NonMaxSuppression or NonZero selects, to see whether padding them changes any result.

Each selection's number of rows gets a name, which shape inference carries along. Padding is harmless to a node that
treats each row alone. A few nodes that look at all rows can be told to ignore it. Any other node is refused.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_graphsurgeon as gs

from enginebuild.common import shapes
from enginebuild.errors import StepError
from enginebuild.graphs import nodes
from enginebuild.surgery import inference, structure, symbols
from enginebuild.surgery.detection.tensors import SELECTIONS

_ELEMENTWISE = (
    {"Abs", "Add", "And", "Cast", "Ceil", "Clip", "Div", "Elu", "Equal", "Erf", "Exp", "Floor", "Gelu", "Greater"}
    | {"GreaterOrEqual", "HardSigmoid", "HardSwish", "Identity", "LeakyRelu", "Less", "LessOrEqual", "Log", "Max"}
    | {"Min", "Mod", "Mul", "Neg", "Not", "Or", "Pow", "PRelu", "Reciprocal", "Relu", "Round", "Sigmoid", "Sign"}
    | {"Softplus", "Sqrt", "Sub", "Sum", "Tanh", "Where", "Xor", "Sin", "Cos", "Atan", *nodes.QDQ}
)
_NAME_SHOWS_MIXING = (
    {"ArgMax", "ArgMin", "Concat", "ConstantOfShape", "Expand", "Flatten", "Gather", "GatherND", "Gemm", "MatMul"}
    | {"Pad", "Range", "ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum", "Reshape"}
    | {"Slice", "Split", "Squeeze", "Tile", "TopK", "Transpose", "Unsqueeze"}
)
"""Operators whose outputs lose the name of the rows if they work across them."""
_BATCHED = {"AveragePool", "BatchNormalization", "Conv", "ConvTranspose", "GlobalAveragePool", "GlobalMaxPool"} | {
    "GridSample",
    "InstanceNormalization",
    "MaxPool",
    "Resize",
    "RoiAlign",
}
"""Operators that treat the items along their first axis alone."""
_ALONG_AN_AXIS = {"LayerNormalization", "LogSoftmax", "Softmax"}

_MASKED_REDUCTIONS = ("ReduceMax", "ReduceMin", "ReduceSum")

_ALL_ROWS = 2**31 - 1
"""A Slice with an end from here up is `[:]`."""


class FirstOf(NamedTuple):
    """What a Slice `[:number]` keeps."""

    rows: str
    number: int


@dataclass
class Rows:
    """The rows that one node makes: a selection, or a Slice that keeps the first of some other rows."""

    node: gs.Node
    first_of: FirstOf | None = None
    """None for a selection."""
    are_all_needed: bool = False
    """Whether a later node looks at all of them, so that they must not be cut down to `detect.max`."""


class Padded(NamedTuple):
    """Where a tensor has rows."""

    name: str
    """The name of their dimension."""
    axis: int


@dataclass
class Followed:
    """All the rows in a graph, whose tensors now have those names in their shapes."""

    rows: dict[str, Rows] = field(default_factory=dict)
    """By the name of their dimension."""
    to_mask: list[tuple[gs.Node, int]] = field(default_factory=list)
    """Each node that must be told to ignore the padding, with the index of the input that has it."""

    def find(self, tensor: gs.Tensor) -> Padded | None:
        return next((Padded(dim, axis) for axis, dim in enumerate(tensor.shape or []) if dim in self.rows), None)


def follow(graph: gs.Graph) -> Followed:
    """Raises StepError for a node whose result padding would change."""
    followed = Followed()
    known: symbols.Known = {}
    inference.forget(graph)
    for node in graph.nodes:
        fault = inference.infer(node, graph.opset, known)
        elements = None if fault else symbols.output_elements(node, known)
        if elements is not None:  # arithmetic on shapes, which the padded sizes suit just as well
            known[node.outputs[0].name] = elements
        else:
            _follow_node(node, followed, known, graph.opset)
    for tensor in graph.outputs:
        if any(_counted_rows(tensor, followed, known)):
            raise StepError(f"the output {tensor.name!r} counts rows, as `count` will: leave it out of `outputs`")
    return followed


def _follow_node(node: gs.Node, followed: Followed, known: symbols.Known, opset: int) -> None:
    op = nodes.kind(node)
    padded = [each for tensor in structure.reads(node) if (each := followed.find(tensor))]
    counted = [name for tensor in structure.reads(node) for name in _counted_rows(tensor, followed, known)]
    if op in SELECTIONS:
        index = 1 if op == "NonMaxSuppression" else 0
        _mask(node, index, followed)
        _start_selection(node, followed)
    elif not padded and not counted:
        return
    elif counted:
        _check_use_of_count(node, counted, known, followed)
    elif op in _MASKED_REDUCTIONS and not followed.find(node.outputs[0]) and _reduces_rows(node, padded[0].axis):
        _mask(node, 0, followed)
    elif op == "Slice" and (number := _first_rows_kept(node, padded[0].axis)):
        name = padded[0].name
        if number < _ALL_ROWS:  # equal slices of equal rows get one name
            name = f"{name}_first_{number}"
            followed.rows.setdefault(name, Rows(node, FirstOf(padded[0].name, number)))
        node.outputs[0].shape[padded[0].axis] = name
    else:
        _check_rows_stay_apart(node, padded, followed, opset)


def _start_selection(node: gs.Node, followed: Followed) -> None:
    name = f"selected_rows_{len(followed.rows)}"
    followed.rows[name] = Rows(node)
    if node.op == "NonZero":
        if not nodes.rank(node.inputs[0]):
            raise _refusal(node, "the number of axes of its input is unknown")
        node.outputs[0].shape = [nodes.rank(node.inputs[0]), None]
    node.outputs[0].shape[SELECTIONS[node.op]] = name


def _mask(node: gs.Node, index: int, followed: Followed) -> None:
    """Note that a node looks at all the rows of one input, if that has any."""
    padded = followed.find(node.inputs[index])
    if padded is None:
        return
    followed.to_mask.append((node, index))
    rows = followed.rows[padded.name]
    while rows.first_of:
        rows = followed.rows[rows.first_of.rows]
    rows.are_all_needed = True


def _counted_rows(tensor: gs.Tensor, followed: Followed, known: symbols.Known) -> Iterator[str]:
    """The rows whose number the value of a tensor is made from."""
    if tensor.name in known:
        dims = [dim for dim in known[tensor.name].flat if dim is not None]
        yield from (name for name in shapes.names(dims) if name in followed.rows)


def _check_use_of_count(node: gs.Node, counted: list[str], known: symbols.Known, followed: Followed) -> None:
    """The number of rows may give a tensor that many rows, and do nothing else."""
    if node.op == "Range" and nodes.value(node.inputs[0]) == 0 and nodes.value(node.inputs[2]) == 1:
        node.outputs[0].shape = [known[node.inputs[1].name].item()]
    is_shape = node.op == "Range" or (node.op in ("ConstantOfShape", "Expand", "Reshape", "Resize"))
    if not is_shape or (any(_counted_rows(node.inputs[0], followed, known)) and node.op != "ConstantOfShape"):
        raise _refusal(node, "it uses the number of rows")
    _check_names_survive(node, set(counted), followed)


def _check_rows_stay_apart(node: gs.Node, padded: list[Padded], followed: Followed, opset: int) -> None:
    op = nodes.kind(node)
    names = {each.name for each in padded}
    if op in _BATCHED:
        is_apart = all(each.axis == 0 for each in padded) and not (op == "RoiAlign" and followed.find(node.inputs[0]))
        if is_apart and node.outputs[0].shape:
            node.outputs[0].shape[0] = padded[0].name
    elif op in _ALONG_AN_AXIS:
        axis = node.attrs.get("axis", -1 if opset >= 13 else 1)
        is_apart = padded[0].axis < axis % len(node.inputs[0].shape)
    elif op in ("Gather", "GatherElements", "GatherND") and (indices := followed.find(node.inputs[1])):
        names = {indices.name}  # rows that were selected from the data's rows point at none of its padding
        is_apart = True
    else:
        is_apart = op in _ELEMENTWISE or op in _NAME_SHOWS_MIXING
    if not is_apart:
        raise _refusal(node, "it may mix the rows")
    _check_names_survive(node, names, followed)


def _check_names_survive(node: gs.Node, names: set[str], followed: Followed) -> None:
    for output in nodes.present(node.outputs):
        if len(names) != 1 or [dim for dim in output.shape or [] if dim in followed.rows] != list(names):
            raise _refusal(node, "it may mix the rows")
    before = followed.find(node.inputs[0])
    after = followed.find(node.outputs[0])
    if node.op in ("Flatten", "Reshape") and before and after:
        outer_before = [dim for dim in node.inputs[0].shape[: before.axis] if dim != 1]
        outer_after = [dim for dim in node.outputs[0].shape[: after.axis] if dim != 1]
        if outer_before != outer_after:
            raise _refusal(node, "it moves values from one row to another")


def _reduces_rows(node: gs.Node, axis: int) -> bool:
    axes = node.attrs.get("axes", nodes.value(nodes.given(node, 1)))
    return axes is None or axis in [each % len(node.inputs[0].shape) for each in axes]


def _first_rows_kept(node: gs.Node, axis: int) -> int | None:
    """n, for a Slice that is `[:n]` along the axis. None for any other."""
    _, *given = nodes.padded(node, 5)
    values = [nodes.value(tensor) for tensor in given]
    if any(tensor is not None and value is None for tensor, value in zip(given, values, strict=True)):
        return None
    starts, ends, axes, steps = values
    sliced = range(len(starts)) if axes is None else [each % len(node.inputs[0].shape) for each in axes]
    if axis not in sliced:
        return None
    index = sliced.index(axis)
    is_prefix = starts[index] == 0 and ends[index] > 0 and (steps is None or steps[index] == 1)
    return int(ends[index]) if is_prefix else None


def _refusal(node: gs.Node, reason: str) -> StepError:
    return StepError(
        f"`detect` can't pad the rows that reach {nodes.describe(node)}, as {reason}.\n"
        "End the graph before that node with `graph.cut`. Or cut it at the boxes and the scores, and have NMS added:\n"
        "  detect: {boxes: NAME, scores: NAME, iou: 0.45, score: 0.25}"
    )
