"""Write RoiAlign with Gather and MatMul, for TensorRT-RTX, whose plugin for it is not used: see trt/build.py.

GridSample would be shorter. But its grid has the type of the features, which is too coarse in 16 bits, and it can't
take each box from another image. Here positions are computed in float32 whatever the features' type.
"""

from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from enginebuild.graphs import nodes
from enginebuild.surgery.rewrite import Rewrite
from enginebuild.surgery.writer import NodeWriter

ROI_ALIGN = Rewrite("roi_align", "RoiAlign becomes a weighted sum of gathered pixels", when="refused", opset=11)

_SAMPLES_NEAR_A_PIXEL = 5
"""With no `sampling_ratio`, a bin's samples are over half a pixel apart. So this many in a row span a pixel's reach."""

_MOST_UNROLLED = 2
"""Up to this `sampling_ratio`, each sample has nodes of its own. TensorRT is slow to reduce over a short inner axis."""


class _Bins(NamedTuple):
    """How the boxes are divided along one axis, in pixels of the feature map. All are float32."""

    starts: gs.Tensor
    """[boxes, bins, 1]"""
    size: gs.Tensor
    """[boxes, 1, 1]"""
    map_length: gs.Tensor
    """[1]"""


class _Neighbour(NamedTuple):
    """For each sample, one of the two pixels around it on one axis."""

    index: gs.Tensor
    weight: gs.Tensor


def _bins(node: gs.Node, write: NodeWriter) -> tuple[_Bins, _Bins]:
    """The bins down and across."""
    x, boxes = node.inputs[:2]
    default_mode = "half_pixel" if write.opset >= 16 else "output_half_pixel"
    half_pixel = node.attrs.get("coordinate_transformation_mode", default_mode) == "half_pixel"
    corners = write("Mul", write.in_float32(boxes), node.attrs.get("spatial_scale", 1.0))
    if half_pixel:
        corners = write("Sub", corners, 0.5)
    corners = write("Unsqueeze", corners, axes=[2])

    def along(map_axis: int, column: int, count: int) -> _Bins:
        start = write.slice(corners, 1, column, column + 1)
        length = write("Sub", write.slice(corners, 1, column + 2, column + 3), start)
        if not half_pixel:
            length = write("Max", length, 1)
        size = write("Div", length, count)
        starts = write("Add", start, write("Mul", size, np.arange(count, dtype=np.float32)[:, None]))
        return _Bins(starts, size, write.cast(write.axis_size(x, map_axis), np.float32))

    return along(2, 1, node.attrs.get("output_height", 1)), along(3, 0, node.attrs.get("output_width", 1))


def _onto_map(write: NodeWriter, positions: gs.Tensor, map_length: gs.Tensor) -> tuple[gs.Tensor, gs.Tensor]:
    """The positions clamped to the map, and whether each is over a pixel outside it, where a sample counts as 0."""
    outside = write("Or", write("Less", positions, -1), write("Greater", positions, map_length))
    return write("Min", write("Max", positions, 0), write("Sub", map_length, 1)), outside


def _neighbours(write: NodeWriter, bins: _Bins, ratio: int, share: float, new_axes: list[int]) -> list[_Neighbour]:
    """The pixels before and after each sample, whose weights add up to `share`.

    They are [boxes, bins, samples], unsqueezed at `new_axes`. Each has either one sample of a bin, or all.
    """
    centres = np.arange(ratio, dtype=np.float32) + 0.5
    found = []
    for samples in np.split(centres, ratio if ratio <= _MOST_UNROLLED else 1):
        offsets = write("Div", write("Mul", bins.size, samples), ratio)
        positions = write("Unsqueeze", write("Add", bins.starts, offsets), axes=new_axes)
        positions, outside = _onto_map(write, positions, bins.map_length)
        before = write("Floor", positions)
        fraction = write("Mul", write("Sub", positions, before), share)
        for pixel, weight in ((before, write("Sub", share, fraction)), (write("Ceil", positions), fraction)):
            found.append(_Neighbour(write.cast(pixel, np.int32), write("Where", outside, 0, weight)))
    return found


def _has_fixed_samples(node: gs.Node) -> bool:
    return bool(node.attrs.get("sampling_ratio", 0) > 0)


@ROI_ALIGN.rule("RoiAlign", where=_has_fixed_samples)
def fixed_samples(node: gs.Node, write: NodeWriter) -> gs.Tensor:
    """The map becomes a table with a row for each pixel, so that one Gather reads all channels of a pixel together."""
    x, _, images = node.inputs
    ratio = node.attrs["sampling_ratio"]
    # In max mode ONNX takes the largest of the four weighted pixels, and not their sum.
    is_max = node.attrs.get("mode") == "max"
    share = 1 if is_max else 1 / ratio
    down, across = _bins(node, write)
    table = write("Flatten", write("Transpose", x, perm=[0, 2, 3, 1]), axis=3)
    height = write.cast(down.map_length, np.int32)
    width = write.cast(across.map_length, np.int32)
    first_rows = write("Unsqueeze", write("Mul", write.cast(images, np.int32), height), axes=[1, 2, 3, 4])

    # The axes are: boxes, bins down, bins across, samples down, samples across, and at last channels.
    columns = _neighbours(write, across, ratio, share, new_axes=[1, 3])
    terms = []
    for row in _neighbours(write, down, ratio, share, new_axes=[2, 4]):
        row_start = write("Mul", write("Add", first_rows, row.index), width)
        for column in columns:
            pixels = write("Gather", table, write("Add", row_start, column.index))
            weight = write.cast(write("Mul", row.weight, column.weight), nodes.dtype(x))
            terms.append(write("Mul", pixels, write("Unsqueeze", weight, axes=[5])))

    pooled = reduce(partial(write, "Max" if is_max else "Add"), terms)
    if ratio <= _MOST_UNROLLED:
        pooled = write("Squeeze", pooled, axes=[3, 4])
    else:
        pooled = write("ReduceMax" if is_max else "ReduceSum", pooled, axes=[3, 4], keepdims=0)
    return write("Transpose", pooled, perm=[0, 3, 1, 2])


def _pixel_weights(write: NodeWriter, bins: _Bins, length: gs.Tensor) -> gs.Tensor:
    """[boxes, bins, pixels]: how much each pixel of one axis adds to each bin, if a bin has one sample a pixel."""
    count = write("Ceil", bins.size)
    divisor = write("Max", count, 1)
    spacing = write("Div", bins.size, divisor)
    pixels = write.cast(write.arange(length), np.float32)
    distance = write("Sub", write("Sub", pixels, 1), bins.starts)
    first_sample = write("Max", write("Floor", write("Sub", write("Div", distance, spacing), 0.5)), 0)

    terms = []
    for step in range(_SAMPLES_NEAR_A_PIXEL):
        sample = write("Add", first_sample, step)
        offset = write("Div", write("Mul", write("Add", sample, 0.5), bins.size), divisor)
        position, outside = _onto_map(write, write("Add", bins.starts, offset), bins.map_length)
        nearness = write("Relu", write("Sub", 1, write("Abs", write("Sub", position, pixels))))
        counts = write("And", write("Less", sample, count), write("Not", outside))
        terms.append(write("Where", counts, nearness, 0))
    return write("Div", reduce(partial(write, "Add"), terms), divisor)


@ROI_ALIGN.rule("RoiAlign", where=lambda node: node.attrs.get("mode", "avg") == "avg")
def samples_by_box_size(node: gs.Node, write: NodeWriter) -> gs.Tensor:
    """The number of samples depends on the data. But their mean is one matrix product down, and one across."""
    x, _, images = node.inputs
    dtype = nodes.dtype(x)
    down, across = _bins(node, write)
    row_weights = _pixel_weights(write, down, write.axis_size(x, 2))
    column_weights = _pixel_weights(write, across, write.axis_size(x, 3))

    # The images are stacked, and a box gives no weight to the rows of another image.
    image_numbers = write("Unsqueeze", write.arange(write.axis_size(x, 0)), axes=[1])
    is_own_image = write("Equal", write("Unsqueeze", images, axes=[1, 2, 3]), image_numbers)
    row_weights = write("Where", is_own_image, write("Unsqueeze", row_weights, axes=[2]), 0)
    stacked = write("Flatten", write("Transpose", x, perm=[0, 2, 1, 3]), axis=2)
    strips = write("MatMul", write.cast(write("Flatten", row_weights, axis=2), dtype), stacked)

    bins_down = [node.attrs.get("output_height", 1)]
    strips = write(
        "Reshape", strips, write("Concat", [-1], bins_down, write.axis_size(x, 1), write.axis_size(x, 3), axis=0)
    )
    column_weights = write("Unsqueeze", write("Transpose", column_weights, perm=[0, 2, 1]), axes=[1])
    return write("Transpose", write("MatMul", strips, write.cast(column_weights, dtype)), perm=[0, 2, 1, 3])
