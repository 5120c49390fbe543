"""Write the determinant and the inverse of small matrices as Gauss-Jordan elimination, unrolled, in float32.

Each step is a matrix product. It is written as a sum, since TensorRT may round a MatMul to TF32. Plain row operations
would do less work, but TensorRT fuses them all, in a time that grows exponentially with the number of steps.
"""

from functools import partial, reduce

import numpy as np
import onnx_graphsurgeon as gs

from enginebuild.graphs import nodes
from enginebuild.surgery.rewrite import Rewrite
from enginebuild.surgery.writer import NodeWriter

ELIMINATION = Rewrite("elimination", "Det and Inverse become Gauss-Jordan elimination", when="refused", opset=11)

MOST_ROWS = 32
"""Each row takes about 20 nodes."""


def _size(node: gs.Node) -> int | None:
    """The number of rows of the matrices, if that is fixed."""
    return next((dim for dim in (node.inputs[0].shape or [])[-2:] if isinstance(dim, int)), None)


def _is_small(node: gs.Node) -> bool:
    return 0 < (_size(node) or 0) <= MOST_ROWS


def _eliminate(write: NodeWriter, matrices: gs.Tensor, size: int) -> tuple[gs.Tensor, list[gs.Tensor]]:
    """The matrices with their first `size` columns made the identity, and the pivots, negated where rows swapped."""
    row_axis = len(matrices.shape) - 2
    rows = np.arange(size, dtype=np.float32)[:, None]
    identity = np.eye(size, dtype=np.float32)
    pivots = []
    for step in range(size):
        # The pivot is the largest in this column, of the rows that have had none.
        column = write.slice(matrices, row_axis + 1, step, step + 1)
        magnitudes = write("Where", rows < step, -1, write("Abs", column))
        is_smaller = write("Less", magnitudes, write("ReduceMax", magnitudes, axes=[row_axis]))
        chosen = write("ReduceMin", write("Where", is_smaller, np.float32(size), rows), axes=[row_axis])
        is_chosen = write("Equal", chosen, rows)
        pivot = write("ReduceSum", write("Where", is_chosen, column, 0), axes=[row_axis])
        pivots.append(write("Where", write("Equal", chosen, step), pivot, write("Neg", pivot)))

        # One matrix swaps the pivot's row into place, scales it, and takes it from the others.
        swap = write("Where", is_chosen, identity[step], identity)
        swapped = write("Where", is_chosen, write.slice(column, row_axis, step, step + 1), column)
        numerators = write("Where", rows == step, 1, write("Neg", swapped))
        multiples = write("Div", numerators, write("Where", write("Equal", pivot, 0), 1, pivot))
        operation = write("Where", write("Equal", chosen, rows.T), multiples, write("Where", rows == step, 0, swap))
        terms = write("Mul", write("Unsqueeze", operation, axes=[-1]), write("Unsqueeze", matrices, axes=[-3]))
        matrices = write("ReduceSum", terms, axes=[-2], keepdims=0)
    return matrices, pivots


@ELIMINATION.rule("Det", where=_is_small)
def determinant(node: gs.Node, write: NodeWriter) -> gs.Tensor:
    x = node.inputs[0]
    _, pivots = _eliminate(write, write.cast(x, np.float32), _size(node) or 0)
    determinants = reduce(partial(write, "Mul"), pivots)
    return write.cast(write("Squeeze", determinants, axes=[-2, -1]), nodes.dtype(x))


@ELIMINATION.rule("com.microsoft.Inverse", where=_is_small)
def inverse(node: gs.Node, write: NodeWriter) -> gs.Tensor:
    """A matrix that has a pivot of 0 has no inverse, and gives NaN."""
    x = node.inputs[0]
    size = _size(node) or 0
    column_axis = len(x.shape) - 1
    identities = write("Expand", np.eye(size, dtype=np.float32), write("Shape", x))
    matrices, pivots = _eliminate(write, write("Concat", write.cast(x, np.float32), identities, axis=column_axis), size)
    is_singular = reduce(partial(write, "Or"), [write("Equal", pivot, 0) for pivot in pivots])
    inverses = write("Where", is_singular, np.nan, write.slice(matrices, column_axis, size, 2 * size))
    return write.cast(inverses, nodes.dtype(x))
