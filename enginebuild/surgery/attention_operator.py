"""Replace attention that is written out by opset 23's Attention, for which builders may have a faster kernel.

The pattern is `Softmax(query @ keys * scale + mask) @ value`, over [batch, heads, tokens, size]. The scale may be on
any of its factors. This is no repair: `precisions: [best]` tries it, and keeps it only if it is accurate and faster.
"""

from typing import NamedTuple

import onnx_graphsurgeon as gs

from enginebuild.graphs import nodes
from enginebuild.surgery.rewrite import Rewrite
from enginebuild.surgery.writer import NodeWriter

OPSET = 23

FUSE = Rewrite("attention_operator", "attention is written as ONNX's Attention operator")


class _Attention(NamedTuple):
    """The operands of one attention."""

    query: gs.Tensor
    keys: gs.Tensor
    """Transposed: [batch, heads, size, tokens]."""
    value: gs.Tensor
    mask: gs.Tensor | None
    scale: float
    zeroes_nan: bool
    """Whether a row that is wholly masked gives zeros, as PyTorch's export has it."""


def _unscaled(tensor: gs.Tensor) -> tuple[gs.Tensor, float]:
    """`tensor` as another one times a number."""
    node = nodes.producer(tensor, "Mul", "Div")
    if node is None:
        return tensor, 1.0
    for index in (1, 0) if node.op == "Mul" else (1,):
        number = nodes.value(node.inputs[index]) if node.inputs[index].shape in ((), [], (1,), [1]) else None
        if number is not None and number.item() > 0:
            inner, scale = _unscaled(node.inputs[1 - index])
            return inner, scale * number.item() if node.op == "Mul" else scale / number.item()
    return tensor, 1.0


def _without_nan_guard(tensor: gs.Tensor) -> gs.Tensor:
    """`x`, if `tensor` is `Where(IsNaN(x), 0, x)`."""
    where = nodes.producer(tensor, "Where")
    if where is None:
        return tensor
    is_nan = nodes.producer(where.inputs[0], "IsNaN")
    fill = nodes.value(where.inputs[1])
    is_guard = is_nan is not None and is_nan.inputs[0] is where.inputs[2] and fill is not None and not fill.any()
    return where.inputs[2] if is_guard else tensor


def _match(node: gs.Node) -> _Attention | None:
    """The attention that ends in this MatMul."""
    weights, value = node.inputs
    probabilities = _without_nan_guard(weights)
    softmax = nodes.producer(probabilities, "Softmax")
    if softmax is None or softmax.attrs.get("axis", -1) not in (-1, 3):
        return None
    if len(weights.outputs) > 1:  # the probabilities are needed elsewhere too
        return None
    add = nodes.producer(softmax.inputs[0], "Add")
    for scores, mask in (add.inputs, reversed(add.inputs)) if add else [(softmax.inputs[0], None)]:
        unscaled, scale = _unscaled(scores)
        if product := nodes.producer(unscaled, "MatMul"):
            query, query_scale = _unscaled(product.inputs[0])
            keys, key_scale = _unscaled(product.inputs[1])
            scale *= query_scale * key_scale
            found = _Attention(query, keys, value, mask, scale, zeroes_nan=probabilities is not weights)
            return found if _has_plain_shapes(found) else None
    return None


def _has_plain_shapes(found: _Attention) -> bool:
    """The operator wants the heads of each operand to be there, where MatMul would broadcast them."""
    if any(nodes.rank(tensor) != 4 for tensor in (found.query, _key(found.keys) or found.keys, found.value)):
        return False
    if found.mask is not None and nodes.rank(found.mask) not in (2, 3, 4):
        return False
    heads = {tensor.shape[1] for tensor in (found.query, found.value)}
    return len({count for count in heads if isinstance(count, int)}) <= 1


def _key(keys: gs.Tensor) -> gs.Tensor | None:
    """The tensor whose last two axes were swapped to make `keys`, if that is plain to see."""
    transpose = nodes.producer(keys, "Transpose")
    if transpose and list(transpose.attrs.get("perm", ())) == [0, 1, 3, 2]:
        return transpose.inputs[0]

    # PyTorch's export merges the first two axes, swaps the others, and splits again by the key's own shape.
    split = nodes.producer(keys, "Reshape")
    transpose = nodes.producer(split.inputs[0], "Transpose") if split else None
    if transpose is None or list(transpose.attrs.get("perm", ())) != [0, 2, 1]:
        return None
    merge = nodes.producer(transpose.inputs[0], "Reshape")
    return merge.inputs[0] if merge and nodes.rank(merge.inputs[0]) == 4 else None


@FUSE.rule("MatMul", where=lambda node: _match(node) is not None)
def fuse(node: gs.Node, write: NodeWriter) -> gs.Tensor:
    found = _match(node)
    assert found
    key = _key(found.keys) or write("Transpose", found.keys, perm=[0, 1, 3, 2])
    mask = found.mask
    if mask is not None:  # the operator broadcasts only a mask's batch and heads
        lengths = write("Concat", [1, 1], write.axis_size(found.query, 2), write.axis_size(key, 2), axis=0)
        mask = write("Expand", mask, lengths)
    y = write("Attention", found.query, key, found.value, mask, scale=float(found.scale))
    if found.zeroes_nan and mask is not None:
        y = write("Where", write("IsNaN", y), 0.0, y)
    return y
