"""The table of quantised formats: how each quantised precision of common/precisions.py stores its values.

To add a quantised precision, add a row there and a row here. quantise.py changes only if the precision needs Q/DQ
nodes in a form that these fields can't describe.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto

from enginebuild.precision.ranges import Range


@dataclass(frozen=True, kw_only=True)
class Format:
    """How one quantised precision represents weights and activations."""

    dtype: type[Any]
    """The numpy type of the quantised values."""
    elements: tuple[int, ...]
    """The ONNX element types that count as this precision, in our graphs or in the source's own Q/DQ nodes."""
    low: int
    """The least quantised value to use."""
    high: int
    """The greatest quantised value to use."""
    is_integer: bool
    """If so, values are rounded before they are cast to `dtype`. A cast to a float type does its own rounding."""
    scale_dtype: type[Any]
    """The float type that the scales may end up in, unless the layers are typed fp16."""
    block_size: int | None = None
    """How many weights share a scale, along the input channels. None gives a scale to each output channel."""
    weight_zero_points: bool = True
    """Whether a weight's DequantizeLinear is given zero points. They are always 0."""
    calibrated_limit: Callable[[Range], float] | None = None
    """Picks, from an activation's range, the magnitude that maps to `high`. None if only weights are quantised."""
    smooths: bool = False
    """Whether a range's smoothing is applied. If so, `calibrated_limit` must be one measured after smoothing."""
    quantises_pooling: bool = False
    """Whether TensorRT has pooling kernels for it."""
    has_every_convolution: bool = True
    """If not, it has the limits of `kernels.lacks_fp8_kernel`."""
    has_two_scales: bool = False
    """Whether the scales of blocks are quantised too. Such a format's nodes are in nvfp4.py."""
    sums_in_fp32: bool = False
    """Whether, in the form for TensorRT-RTX, the quantised layers must be typed fp32 whatever is between them.

    TensorRT-RTX casts a layer's sums of products to its float type before it scales them, and they overflow fp16.
    fp8 avoids that with bf16, which every GPU with fp8 has. Not every GPU with int8 has bf16.
    """


FORMATS = {
    "int8": Format(
        dtype=np.int8,
        elements=(TensorProto.INT8, TensorProto.UINT8),
        low=-127,
        high=127,
        is_integer=True,
        scale_dtype=np.float32,
        calibrated_limit=lambda calibrated: calibrated.int8,
        smooths=True,
        quantises_pooling=True,
        sums_in_fp32=True,
    ),
    "fp8": Format(
        dtype=ml_dtypes.float8_e4m3fn,
        elements=(TensorProto.FLOAT8E4M3FN,),
        low=-448,
        high=448,
        is_integer=False,
        scale_dtype=ml_dtypes.bfloat16,
        calibrated_limit=lambda calibrated: calibrated.fp8,
        has_every_convolution=False,
    ),
    "int4": Format(
        dtype=ml_dtypes.int4,
        elements=(TensorProto.INT4, TensorProto.UINT4),
        low=-8,
        high=7,
        is_integer=True,
        scale_dtype=np.float16,
        block_size=64,
        weight_zero_points=False,
    ),
    "nvfp4": Format(
        dtype=ml_dtypes.float4_e2m1fn,
        elements=(TensorProto.FLOAT4E2M1,),
        low=-6,
        high=6,
        is_integer=False,
        scale_dtype=np.float32,
        block_size=16,
        weight_zero_points=False,
        calibrated_limit=lambda calibrated: calibrated.fp8,
        has_two_scales=True,
    ),
}
"""By the name of the precision."""


def precision_of(element: int) -> str | None:
    """The name of the quantised precision that an ONNX element type counts as, if there is one."""
    for name, form in FORMATS.items():
        if element in form.elements:
            return name
    return None
