"""Write a node in another, equal form, where some parsers take only that one.

These cost no speed. They wait for a refusal all the same, so that the engines of other builders don't change.
"""

import string

import onnx_graphsurgeon as gs

from enginebuild.graphs import nodes
from enginebuild.surgery.rewrite import Rewrite
from enginebuild.surgery.writer import NodeWriter

NO_REDUCTION = Rewrite("scatter_default", 'ScatterND loses reduction="none", which is its default', when="refused")
EYE = Rewrite("eye", "EyeLike becomes a comparison of row and column numbers", when="refused")
EINSUM = Rewrite("einsum_letters", "an Einsum's equation is written in lower case", when="refused")
INTEGERS = Rewrite("integer_operands", "Relu and Pow on integers become operators that take them", when="refused")
OPTIONAL = Rewrite("optional_tensor", "an optional value that is always there is used as it is", when="refused")

_INTEGER_TYPES = ("int32", "int64")

_MAX_EXPONENT = 16
"""The highest power of an integer that is written as products."""


@NO_REDUCTION.rule("ScatterND", where=lambda node: node.attrs.get("reduction") == "none")
def scatter_default(node: gs.Node, write: NodeWriter) -> list[gs.Tensor]:
    """torch exports `y[..., :2] = x` with the attribute, and TensorRT 10.3 to 10.8 refuse it whatever its value."""
    return write.copy_of(node, node.inputs, reduction=None)


def _letters(node: gs.Node) -> list[str]:
    """The letters of an Einsum's equation, in ASCII order."""
    return sorted(set(node.attrs["equation"]) & set(string.ascii_letters))


def _has_capitals(node: gs.Node) -> bool:
    letters = _letters(node)
    return any(letter.isupper() for letter in letters) and len(letters) <= len(string.ascii_lowercase)


@EINSUM.rule("Einsum", where=_has_capitals)
def einsum_letters(node: gs.Node, write: NodeWriter) -> list[gs.Tensor]:
    """The letters keep their order, because that is the order of the result's axes if the equation has no `->`."""
    renamed = dict(zip(_letters(node), string.ascii_lowercase, strict=False))
    equation = "".join(renamed.get(character, character) for character in node.attrs["equation"])
    return write.copy_of(node, node.inputs, equation=equation)


@EYE.rule("EyeLike")
def eye(node: gs.Node, write: NodeWriter) -> gs.Tensor:
    """Parsers take EyeLike only for a static shape."""
    (like,) = node.inputs
    rows = write("Unsqueeze", write.arange(write.axis_size(like, 0)), axes=[1])
    columns = write.arange(write.axis_size(like, 1))
    is_diagonal = write("Equal", write("Add", rows, node.attrs.get("k", 0)), columns)
    return write.cast(is_diagonal, nodes.dtype(node.outputs[0]))


def _is_integer(tensor: gs.Tensor) -> bool:
    return nodes.type_name(tensor) in _INTEGER_TYPES


@INTEGERS.rule("Relu", where=lambda node: _is_integer(node.inputs[0]))
def integer_relu(node: gs.Node, write: NodeWriter) -> gs.Tensor:
    return write("Max", node.inputs[0], 0)


def _is_float_to_an_integer(node: gs.Node) -> bool:
    base, exponent = node.inputs
    return nodes.type_name(base) in nodes.FLOATS and _is_integer(exponent)


@INTEGERS.rule("Pow", where=_is_float_to_an_integer)
def integer_exponent(node: gs.Node, write: NodeWriter) -> list[gs.Tensor]:
    base, exponent = node.inputs
    return write.copy_of(node, [base, write.cast(exponent, nodes.dtype(base))])


def _is_small_power_of_an_integer(node: gs.Node) -> bool:
    exponent = nodes.value(node.inputs[1])
    if not _is_integer(node.inputs[0]) or exponent is None or exponent.shape != ():
        return False
    return exponent.item() in range(1, _MAX_EXPONENT + 1)


@INTEGERS.rule("Pow", where=_is_small_power_of_an_integer)
def integer_base(node: gs.Node, write: NodeWriter) -> gs.Tensor:
    """Products are exact, which a power in float32 is only up to 2**24."""
    base = node.inputs[0]
    power = base
    for _ in range(int(nodes.value(node.inputs[1])) - 1):
        power = write("Mul", power, base)
    return power


@OPTIONAL.rule("OptionalGetElement", "OptionalHasElement")
def optional_tensor(node: gs.Node, write: NodeWriter) -> gs.Tensor:
    """A graph with a true optional value is turned away when it is read, so the input is a plain tensor, or none."""
    if node.op == "OptionalHasElement":
        return write.constant(nodes.given(node, 0) is not None)
    return node.inputs[0]
