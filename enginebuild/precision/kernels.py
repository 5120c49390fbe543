"""Which layers TensorRT has no fast quantised kernel for. The limits are those of NVIDIA's Model Optimizer.

Such a layer builds, but runs slower than it would in fp16, and loses accuracy for nothing.
"""

import math

from enginebuild.precision.layers import Layer

_CHANNELS = 16
"""The width of a Tensor Core's tile."""

_MAX_FP8_KERNEL = 32
"""The most elements that the window of an fp8 convolution may have."""


def lacks_fp8_kernel(layer: Layer) -> bool:
    """Whether this is a convolution that TensorRT would run in floats, between conversions from and to fp8."""
    if not layer.is_convolution:
        return False
    if layer.node.op == "ConvTranspose" or layer.node.attrs.get("group", 1) > 1:
        return True
    outputs, inputs, *window = layer.shape
    return min(outputs, inputs) <= _CHANNELS or math.prod(window) > _MAX_FP8_KERNEL


def is_too_narrow(layer: Layer) -> bool:
    """Whether the layer's quantised kernel would leave most of each tile empty."""
    if layer.node.op == "Conv":
        return _is_narrow_convolution(layer)
    if layer.is_convolution:
        return False
    output_shape = layer.node.outputs[0].shape
    makes_a_vector = output_shape is not None and len(output_shape) < 3 and 1 in output_shape
    return makes_a_vector or min(layer.shape[-2:]) < _CHANNELS


def _is_narrow_convolution(layer: Layer) -> bool:
    """Under 16 channels, there are kernels for the likes of an RGB stem and a depthwise 3 x 3."""
    outputs, inputs, *window = layer.shape
    if min(outputs, inputs) >= _CHANNELS:
        return False
    if layer.node.attrs.get("group", 1) > 1:
        return outputs % 8 != 0 or min(window) < 3
    is_aligned = outputs % 8 == 0 or inputs % 8 == 0
    is_first = not layer.activation.inputs
    is_square = len(set(window)) == 1
    return not (is_aligned and is_square and (is_first or max(outputs, inputs) >= _CHANNELS))
