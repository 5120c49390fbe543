"""Where Q/DQ pairs go besides the inputs of layers, so that tensors stay quantised from one layer to the next.

TensorRT fuses a convolution with what follows it, up to the next Q node. If a residual Add reads a float, the fused
kernel must write a float too, and a further kernel quantises that. The places are those of NVIDIA's Model Optimizer.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import onnx_graphsurgeon as gs

from enginebuild.graphs import nodes
from enginebuild.precision import elements
from enginebuild.precision.layers import Layer

POOLS = ("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool")

_RESHAPES = ("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")

_EPILOGUES = ("Add", "BatchNormalization", "Identity", "Mul", "Relu")
"""What TensorRT fuses into a convolution, as long as the operator's other inputs are constants."""


class Site(NamedTuple):
    """An input of a node that is no layer, which is quantised if a layer beside it is.

    So when mending leaves a layer unquantised, the layer's sites go with it.
    """

    node: gs.Node
    input_index: int
    beside: frozenset[str]
    """The names of those layers."""

    @property
    def tensor(self) -> gs.Tensor:
        return self.node.inputs[self.input_index]


def sites(graph: gs.Graph, layers: Iterable[Layer]) -> list[Site]:
    """The skip inputs of residual Adds and the inputs of pooling, in a normalised graph with these layers."""
    by_name = {layer.name: layer for layer in layers}
    depths: dict[str, int] = {}  # for each tensor, the most layers on any path to it
    found = []
    for _, node in nodes.walk(graph):
        depth = max((depths.get(tensor.name, 0) for tensor in node.inputs), default=0)
        for tensor in nodes.present(node.outputs):
            depths[tensor.name] = depth + int(node.name in by_name)
        if nodes.kind(node) == "Add" and (skip := _skip_input(node, by_name, depths)):
            found.append(skip)
        elif nodes.kind(node) in POOLS and (pooled := _pool_input(node, by_name)):
            found.append(pooled)
    return found


def scale_groups(graph: gs.Graph, quantised: set[str]) -> list[set[str]]:
    """The sets of `quantised` tensors that need one scale: the output of a Concat or a MaxPool, with its inputs.

    TensorRT then has a Concat's inputs written straight into its output, and pools without scaling again.
    """
    groups: list[set[str]] = []
    for _, node in nodes.walk(graph):
        if nodes.kind(node) in ("Concat", "MaxPool") and node.outputs[0].name in quantised:
            members = {tensor.name for tensor in (*node.inputs, *node.outputs)} & quantised
            overlapping = [group for group in groups if group & members]
            groups = [group for group in groups if not group & members]
            groups.append(members.union(*overlapping))
    return groups


def _is_activation(tensor: gs.Tensor) -> bool:
    return isinstance(tensor, gs.Variable) and elements.is_float(tensor)


def _skip_input(add: gs.Node, layers: dict[str, Layer], depths: dict[str, int]) -> Site | None:
    """If the Add can be fused into the convolution behind one input, its other input.

    Where both come from convolutions, as in a block that downsamples, the skip is the one with fewer layers behind it.
    """
    first, second = add.inputs
    if first is second or not all(map(_is_activation, add.inputs)) or _is_broadcast(first, second):
        return None
    first_is_deeper = depths.get(first.name, 0) > depths.get(second.name, 0)
    for main in (0, 1) if first_is_deeper else (1, 0):
        if convolution := _fused_convolution(add.inputs[main], layers):
            return Site(add, 1 - main, frozenset({convolution.name}))
    return None


def _is_broadcast(first: gs.Tensor, second: gs.Tensor) -> bool:
    """Whether the shapes show that one tensor is repeated to fit the other."""
    if first.shape is None or second.shape is None:
        return False
    if len(first.shape) != len(second.shape):
        return True
    return any((one == 1) != (other == 1) for one, other in zip(first.shape, second.shape, strict=True))


def _fused_convolution(tensor: gs.Tensor, layers: dict[str, Layer]) -> Layer | None:
    """The convolution whose kernel can write `tensor`, with no other reader of it or of any tensor on the way."""
    readers = 1
    while tensor.inputs and len(tensor.outputs) == readers:
        node = tensor.inputs[0]
        if node.name in layers:
            return layers[node.name] if layers[node.name].is_convolution else None
        operands = [each for each in nodes.present(node.inputs) if isinstance(each, gs.Variable)]
        if (gated := _silu_input(node)) is not None:
            tensor = gated
            readers = 2
        elif nodes.kind(node) in _EPILOGUES and len(operands) == 1:
            tensor = operands[0]
            readers = 1
        else:
            break
    return None


def _silu_input(node: gs.Node) -> gs.Tensor | None:
    """`x`, if the node is `x * Sigmoid(x)`."""
    if nodes.kind(node) == "Mul":
        for value, gate in (node.inputs, node.inputs[::-1]):
            sigmoid = nodes.producer(gate, "Sigmoid")
            if sigmoid is not None and sigmoid.inputs[0] is value:
                return value
    return None


def _pool_input(pool: gs.Node, layers: dict[str, Layer]) -> Site | None:
    """The pool's input, if a layer writes it or reads the result."""
    if not _is_activation(pool.inputs[0]):
        return None
    neighbours = [*pool.inputs[0].inputs, *_readers(pool.outputs[0])]
    beside = frozenset(node.name for node in neighbours if node.name in layers)
    return Site(pool, 0, beside) if beside else None


def _readers(tensor: gs.Tensor) -> Iterator[gs.Node]:
    """The nodes that read a tensor, seen through reshapes and Concats."""
    for node in tensor.outputs:
        if nodes.kind(node) in (*_RESHAPES, "Concat"):
            yield from _readers(node.outputs[0])
        else:
            yield node
