"""Put Q/DQ nodes around layers, in the form that TensorRT takes: symmetric, with float biases and outputs.

onnxruntime's quantisers hold several copies of the model, give fp8 scales that lose most of the accuracy, and
take seconds where mending needs dozens of conversions. The arithmetic is a few lines.
"""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from enginebuild.precision.layers import Layer
from enginebuild.precision.ranges import Range, Ranges

BLOCK = 64
"""How many int4 weights share a scale."""
_SPREAD = 2.0**-20
"""The least scale of a channel, relative to the largest: a dead channel still needs one."""


@dataclass(frozen=True)
class _Format:
    dtype: Any
    low: int
    high: int
    scale: Any
    """The type that the scales may end up in."""


_FORMATS = {
    "int8": _Format(np.int8, -127, 127, np.float32),
    "fp8": _Format(ml_dtypes.float8_e4m3fn, -448, 448, ml_dtypes.bfloat16),
    "int4": _Format(ml_dtypes.int4, -8, 7, np.float16),
}
PRECISIONS = tuple(_FORMATS)


def obstacle(layer: Layer, precision: str, ranges: Ranges) -> str | None:
    """Why `layer` can't have this precision, if it can't."""
    if not layer.quantisable:
        return f"it is {layer.precision} in the source"
    if precision != "int4":
        return None if layer.activation.name in ranges else "no calibration sample gave it a nonzero input"
    if not layer.is_linear:
        return "TensorRT has int4 only for the weights of MatMul and Gemm"
    if layer.input_channels % BLOCK:
        return f"its input channels are not a multiple of {BLOCK}"
    return None


def quantise(layers: list[Layer], precision: str, ranges: Ranges) -> None:
    """Quantise `layers` in place. Those that read one tensor share its Q/DQ pair."""
    pairs: dict[tuple[int, str], gs.Variable] = {}
    added: dict[str, list[gs.Node]] = {}
    for layer in layers:
        new = added[layer.name] = []
        weight = layer.weight()
        if precision != "int4":
            found, key = ranges[layer.activation.name], (id(layer.scope), layer.activation.name)
            if precision == "int8" and found.smoothing:
                weight = weight * np.expand_dims(np.array(found.smoothing, np.float32), layer.output_axis)
            if key not in pairs:
                pairs[key] = _activation(layer, precision, found, new)
            layer.node.inputs[1 - layer.slot] = pairs[key]
        layer.node.inputs[layer.slot] = _weight(layer, weight, precision, new)
    for scope in {id(layer.scope): layer.scope for layer in layers}.values():
        scope.nodes = [node for old in scope.nodes for node in (*added.get(old.name, ()), old)]


def _activation(layer: Layer, precision: str, found: Range, new: list[gs.Node]) -> gs.Variable:
    form, tensor, prefix = _FORMATS[precision], layer.activation, f"{layer.name}/input"
    if precision == "int8" and found.smoothing:
        factors = gs.Constant(f"{prefix}/smoothing", 1 / np.array(found.smoothing, np.float32))
        tensor = _add(new, prefix, "Mul", [tensor, factors], np.float32)
    scale = gs.Constant(f"{prefix}/scale", _scales(np.array(getattr(found, precision) / form.high), form))
    zero = gs.Constant(f"{prefix}/zero", np.zeros((), form.dtype))
    tensor = _add(new, prefix, "QuantizeLinear", [tensor, scale, zero], form.dtype)
    return _add(new, prefix, "DequantizeLinear", [tensor, scale, zero], np.float32)


def _weight(layer: Layer, weight: NDArray[Any], precision: str, new: list[gs.Node]) -> gs.Variable:
    form, axis, prefix = _FORMATS[precision], layer.output_axis, f"{layer.name}/weight"
    if precision == "int4":
        attrs = {"axis": 1 - axis, "block_size": BLOCK}
        steps, scales = _blocks(weight, 1 - axis, form)
    else:
        attrs = {"axis": axis}
        others = tuple(other for other in range(weight.ndim) if other != axis)
        scales = _scales(np.abs(weight).max(axis=others, keepdims=True) / form.high, form)
        steps, scales = _steps(weight, scales, form), scales.ravel()
    inputs = [gs.Constant(prefix, steps.astype(form.dtype)), gs.Constant(f"{prefix}/scale", scales)]
    if precision != "int4":
        inputs.append(gs.Constant(f"{prefix}/zero", np.zeros(scales.shape, form.dtype)))
    return _add(new, prefix, "DequantizeLinear", inputs, np.float32, **attrs)


def _blocks(weight: NDArray[Any], axis: int, form: _Format) -> tuple[NDArray[Any], NDArray[Any]]:
    """Steps and scales for blocks along `axis`. With 16 steps, it often pays to clip a block's extremes."""
    blocks = weight.reshape(*weight.shape[:axis], -1, BLOCK, *weight.shape[axis + 1 :])
    over: dict[str, Any] = {"axis": axis + 1, "keepdims": True}
    full = np.maximum(blocks.max(**over) / form.high, blocks.min(**over) / form.low)
    tried = np.stack([_scales(full * share, form) for share in (1.0, 0.95, 0.9, 0.85, 0.8)])
    errors = [np.square(_steps(blocks, scales, form) * scales - blocks).sum(**over) for scales in tried]
    best = np.take_along_axis(tried, np.argmin(errors, axis=0)[None], axis=0)[0]
    return _steps(blocks, best, form).reshape(weight.shape), best.squeeze(axis + 1)


def _steps(values: NDArray[Any], scales: NDArray[Any], form: _Format) -> NDArray[Any]:
    steps = values / scales
    if form.dtype is not ml_dtypes.float8_e4m3fn:
        np.rint(steps, out=steps)
    return np.asarray(np.clip(steps, form.low, form.high, out=steps))


def _scales(wanted: NDArray[Any], form: _Format) -> NDArray[Any]:
    """Positive scales that a cast to their final type will not change, if that type can hold them at all."""
    top, limits = float(wanted.max()) or 1.0, np.finfo(np.float16 if form.scale is np.float16 else np.float32)
    scales = np.maximum(wanted, top * _SPREAD)
    if float(limits.tiny) <= top <= float(limits.max):
        scales = np.maximum(scales, float(limits.tiny)).astype(form.scale)
    return np.asarray(scales, np.float32)


def _add(new: list[gs.Node], prefix: str, op: str, inputs: list[gs.Tensor], dtype: Any, **attrs: Any) -> gs.Variable:
    output = gs.Variable(f"{prefix}/{op}_output", np.dtype(dtype), inputs[0].shape)
    new.append(gs.Node(op, f"{prefix}/{op}", attrs, inputs, [output]))
    return output
