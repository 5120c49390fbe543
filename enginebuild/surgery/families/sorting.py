"""Write a TopK that keeps more results than TensorRT's layer can. A sort exports as a TopK of the whole axis."""

import numpy as np
import onnx_graphsurgeon as gs

from enginebuild.graphs import nodes
from enginebuild.surgery.rewrite import Rewrite
from enginebuild.surgery.writer import NodeWriter

LARGE_TOPK = Rewrite("large_topk", "a TopK past TensorRT's limit is done in parts", when="refused", opset=11)

_MOST_RESULTS = 3840
"""What TensorRT's layer keeps at most."""

MOST_IN_PASSES = 64 * _MOST_RESULTS
"""A larger fixed K is not rewritten, as each pass takes about 20 nodes."""


def _has_large_fixed_k(node: gs.Node) -> bool:
    k = nodes.value(nodes.given(node, 1))
    fixed = node.attrs.get("k", 0) if k is None else k.item()
    return bool(node.inputs[0].shape) and _MOST_RESULTS < fixed <= MOST_IN_PASSES


def _positions(write: NodeWriter, rows: gs.Tensor) -> gs.Tensor:
    """The position of each element along the last axis, as int32."""
    return write("Expand", write.cast(write.arange(write.axis_size(rows, -1)), np.int32), write("Shape", rows))


def _results(node: gs.Node, write: NodeWriter, rows: gs.Tensor, order: gs.Tensor) -> list[gs.Tensor]:
    """The node's values and indices, from the positions that it picks along the last axis of `rows`."""
    results = (write("GatherElements", rows, order, axis=-1), write.cast(order, np.int64))
    return [write.move_axis(result, -1, node.attrs.get("axis", -1)) for result in results]


@LARGE_TOPK.rule("TopK", where=_has_large_fixed_k)
def in_passes(node: gs.Node, write: NodeWriter) -> list[gs.Tensor]:
    """Each pass takes what it picks out of the rows. Masking it would pick it again, if the rows hold infinities."""
    rows = write.move_axis(node.inputs[0], node.attrs.get("axis", -1), -1)
    k = nodes.value(node.inputs[1]).item()
    remaining = _positions(write, rows)
    picked = []
    for start in range(0, k, _MOST_RESULTS):
        count = min(_MOST_RESULTS, k - start)
        values = write("GatherElements", rows, remaining, axis=-1)
        _, best = write.multi_output("TopK", 2, values, [count], largest=node.attrs.get("largest"))
        picked.append(write("GatherElements", remaining, best, axis=-1))

        # The others move to the front, in their order. Those that were picked go to the last place, which is cut off.
        ones = write("Expand", np.int32(1), write("Shape", remaining))
        stays = write("ScatterElements", ones, best, write("Expand", np.int32(0), write("Shape", best)), axis=-1)
        last = write.cast(write("Sub", write.axis_size(remaining, -1), 1), np.int32)
        places = write("Where", write("Equal", stays, 0), last, write("Sub", write("CumSum", stays, np.int64(-1)), 1))
        remaining = write.slice(write("ScatterElements", remaining, places, remaining, axis=-1), -1, 0, -count)
    return _results(node, write, rows, write("Concat", *picked, axis=-1))


def _has_dynamic_k(node: gs.Node) -> bool:
    k = nodes.given(node, 1)
    return bool(node.inputs[0].shape) and k is not None and nodes.value(k) is None


@LARGE_TOPK.rule("TopK", where=_has_dynamic_k, only_if_named=True)
def by_ranks(node: gs.Node, write: NodeWriter) -> list[gs.Tensor]:
    """The number of passes is not known, so each element's rank is counted. That compares all pairs."""
    rows = write.move_axis(node.inputs[0], node.attrs.get("axis", -1), -1)
    keys = rows
    largest = node.attrs.get("largest", 1)
    if nodes.type_name(rows) in nodes.FLOATS:  # NaN has no rank, and would leave a place empty
        keys = write("Where", write("IsNaN", rows), np.inf, rows)
    positions = write.arange(write.axis_size(rows, -1))
    own = write("Unsqueeze", keys, axes=[-1])
    others = write("Unsqueeze", keys, axes=[-2])
    is_earlier = write("Less", positions, write("Unsqueeze", positions, axes=[1]))
    wins_tie = write("And", write("Equal", others, own), is_earlier)
    is_ahead = write("Or", write("Greater" if largest else "Less", others, own), wins_tie)
    ranks = write("ReduceSum", write.cast(is_ahead, np.int32), axes=[-1], keepdims=0)
    order = write("ScatterElements", ranks, ranks, _positions(write, rows), axis=-1)
    return _results(node, write, rows, write.slice(order, -1, 0, node.inputs[1]))
