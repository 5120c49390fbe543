"""ONNX for those operators of torch that its dynamo exporter can't translate.

ONNX has no inverse, so onnxruntime's operator is used: the check can run it, and every precision leaves it in fp32.
surgery/families/matrices.py writes it out for a builder.

The exporter reads these functions' annotations, to tell tensors from attributes.
"""

from collections.abc import Callable
from typing import Any

import onnx
import onnx_ir
import torch
from onnxscript import opset18 as op
from onnxscript import values
from onnxscript.onnx_types import TensorType

_INVERSE_SCHEMA = onnx.defs.OpSchema(
    "Inverse",
    "com.microsoft",
    1,
    inputs=[onnx.defs.OpSchema.FormalParameter("X", "T")],
    outputs=[onnx.defs.OpSchema.FormalParameter("Y", "T")],
    type_constraints=[("T", ["tensor(float16)", "tensor(float)", "tensor(double)"], "")],
)
_INVERSE = values.Op(values.Opset("com.microsoft", 1), "Inverse", _INVERSE_SCHEMA)

_TAPS = 16

_LONGEST_AXIS = 2**31 // _TAPS
"""With a longer axis, a tensor of `_cumulative_product` would be too large for TensorRT."""


def _inverse(matrices: TensorType) -> TensorType:
    result = _INVERSE(matrices)
    result.dtype = matrices.dtype  # ONNX can't infer these
    result.shape = matrices.shape
    return result


def _solve(matrices: TensorType, sides: TensorType, left: bool = True) -> TensorType:
    if not left:
        return op.MatMul(sides, _inverse(matrices))
    if list(sides.shape) == list(matrices.shape)[:-1]:  # a vector for each matrix
        return op.Squeeze(op.MatMul(_inverse(matrices), op.Unsqueeze(sides, [-1])), [-1])
    return op.MatMul(_inverse(matrices), sides)


def _failures(matrices: TensorType) -> TensorType:
    """The `info` of torch's `_ex` functions: here, 1 for each matrix that is singular and 0 for the others."""
    return op.Cast(op.Equal(op.Det(matrices), op.CastLike(0.0, matrices)), to=onnx_ir.DataType.INT32)


def _inverse_with_info(matrices: TensorType, check_errors: bool = False) -> tuple[TensorType, TensorType]:
    return _inverse(matrices), _failures(matrices)


def _solve_with_info(
    matrices: TensorType, sides: TensorType, left: bool = True, check_errors: bool = False
) -> tuple[TensorType, TensorType]:
    return _solve(matrices, sides, left), _failures(matrices)


def _cumulative_product(x: TensorType, dim: int, dtype: int = -1) -> TensorType:
    """ONNX's CumProd needs opset 26. This is the form that surgery/families/arithmetic.py gives it."""
    if dtype in (-1, None):
        dtype = x.dtype if x.dtype.is_floating_point() else onnx_ir.DataType.INT64
    products = op.Cast(x, to=dtype)
    if len(x.shape) == 0:
        return products
    axis = dim % len(x.shape)
    one = op.Cast(op.Constant(value_int=1), to=dtype)
    positions = op.Unsqueeze(op.Range(0, op.Gather(op.Shape(x), axis), 1), [1])
    longest = x.shape[axis] if isinstance(x.shape[axis], int) else _LONGEST_AXIS
    span = 1
    while span < longest:
        sources = op.Sub(positions, op.Constant(value_ints=list(range(0, min(span * _TAPS, longest), span))))
        is_outside = op.Reshape(op.Less(sources, 0), [0, 0] + [1] * (len(x.shape) - 1 - axis))
        factors = op.Where(is_outside, one, op.Gather(products, op.Max(sources, 0), axis=axis))
        products = op.ReduceProd(factors, [axis + 1], keepdims=0)
        span *= _TAPS
    return products


TABLE: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.cumprod.default: _cumulative_product,
    torch.ops.aten.inverse.default: _inverse,
    torch.ops.aten.linalg_inv.default: _inverse,
    torch.ops.aten.linalg_inv_ex.default: _inverse_with_info,
    torch.ops.aten.linalg_solve.default: _solve,
    torch.ops.aten.linalg_solve_ex.default: _solve_with_info,
}
"""The exporter's `custom_translation_table`."""
