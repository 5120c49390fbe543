"""Write bitwise operators and shifts as integer arithmetic. They are exact for every value, negative ones too."""

import re
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from enginebuild.graphs import nodes
from enginebuild.surgery.held_integers import held, holder, remainder, restored, wrapped
from enginebuild.surgery.rewrite import Rewrite
from enginebuild.surgery.writer import NodeWriter

BITS = Rewrite("bitwise", "bitwise operators and shifts become integer arithmetic", when="refused", opset=11)


@BITS.rule("BitwiseNot")
def bitwise_not(node: gs.Node, write: NodeWriter) -> gs.Tensor:
    dtype = nodes.dtype(node.inputs[0])
    all_ones = np.invert(np.zeros((), dtype)).astype(holder(dtype))
    return restored(write, write("Sub", all_ones, held(write, node.inputs[0])), dtype)


@BITS.rule("BitwiseAnd", "BitwiseOr", "BitwiseXor")
def bitwise(node: gs.Node, write: NodeWriter) -> gs.Tensor:
    """Or and Xor follow from And. The terms of each sum share no bit, so nothing overflows."""
    dtype = nodes.dtype(node.inputs[0])
    x, y = (held(write, tensor) for tensor in node.inputs)
    result = _common_bits(write, x, y, dtype)
    if node.op == "BitwiseOr":
        result = write("Add", write("Sub", x, result), y)
    elif node.op == "BitwiseXor":
        result = write("Add", write("Sub", x, result), write("Sub", y, result))
    return restored(write, result, dtype)


def _common_bits(write: NodeWriter, x: gs.Tensor, y: gs.Tensor, dtype: Any) -> gs.Tensor:
    """x & y. A negative number is the type's lowest, which is the sign bit, plus the bits below that."""
    limits = np.iinfo(np.int64 if dtype == np.uint64 else dtype)
    if _is_one_number(x):
        x, y = y, x
    x_sign, y_sign = (_sign_bit(write, tensor, limits.min) for tensor in (x, y))
    x_rest = write("Sub", x, x_sign)
    if _is_one_number(y):
        common = _masked(write, x_rest, nodes.value(y).item() & limits.max, limits.max)
    else:
        common = _common_digits(write, x_rest, write("Sub", y, y_sign), limits.max.bit_length())
    return write("Add", common, write("Where", write("Less", y, 0), x_sign, 0))


def _is_one_number(tensor: gs.Tensor) -> bool:
    return isinstance(tensor, gs.Constant) and tensor.values.size == 1


def _sign_bit(write: NodeWriter, x: gs.Tensor, lowest: int) -> gs.Tensor:
    return write("Mul", write.cast(write("Less", x, 0), nodes.dtype(x)), lowest)


def _masked(write: NodeWriter, x: gs.Tensor, mask: int, highest: int) -> gs.Tensor:
    """x & mask, where neither is negative. Each run of ones in the mask is a difference of two remainders."""
    total = write("Mul", x, 0)
    for run in re.finditer("1+", f"{mask:b}"[::-1]):
        up_to_end = x if 2 ** run.end() > highest else remainder(write, x, 2 ** run.end())
        total = write("Add", total, write("Sub", up_to_end, remainder(write, x, 2 ** run.start())))
    return total


def _common_digits(write: NodeWriter, x: gs.Tensor, y: gs.Tensor, bits: int) -> gs.Tensor:
    """x & y, where neither is negative. The bits are laid along a new axis."""
    count = 1 << (bits - 1).bit_length()
    powers = np.array([2**bit for bit in range(bits)] + [0] * (count - bits), nodes.dtype(x))
    divisors = np.maximum(powers, 1)
    x_bits, y_bits = (remainder(write, write("Div", write("Unsqueeze", t, axes=[-1]), divisors), 2) for t in (x, y))
    terms = write("Mul", write("Mul", x_bits, y_bits), powers)
    while count > 1:  # onnxruntime's ReduceSum rounds large integers
        count //= 2
        terms = write("Add", write.slice(terms, -1, 0, count), write.slice(terms, -1, count, 2 * count))
    return write("Squeeze", terms, axes=[-1])


@BITS.rule("BitShift")
def bit_shift(node: gs.Node, write: NodeWriter) -> gs.Tensor:
    """A shift by a negative number, or by the type's width or more, leaves only what the sign fills in."""
    dtype = nodes.dtype(node.inputs[0])
    bits = np.iinfo(dtype).bits
    x, distance = (held(write, tensor) for tensor in node.inputs)
    distance = write("Where", write("Less", distance, 0), bits, write.at_most(distance, bits))

    def look_up(values: list[int]) -> gs.Tensor:
        table = np.array([value % 2**64 for value in values], np.uint64).astype(holder(dtype))
        return write("Gather", table, distance)

    if node.attrs["direction"] == "LEFT":
        product = write("Mul", x, look_up([2**step for step in range(bits + 1)]))
        return restored(write, wrapped(write, product, dtype), dtype)

    # Div rounds towards 0, so a negative number is shifted as its complement. The longest shifts have no divisor.
    longest = np.iinfo(holder(dtype)).bits - 2
    is_negative = write("Less", x, 0)
    magnitude = write("Where", is_negative, write("Sub", -1, x), x)
    quotient = write("Div", magnitude, look_up([2 ** min(step, longest) for step in range(bits + 1)]))
    quotient = write("Where", write("Greater", distance, longest), 0, quotient)
    complement = write("Sub", -1, quotient)
    if dtype == np.uint64:  # its top bit is no sign, so the ones that were filled in are cleared
        complement = write("Add", complement, look_up([2 ** (bits - step) for step in range(bits + 1)]))
    return restored(write, write("Where", is_negative, complement, quotient), dtype)
