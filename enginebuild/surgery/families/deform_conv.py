"""Write DeformConv as a gather of what each tap reads, and then a 1 x 1 Conv. Positions are computed in float32."""

import math
from functools import partial, reduce

import numpy as np
import onnx_graphsurgeon as gs

from enginebuild.graphs import nodes
from enginebuild.surgery.rewrite import Rewrite
from enginebuild.surgery.writer import NodeWriter

DEFORM_CONV = Rewrite("deform_conv", "DeformConv becomes a gather of its taps and a 1 x 1 Conv", when="refused")


def _positions(node: gs.Node, write: NodeWriter) -> list[gs.Tensor]:
    """For each axis of the image, where the taps read: [batch, offset groups, taps, *output size]."""
    _, weights, offsets = node.inputs[:3]
    kernel = weights.shape[2:]
    rank = len(kernel)
    shape = [-1, node.attrs.get("offset_group", 1), math.prod(kernel), rank]
    output_size = write.slice(write("Shape", offsets), 0, 2, 2 + rank)
    by_axis = write("Reshape", write.in_float32(offsets), write("Concat", shape, output_size, axis=0))

    positions = []
    for axis, taps in enumerate(np.indices(kernel, np.float32)):
        from_window = taps * node.attrs.get("dilations", [1] * rank)[axis] - node.attrs.get("pads", [0] * rank)[axis]
        windows = write.cast(write.arange(write.axis_size(offsets, 2 + axis)), np.float32)
        windows = write("Mul", windows, node.attrs.get("strides", [1] * rank)[axis])
        windows = write("Reshape", windows, [-1] + [1] * (rank - 1 - axis))
        undeformed = write("Add", windows, from_window.reshape([-1] + [1] * rank))
        positions.append(write("Add", undeformed, write("Gather", by_axis, np.int64(axis), axis=3)))
    return positions


def _neighbours(write: NodeWriter, positions: gs.Tensor, size: gs.Tensor) -> list[tuple[gs.Tensor, gs.Tensor]]:
    """The index and the weight of the pixel before each position, and of the one after. Outside, the weight is 0."""
    last = write.cast(write("Sub", size, 1), np.float32)
    before = write("Floor", positions)
    fraction = write("Sub", positions, before)
    found = []
    for pixel, weight in ((before, write("Sub", 1, fraction)), (write("Add", before, 1), fraction)):
        clamped = write("Min", write("Max", pixel, 0), last)
        found.append((write.cast(clamped, np.int32), write("Where", write("Equal", pixel, clamped), weight, 0)))
    return found


@DEFORM_CONV.rule("DeformConv", where=lambda node: nodes.is_static(node.inputs[1].shape))
def deform_conv(node: gs.Node, write: NodeWriter) -> gs.Tensor:
    x, weights, offsets, bias, mask = nodes.padded(node, 5)
    filters, channels_per_group, *kernel = weights.shape
    rank = len(kernel)
    groups = node.attrs.get("group", 1)
    offset_groups = node.attrs.get("offset_group", 1)
    channels = channels_per_group * groups
    output_size = write.slice(write("Shape", offsets), 0, 2, 2 + rank)

    # The table has a row for each pixel of each plane, which is one offset group of one image.
    planes = write("Reshape", x, [0, offset_groups, channels // offset_groups, -1])
    table = write("Flatten", write("Transpose", planes, perm=[0, 1, 3, 2]), axis=3)
    plane_numbers = write.cast(write.arange(write("Mul", write.axis_size(x, 0), offset_groups)), np.int32)
    first_index = write("Reshape", plane_numbers, [-1, offset_groups] + [1] * (1 + rank))
    if mask is None:
        first_weight = write.constant(np.float32(1))
    else:
        mask_shape = write("Concat", [-1, offset_groups, math.prod(kernel)], output_size, axis=0)
        first_weight = write("Reshape", write.cast(mask, np.float32), mask_shape)

    corners = [(first_index, first_weight)]
    for axis, positions in enumerate(_positions(node, write)):
        size = write.cast(write.axis_size(x, 2 + axis), np.int32)
        neighbours = _neighbours(write, positions, size)
        corners = [
            (write("Add", write("Mul", index, size), pixel), write("Mul", weight, share))
            for index, weight in corners
            for pixel, share in neighbours
        ]
    terms = []
    for index, weight in corners:
        for_all_channels = write("Unsqueeze", write.cast(weight, nodes.dtype(x)), axes=[3 + rank])
        terms.append(write("Mul", write("Gather", table, index), for_all_channels))

    taps = write.move_axis(reduce(partial(write, "Add"), terms), -1, 2)
    taps = write("Reshape", taps, write("Concat", [-1, channels * math.prod(kernel)], output_size, axis=0))
    return write("Conv", taps, write("Reshape", weights, [filters, -1] + [1] * rank), bias, group=groups)
