"""Exact greedy NMS from ordinary operators.

Taking one box at a time needs a trip of a Loop for each. Comparing all boxes at once needs memory for every pair, and
keeping only the best few thousand beforehand would be silently wrong for a crowded picture. So the candidates are
taken in chunks, the best first, until enough are kept or none is left. That is usually one chunk.

Within a chunk, a box is kept if no better box that is kept overlaps it. Starting from all boxes and applying that rule
again and again settles them from the best down, and it takes a handful of rounds.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from enginebuild.surgery.detection import tensors
from enginebuild.surgery.detection.tensors import LOWEST
from enginebuild.surgery.writer import NodeWriter

_SMALLEST_CHUNK = 256
_LARGEST_CHUNK = 2048

_ROUNDS_IN_A_TRIP = 4
"""The host waits for the GPU after each trip of a Loop, and that takes longer than a round."""

_Body = Callable[[NodeWriter, list[gs.Tensor]], tuple[gs.Tensor, list[gs.Tensor]]]
"""Writes one trip. From the carried values, it gives flags of which any one asks for another trip, and new values."""


@dataclass(frozen=True)
class Candidates:
    """Boxes in groups, such as one for each picture and class. Only boxes of one group suppress each other."""

    scores: gs.Tensor
    """[groups, boxes]. A box that is no candidate has LOWEST."""
    corners: gs.Tensor
    """[rows, 4], the lower corner first. Groups may share rows."""
    first_rows: gs.Tensor
    """[groups, 1]: where each group's boxes start in `corners`."""
    iou: gs.Tensor


def suppress(write: NodeWriter, candidates: Candidates, most: int) -> tuple[gs.Tensor, gs.Tensor]:
    """The indices [groups, most] of the boxes that are kept, the best first, and how many [groups, 1] there are."""
    scores = candidates.scores
    groups = write.axis_size(scores, 0)
    chunk = min(max(4 * most, _SMALLEST_CHUNK), _LARGEST_CHUNK)
    boxes = scores.shape[1]
    if isinstance(boxes, int):
        chunk = min(chunk, boxes)
    else:  # TopK needs at least a chunk of them
        scores = write("Concat", scores, _filled(write, np.float32(LOWEST), groups, chunk), axis=1)

    def trip(body: NodeWriter, carried: list[gs.Tensor]) -> tuple[gs.Tensor, list[gs.Tensor]]:
        return _take_chunk(body, candidates, carried, chunk, most)

    # The columns after `most` take the boxes of a chunk that are not kept.
    initial = [scores, _filled(write, np.int64(0), groups, most + chunk), _filled(write, np.int64(0), groups, 1)]
    _, kept, count = trip(write, initial)[1] if chunk == boxes else _do_while(write, trip, initial)
    return write.slice(kept, 1, 0, most), count


def _take_chunk(
    write: NodeWriter, candidates: Candidates, carried: list[gs.Tensor], chunk: int, most: int
) -> tuple[gs.Tensor, list[gs.Tensor]]:
    """Decide on the best candidates that are left. `carried` has the scores, the kept indices and their count."""
    scores, kept, count = carried
    best, indices = write.multi_output("TopK", 2, scores, [chunk], axis=1)
    is_candidate = write("Greater", best, LOWEST)
    boxes = _corners_at(write, candidates, write("Where", is_candidate, indices, 0))

    is_filled = write("Less", np.arange(most, dtype=np.int64)[np.newaxis], count)
    earlier_boxes = _corners_at(write, candidates, write.slice(kept, 1, 0, most))
    overlaps_earlier = write.cast(_overlaps(write, boxes, earlier_boxes, candidates.iou), np.float32)
    survives = _without_overlapped(
        write, write.cast(is_candidate, np.float32), overlaps_earlier, write.cast(is_filled, np.float32)
    )
    is_kept = write("Greater", _settle(write, boxes, survives, candidates.iou, chunk), 0.5)

    totals = write("Add", count, write("CumSum", write.cast(is_kept, np.int64), np.int64(1)))
    fits = write("And", is_kept, write("Less", totals, most + 1))
    places = write("Where", fits, write("Sub", totals, 1), np.arange(most, most + chunk, dtype=np.int64)[np.newaxis])
    kept = write("ScatterElements", kept, places, indices, axis=1)
    count = write("Add", count, tensors.count_true(write, fits, axis=1))
    scores = write("ScatterElements", scores, indices, write("Min", best, LOWEST), axis=1)
    may_have_more = write.slice(is_candidate, 1, chunk - 1, chunk)
    return write("And", may_have_more, write("Less", count, most)), [scores, kept, count]


def _settle(write: NodeWriter, boxes: gs.Tensor, survives: gs.Tensor, iou: gs.Tensor, chunk: int) -> gs.Tensor:
    """Of the sorted boxes for which `survives` is 1, those that NMS keeps, as ones among zeros."""
    ranks = np.arange(chunk, dtype=np.int32)
    is_better = write("Less", ranks[np.newaxis], ranks[:, np.newaxis])
    overlaps_better = write.cast(write("And", _overlaps(write, boxes, boxes, iou), is_better), np.float32)

    def trip(body: NodeWriter, carried: list[gs.Tensor]) -> tuple[gs.Tensor, list[gs.Tensor]]:
        rounds = [carried[0]]
        for _ in range(_ROUNDS_IN_A_TRIP):
            rounds.append(_without_overlapped(body, survives, overlaps_better, rounds[-1]))
        return body("Not", body("Equal", rounds[-1], rounds[-2])), [rounds[-1]]

    return _do_while(write, trip, [survives])[0]


def _without_overlapped(write: NodeWriter, flags: gs.Tensor, overlaps: gs.Tensor, others: gs.Tensor) -> gs.Tensor:
    """`flags` [groups, m], cleared for each box that `overlaps` [groups, m, n] one of `others` [groups, n].

    All three hold 0 and 1 as floats.
    """
    hits = write("Mul", overlaps, write("Unsqueeze", others, axes=[1]))
    return write("Mul", flags, write("Sub", 1.0, write("ReduceMax", hits, axes=[2], keepdims=0)))


def _overlaps(write: NodeWriter, first: gs.Tensor, second: gs.Tensor, iou: gs.Tensor) -> gs.Tensor:
    """Whether each box of `first` [groups, m, 4] has more than this IoU with each of `second`: [groups, m, n]."""
    down = [write.slice(first, 2, index, index + 1) for index in range(4)]
    transposed = write("Transpose", second, perm=[0, 2, 1])
    across = [write.slice(transposed, 1, index, index + 1) for index in range(4)]

    def shared_length(axis: int) -> gs.Tensor:
        start = write("Max", down[axis], across[axis])
        end = write("Min", down[axis + 2], across[axis + 2])
        return write("Relu", write("Sub", end, start))

    def area(x1: gs.Tensor, y1: gs.Tensor, x2: gs.Tensor, y2: gs.Tensor) -> gs.Tensor:
        return write("Mul", write("Sub", x2, x1), write("Sub", y2, y1))

    intersection = write("Mul", shared_length(0), shared_length(1))
    union = write("Sub", write("Add", area(*down), area(*across)), intersection)
    return write("Greater", intersection, write("Mul", union, iou))


def _corners_at(write: NodeWriter, candidates: Candidates, indices: gs.Tensor) -> gs.Tensor:
    return write("Gather", candidates.corners, write("Add", indices, candidates.first_rows))


def _filled(write: NodeWriter, value: np.generic, groups: gs.Tensor, columns: int) -> gs.Tensor:
    return write("Expand", value, write("Concat", groups, [columns], axis=0))


def _do_while(write: NodeWriter, trip: _Body, initial: Sequence[gs.Tensor]) -> list[gs.Tensor]:
    """A Loop that makes at least one trip. Returns the last of the carried values."""
    body = NodeWriter(write.stem, write.names, write.opset)
    number = gs.Variable(body.fresh_name("trip"), np.dtype(np.int64), [])
    condition = gs.Variable(body.fresh_name("condition"), np.dtype(np.bool_), [])
    carried = [gs.Variable(body.fresh_name("carried"), tensor.dtype, tensor.shape) for tensor in initial]
    flags, results = trip(body, carried)
    goes_on = body("Greater", body("ReduceMax", body.cast(flags, np.float32), keepdims=0), 0.5)
    inputs = [number, condition, *carried]
    graph = gs.Graph(body.new_nodes, inputs, [goes_on, *results], body.fresh_name("body"), opset=write.opset)
    return write.multi_output("Loop", len(initial), None, np.True_, *initial, body=graph)
