"""Write the operators that some builders lack in terms of others. The result is slower, so these wait for a refusal."""

from typing import NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from enginebuild.errors import StepError
from enginebuild.graphs import nodes
from enginebuild.surgery import definitions, folding, structure
from enginebuild.surgery.definitions import DEFINITION
from enginebuild.surgery.rewrite import Rewrite
from enginebuild.surgery.writer import NodeWriter

ANTIALIAS = Rewrite("resize_antialias", "an antialiased Resize becomes one matrix product an axis", when="refused")
RESIZE_MODE = Rewrite("resize_mode", "a Resize in a mode that TensorRT lacks becomes matrix products", when="refused")
COL2IM = Rewrite("col2im", "Col2Im becomes a ConvTranspose", when="refused")

_DEFINED_BY_ONNX = [
    "AffineGrid",
    "Attention",
    "BlackmanWindow",
    "CenterCropPad",
    "GroupNormalization",
    "HammingWindow",
    "HannWindow",
    "Mish",
    "NegativeLogLikelihoodLoss",
    "RMSNormalization",
    "RotaryEmbedding",
    "SoftmaxCrossEntropyLoss",
    "Swish",
]
"""Operators whose definitions are tried before fp32 is. Any other's is the last resort: see definitions.py."""


class _AxisResize(NamedTuple):
    """How to resize the last axis of a [1, 1, n, n] matrix as a Resize does one axis. It has `scales` or `sizes`."""

    scales: nodes.Array | None = None
    sizes: list[int] | None = None
    roi: nodes.Array | None = None
    """Only if the node crops the axis."""


def _axis_resizes(node: gs.Node) -> dict[int, _AxisResize] | None:
    """What a Resize does to each axis that it changes; None unless the lengths of all those axes are known."""
    input_shape = node.inputs[0].shape
    output_shape = node.outputs[0].shape
    scales = nodes.value(nodes.given(node, 2))
    if input_shape is None or output_shape is None:
        return None
    uses_scales = scales is not None and scales.size > 0
    crops = node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"

    resizes = {}
    for index, axis in enumerate(node.attrs.get("axes", range(len(input_shape)))):
        old = input_shape[axis]
        new = output_shape[axis]
        if uses_scales:
            unchanged = scales[index] == 1
        elif old is None or new is None:
            unchanged = axis == 0  # no one resizes the batch
        else:
            unchanged = old == new
        start, end = nodes.value(node.inputs[1]).reshape(2, -1)[:, index] if crops else (0, 1)
        if unchanged and (start, end) == (0, 1):
            continue
        roi = np.array([0, 0, 0, start, 1, 1, 1, end], np.float32) if crops else None
        if not nodes.is_static((old, new)):
            return None
        if uses_scales:
            resizes[axis] = _AxisResize(scales=np.array([1, 1, 1, scales[index]], np.float32), roi=roi)
        else:
            resizes[axis] = _AxisResize(sizes=[1, 1, old, new], roi=roi)
    return resizes


def _is_supported_antialias(node: gs.Node) -> bool:
    stretches = node.attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    crops = node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if not node.attrs.get("antialias") or not stretches or crops:
        return False
    return _axis_resizes(node) is not None


@ANTIALIAS.rule("Resize", where=_is_supported_antialias)
def by_matrices(node: gs.Node, write: NodeWriter) -> gs.Tensor:
    x = node.inputs[0]
    resizes = _axis_resizes(node)
    assert resizes is not None  # the rule matched
    for axis, resize in resizes.items():
        weights = _resize_weights(write, node, axis, resize).astype(nodes.dtype(x))
        x = write.move_axis(x, axis, -1)
        x = write("MatMul", x, weights)
        if resize.roi is not None and not weights.any(axis=0).all():
            x = write("Where", weights.any(axis=0), x, node.attrs.get("extrapolation_value", 0.0))
        x = write.move_axis(x, -1, axis)
    return x


def _has_refused_mode(node: gs.Node) -> bool:
    mode = node.attrs.get("coordinate_transformation_mode")
    if mode == "tf_crop_and_resize":
        if nodes.value(nodes.given(node, 1)) is None:
            return False
    elif mode != "half_pixel_symmetric":
        return False
    return node.attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch" and _axis_resizes(node) is not None


resize_mode = RESIZE_MODE.rule("Resize", where=_has_refused_mode)(by_matrices.apply)


def _resize_weights(write: NodeWriter, node: gs.Node, axis: int, resize: _AxisResize) -> nodes.Array:
    """The matrix that resizes one axis. Resizing is linear, so in any mode that is the resized identity matrix."""
    identity = np.eye(node.inputs[0].shape[axis], dtype=np.float32)[None, None]
    attrs = {key: value for key, value in node.attrs.items() if key not in ("axes", "extrapolation_value")}
    write("Resize", identity, roi=resize.roi, scales=resize.scales, sizes=resize.sizes, **attrs)
    probe = write.new_nodes.pop()  # it is run now, and is no part of the graph
    results = folding.evaluate(probe, write.opset)
    if results is None:
        raise StepError(f"onnxruntime can't compute the weights of {nodes.describe(node)}")
    structure.detach(probe)
    return np.asarray(results[0][0, 0])


def _has_fixed_blocks(node: gs.Node) -> bool:
    """Whether a Col2Im's image shape, block shape and number of channels are all known."""
    if any(nodes.value(tensor) is None for tensor in node.inputs[1:]):
        return False
    x = node.inputs[0]
    return nodes.rank(x) == 3 and isinstance(x.shape[1], int)


@COL2IM.rule("Col2Im", where=_has_fixed_blocks)
def col2im(node: gs.Node, write: NodeWriter) -> gs.Tensor:
    """A one-hot kernel puts each element of a block in its place, and sums where blocks overlap."""
    x = node.inputs[0]
    image_shape = nodes.value(node.inputs[1])
    block_shape = nodes.value(node.inputs[2])
    rank = len(image_shape)
    block_elements = int(block_shape.prod())
    strides = np.array(node.attrs.get("strides", [1] * rank))
    dilations = np.array(node.attrs.get("dilations", [1] * rank))
    pads_before, pads_after = np.array(node.attrs.get("pads", [0] * 2 * rank)).reshape(2, rank)

    # The dilation is in the kernel, as TensorRT-RTX can't stride and dilate at once.
    kernel_shape = dilations * (block_shape - 1) + 1
    kernel = np.zeros((block_elements, 1, *kernel_shape), nodes.dtype(x))
    taps = tuple(slice(None, None, step) for step in (1, 1, *dilations))
    kernel[taps] = np.eye(block_elements).reshape(block_elements, 1, *block_shape)

    # On each axis: how many strides fit in the padded image, and how many pixels the last block leaves uncovered.
    stride_counts, uncovered = np.divmod(image_shape + pads_before + pads_after - kernel_shape, strides)
    blocks = write("Reshape", x, [-1, block_elements, *(stride_counts + 1).tolist()])
    y = write("ConvTranspose", blocks, kernel, strides=strides.tolist())
    if uncovered.any():
        pads_at_start = [0] * (2 + rank)
        pads_at_end = [0, 0, *uncovered.tolist()]
        y = write("Pad", y, pads_at_start + pads_at_end)
    if pads_before.any() or pads_after.any():
        image_axes = list(range(2, 2 + rank))
        y = write("Slice", y, pads_before.tolist(), (pads_before + image_shape).tolist(), image_axes)
    channels = x.shape[1] // block_elements
    return write("Reshape", y, [-1, channels, *image_shape.tolist()])


def _returns_statistics(node: gs.Node) -> bool:
    return len(node.outputs) > 1


defined_by_onnx = DEFINITION.rule(*_DEFINED_BY_ONNX)(definitions.inline)
layer_norm_with_statistics = DEFINITION.rule("LayerNormalization", where=_returns_statistics)(definitions.inline)
