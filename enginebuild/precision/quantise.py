"""Put Q/DQ nodes around layers, in the form that TensorRT takes: symmetric, with float biases and outputs.

onnxruntime's quantisers hold several copies of the model, give fp8 scales that lose most of the accuracy, and
take seconds where mending needs dozens of conversions. The arithmetic is a few lines.
"""

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from enginebuild.common.precisions import Precision
from enginebuild.graphs import nodes
from enginebuild.precision import nvfp4
from enginebuild.precision.formats import FORMATS, Format
from enginebuild.precision.layers import Layer
from enginebuild.precision.placement import Site
from enginebuild.precision.ranges import Range, Ranges

_MIN_RELATIVE_SCALE = 2.0**-20
"""The least scale of a channel, relative to the largest scale. A channel of zeros still needs a positive one."""

_BLOCK_CLIPPING = (1.0, 0.95, 0.9, 0.85, 0.8)
"""The shares of a block's range that are tried. With only 16 values, it often pays to clip the extremes."""


def obstacle(layer: Layer, precision: Precision, ranges: Ranges) -> str | None:
    """Why `layer` can't have this quantised precision. None if it can."""
    if not layer.quantisable:
        return f"it is {layer.precision} in the source"
    if precision.quantises_activations and layer.activation.name not in ranges:
        return "no calibration sample gave it a nonzero input"
    block_size = FORMATS[precision.name].block_size
    if block_size is not None:
        if not layer.is_linear:
            return f"TensorRT has {precision.name} only for the weights of MatMul and Gemm"
        if layer.input_channels % block_size:
            return f"its input channels are not a multiple of {block_size}"
        if precision.quantises_activations and nodes.rank(layer.activation) not in (2, 3, None):
            return f"TensorRT has {precision.name} only for inputs of 2 or 3 dimensions"
    return None


def quantise(graph: gs.Graph, layers: list[Layer], sites: list[Site], form: Format, ranges: Ranges) -> None:
    """Quantise `layers` and `sites` in place. Nodes of one scope that read the same activation share its Q/DQ pair."""
    layer_of = {layer.name: layer for layer in layers}
    activation_indexes = {site.node.name: site.input_index for site in sites}
    if form.calibrated_limit is not None:
        activation_indexes |= {layer.name: layer.activation_index for layer in layers}
    if form.has_two_scales:
        nvfp4.declare_operator(graph)
    for scope in list(nodes.scopes(graph)):
        dequantised: dict[str, gs.Variable] = {}
        originals = scope.nodes
        scope.nodes = []  # new nodes go just before their first reader, so that the scope stays sorted
        for node in originals:
            smoothing = None
            if (index := activation_indexes.get(node.name)) is not None:
                tensor = node.inputs[index]
                calibrated = ranges[tensor.name]
                smoothing = smoothing_of(calibrated, form)
                if tensor.name not in dequantised:
                    prefix = f"{node.name}/input"
                    dequantised[tensor.name] = _quantise_activation(tensor, prefix, form, calibrated, scope.nodes)
                node.inputs[index] = dequantised[tensor.name]
            if layer := layer_of.get(node.name):
                weight = layer.weight()
                if smoothing is not None:
                    weight = weight * np.expand_dims(smoothing, layer.output_axis)
                node.inputs[layer.weight_index] = _quantise_weight(layer, form, weight, scope.nodes)
            scope.nodes.append(node)


def smoothing_of(calibrated: Range, form: Format) -> NDArray[Any] | None:
    """The factors that this format divides the channels of an activation by, if it does."""
    if form.smooths and calibrated.smoothing:
        return np.array(calibrated.smoothing, np.float32)
    return None


def _quantise_activation(
    tensor: gs.Tensor, prefix: str, form: Format, calibrated: Range, new_nodes: list[gs.Node]
) -> gs.Variable:
    """Add any smoothing and a Q/DQ pair to `new_nodes`. Returns the tensor to read in place of `tensor`."""
    assert form.calibrated_limit is not None, "a format that quantises activations says which limit it uses"
    if form.has_two_scales:
        return nvfp4.quantise_activation(tensor, prefix, form.calibrated_limit(calibrated), new_nodes)
    smoothing = smoothing_of(calibrated, form)
    if smoothing is not None:
        reciprocals = gs.Constant(f"{prefix}/smoothing", 1 / smoothing)
        tensor = _add_node(new_nodes, prefix, "Mul", [tensor, reciprocals], np.float32)
    ideal_scale = np.array(form.calibrated_limit(calibrated) / form.high)
    scale = gs.Constant(f"{prefix}/scale", _usable_scales(ideal_scale, form))
    zero = gs.Constant(f"{prefix}/zero", np.zeros((), form.dtype))
    tensor = _add_node(new_nodes, prefix, "QuantizeLinear", [tensor, scale, zero], form.dtype)
    return _add_node(new_nodes, prefix, "DequantizeLinear", [tensor, scale, zero], np.float32)


def _quantise_weight(layer: Layer, form: Format, weight: NDArray[Any], new_nodes: list[gs.Node]) -> gs.Variable:
    """Add a DequantizeLinear of the quantised weight to `new_nodes`. Returns that node's output."""
    if form.has_two_scales:
        return nvfp4.quantise_weight(layer, weight, new_nodes)
    if form.block_size is None:
        attributes = {"axis": layer.output_axis}
        values, scales = _by_channel(weight, layer.output_axis, form)
    else:
        attributes = {"axis": layer.input_axis, "block_size": form.block_size}
        values, scales = _by_block(weight, layer.input_axis, form.block_size, form)
    prefix = f"{layer.name}/weight"
    inputs = [gs.Constant(prefix, values.astype(form.dtype)), gs.Constant(f"{prefix}/scale", scales)]
    if form.weight_zero_points:
        inputs.append(gs.Constant(f"{prefix}/zero", np.zeros(scales.shape, form.dtype)))
    return _add_node(new_nodes, prefix, "DequantizeLinear", inputs, np.float32, attributes)


def _by_channel(weight: NDArray[Any], axis: int, form: Format) -> tuple[NDArray[Any], NDArray[Any]]:
    """The quantised values, and a scale for each index of `axis`."""
    other_axes = tuple(other for other in range(weight.ndim) if other != axis)
    peaks = np.abs(weight).max(axis=other_axes, keepdims=True)
    scales = _usable_scales(peaks / form.high, form)
    return _quantised_values(weight, scales, form), scales.ravel()


def _by_block(weight: NDArray[Any], axis: int, block_size: int, form: Format) -> tuple[NDArray[Any], NDArray[Any]]:
    """The quantised values, and a scale for each block along `axis`: of those tried, the one with the least error."""
    blocks = weight.reshape(*weight.shape[:axis], -1, block_size, *weight.shape[axis + 1 :])
    within_block = axis + 1
    unclipped_scales = np.maximum(
        blocks.max(axis=within_block, keepdims=True) / form.high,
        blocks.min(axis=within_block, keepdims=True) / form.low,
    )
    candidates = np.stack([_usable_scales(unclipped_scales * share, form) for share in _BLOCK_CLIPPING])

    def squared_error(scales: NDArray[Any]) -> Any:
        difference = _quantised_values(blocks, scales, form) * scales - blocks
        return np.square(difference).sum(axis=within_block, keepdims=True)

    best = np.argmin([squared_error(scales) for scales in candidates], axis=0)
    best_scales = np.take_along_axis(candidates, best[None], axis=0)[0]
    values = _quantised_values(blocks, best_scales, form)
    return values.reshape(weight.shape), best_scales.squeeze(within_block)


def _quantised_values(values: NDArray[Any], scales: NDArray[Any], form: Format) -> NDArray[Any]:
    """`values` in units of `scales`, within the format's range. They are still fp32, ready to be cast."""
    scaled = values / scales
    if form.is_integer:
        np.rint(scaled, out=scaled)
    return np.asarray(np.clip(scaled, form.low, form.high, out=scaled))


def _usable_scales(ideal: NDArray[Any], form: Format) -> NDArray[Any]:
    """Positive fp32 scales near `ideal`. A cast to their final type won't change them, if it can hold them at all."""
    largest = float(ideal.max())
    if largest == 0:
        largest = 1.0
    scales = np.maximum(ideal, largest * _MIN_RELATIVE_SCALE)
    limits = np.finfo(np.float16 if form.scale_dtype is np.float16 else np.float32)  # bf16 has the range of fp32
    if float(limits.tiny) <= largest <= float(limits.max):
        scales = np.maximum(scales, float(limits.tiny)).astype(form.scale_dtype)
    return np.asarray(scales, np.float32)


def _add_node(
    new_nodes: list[gs.Node],
    prefix: str,
    op: str,
    inputs: list[gs.Tensor],
    dtype: type[Any],
    attributes: dict[str, int] | None = None,
) -> gs.Variable:
    """Add a node to `new_nodes`. Returns its output, which has `dtype` and the shape of its first input."""
    output = gs.Variable(f"{prefix}/{op}_output", np.dtype(dtype), inputs[0].shape)
    new_nodes.append(gs.Node(op, f"{prefix}/{op}", attributes, inputs, [output]))
    return output
