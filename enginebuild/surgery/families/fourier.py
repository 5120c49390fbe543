"""Write DFT as matrix products, in float32.

The graph computes the matrix itself, so the length may be dynamic. A small matrix of fixed size is folded.
"""

import math

import numpy as np
import onnx_graphsurgeon as gs

from enginebuild.graphs import nodes
from enginebuild.surgery.rewrite import Rewrite
from enginebuild.surgery.writer import NodeWriter

DFT = Rewrite("dft", "DFT becomes matrix products", when="refused")

_LONGEST_DIRECT = 1024
"""A longer transform of fixed length is split in two, since the matrix grows with the square of the length."""

_PHASES = np.array([[0, -math.pi / 2], [math.pi / 2, 0]], np.float32)
"""To multiply by exp(i * a), part p of the input adds cos(a + _PHASES[p, q]) times itself to part q of the output."""


def _has_known_layout(node: gs.Node) -> bool:
    """Whether it is known which axis is transformed, and whether the input is real or complex."""
    x, _, axis = nodes.padded(node, 3)
    return bool(x.shape) and x.shape[-1] in (1, 2) and (axis is None or nodes.value(axis) is not None)


def _axis(node: gs.Node, opset: int) -> int:
    if given := nodes.given(node, 2):
        return int(nodes.value(given).item())
    return int(node.attrs.get("axis", 1 if opset < 20 else -2))


def _length(node: gs.Node, write: NodeWriter, axis: int) -> gs.Tensor:
    """The length of the transform, as a tensor of shape [1]. It is a constant if it is fixed."""
    x, given = nodes.padded(node, 2)
    if given is not None:
        fixed = nodes.value(given)
        if fixed is None:
            return write("Reshape", write.cast(given, np.int64), [1])
        return write.fixed_size(fixed.item())
    size = x.shape[axis]
    from_half = node.attrs.get("inverse") and node.attrs.get("onesided")
    if isinstance(size, int):
        return write.fixed_size(2 * size - 2 if from_half else size)
    return write("Sub", write("Mul", write.axis_size(x, axis), 2), 2) if from_half else write.axis_size(x, axis)


@DFT.rule("DFT", where=_has_known_layout)
def dft(node: gs.Node, write: NodeWriter) -> gs.Tensor:
    x = node.inputs[0]
    axis = _axis(node, write.opset) % len(x.shape)
    inverse = node.attrs.get("inverse", 0)
    from_half = inverse and node.attrs.get("onesided")
    to_half = not inverse and node.attrs.get("onesided")
    length = _length(node, write, axis)
    half_length = write("Add", write("Div", length, 2), 1)
    used = write.at_most(write.axis_size(x, axis), half_length if from_half else length)
    wanted = half_length if to_half else length
    parts = (x.shape[-1], 1 if from_half else 2)

    signals = write.slice(write.move_axis(write.cast(x, np.float32), axis, -2), len(x.shape) - 2, 0, used)
    if from_half:  # the other frequencies stand for their mirror images too
        frequencies = write("Unsqueeze", write.arange(used), axes=[1])
        is_own_mirror = write("Equal", write("Mod", write("Mul", frequencies, 2), length), 0)
        signals = write("Where", is_own_mirror, signals, write("Mul", signals, 2))

    turn = 2 * math.pi if inverse else -2 * math.pi
    factors = _factors(nodes.value(length))
    if factors is None:
        results = _direct(write, signals, _matrix(write, used, wanted, length, turn, parts))
    else:
        padding = write("Concat", [0, 0, 0, 0], write("Sub", length, used), [0], axis=0)
        padded = write("Pad", write("Reshape", signals, write("Concat", [-1], used, [parts[0]], axis=0)), padding)
        results = write.slice(_in_two_steps(write, padded, factors, turn, parts), 1, 0, wanted)
    if inverse:
        results = write("Div", results, write.cast(length, np.float32))
    shape = write("Concat", write.slice(write("Shape", signals), 0, 0, -2), wanted, [parts[1]], axis=0)
    return write.cast(write.move_axis(write("Reshape", results, shape), -2, axis), nodes.dtype(x))


def _factors(length: nodes.Array | None) -> tuple[int, int] | None:
    """The two lengths, as near each other as can be, to split a transform into. None if it is not to be split."""
    if length is None or length.item() <= _LONGEST_DIRECT:
        return None
    first = max(number for number in range(1, math.isqrt(length.item()) + 1) if length.item() % number == 0)
    return (first, length.item() // first) if first > 1 else None


def _matrix(
    write: NodeWriter, inputs: gs.Tensor, outputs: gs.Tensor, length: gs.Tensor, turn: float, parts: tuple[int, int]
) -> gs.Tensor:
    """[inputs * parts, outputs * parts]. Whole turns are removed in integers, so that the angles stay precise."""
    products = write("Mul", write("Unsqueeze", write.arange(inputs), axes=[1]), write.arange(outputs))
    turns = write("Div", write.cast(write("Mod", products, length), np.float32), write.cast(length, np.float32))
    angles = write("Unsqueeze", write("Mul", turns, turn), axes=[1, 3])
    return write("Flatten", write("Cos", write("Add", angles, _PHASES[: parts[0], None, : parts[1]])), axis=2)


def _direct(write: NodeWriter, signals: gs.Tensor, matrix: gs.Tensor) -> gs.Tensor:
    """Transform [..., length, parts]. The result has a row for each signal."""
    return write("MatMul", write("Flatten", signals, axis=-2), matrix)


def _in_two_steps(
    write: NodeWriter, signals: gs.Tensor, factors: tuple[int, int], turn: float, parts: tuple[int, int]
) -> gs.Tensor:
    """Cooley and Tukey's step: lay each of [signals, length, parts] out as a matrix, and transform down and across."""
    rows, columns = factors

    def transposed(matrices: gs.Tensor) -> gs.Tensor:
        return write("Transpose", matrices, perm=[0, 2, 1, 3])

    def along_rows(matrices: gs.Tensor, count: int, length: int, parts: tuple[int, int]) -> gs.Tensor:
        size = write.fixed_size(length)
        results = _direct(write, matrices, _matrix(write, size, size, size, turn, parts))
        return write("Reshape", results, [-1, count, length, parts[1]])

    matrices = write("Reshape", signals, [-1, rows, columns, parts[0]])
    matrices = transposed(along_rows(transposed(matrices), columns, rows, (parts[0], 2)))
    angles = (turn / (rows * columns) * np.outer(np.arange(rows), np.arange(columns)))[..., None]
    straight = write("Mul", matrices, np.cos(angles).astype(np.float32))
    crossed = write("Mul", write("Gather", matrices, [1, 0], axis=3), (np.sin(angles) * [-1, 1]).astype(np.float32))
    matrices = transposed(along_rows(write("Add", straight, crossed), rows, columns, (2, parts[1])))
    return write("Reshape", matrices, [-1, rows * columns, parts[1]])
