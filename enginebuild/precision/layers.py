"""Find a graph's layers: Conv, ConvTranspose, Gemm and MatMul nodes with a constant weight.

Layers are the nodes that can be quantised. A conversion's `share` is the fraction of their weights in its precision.
"""

import math
from collections.abc import Iterator, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from enginebuild.graphs import nodes
from enginebuild.precision import elements, formats

_WEIGHT_INDEXES = {"Conv": (1,), "ConvTranspose": (1,), "Gemm": (1, 0), "MatMul": (1, 0)}
"""The inputs of each operator that may be its weight, in the order in which they are tried."""

_VIEWS = ("Cast", "Identity", "Transpose")
"""Operators that may stand between a float weight and its layer."""


@dataclass(frozen=True)
class Layer:
    """A node that multiplies an activation by a constant weight."""

    scope: gs.Graph
    """The graph or subgraph that holds the node."""
    node: gs.Node
    weight_index: int
    """Which of the node's inputs is the weight: 0 or 1."""
    stored: gs.Constant
    """The weight as the graph stores it."""
    path: tuple[gs.Node, ...]
    """The nodes that lead from `stored` to the layer: casts, transposes and Q/DQ."""

    @property
    def name(self) -> str:
        return str(self.node.name)

    @property
    def size(self) -> int:
        """How many numbers the weight has."""
        return math.prod(self.stored.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `weight()`, which is not loaded for this."""
        shape = tuple(self.stored.shape)
        for node in self.path:
            if node.op == "Transpose":
                shape = tuple(shape[axis] for axis in node.attrs.get("perm", reversed(range(len(shape)))))
        return shape

    @property
    def activation_index(self) -> int:
        return 1 - self.weight_index

    @property
    def activation(self) -> gs.Tensor:
        return self.node.inputs[self.activation_index]

    @property
    def precision(self) -> str:
        """The name of the precision that the weight has now, or "other"."""
        element = self._weight_element
        if element in elements.FLOATS:
            return elements.FLOATS[element]
        quantised = formats.precision_of(element)
        return "other" if quantised is None else quantised

    @property
    def quantisable(self) -> bool:
        """Whether the weight is still a float, with no Q/DQ nodes of its own."""
        return self._weight_element in elements.FLOATS and all(node.op in _VIEWS for node in self.path)

    @property
    def is_convolution(self) -> bool:
        return self.node.op in ("Conv", "ConvTranspose")

    @property
    def is_linear(self) -> bool:
        """Whether the layer is `activation @ matrix`. The activation's channels are then its last axis."""
        if self.is_convolution or self.node.attrs.get("transA"):
            return False
        return self.weight_index == 1 and len(self.stored.shape) == 2

    @property
    def output_axis(self) -> int:
        """The axis of `weight()` that holds the output channels."""
        weight_is_second = self.weight_index == 1
        if self.node.op == "MatMul":
            last_axis = len(self.stored.shape) - 1
            return last_axis if weight_is_second else last_axis - 1
        if self.node.op == "Gemm":
            if weight_is_second:
                return 0 if self.node.attrs.get("transB") else 1
            return 1 if self.node.attrs.get("transA") else 0
        return 1 if self.node.op == "ConvTranspose" else 0

    @property
    def input_axis(self) -> int:
        """The axis of `weight()` that holds the input channels. Only for a linear layer."""
        return 1 - self.output_axis

    @property
    def input_channels(self) -> int:
        """Only for a linear layer."""
        return self.shape[self.input_axis]

    def weight(self) -> NDArray[Any]:
        """The weight in fp32, transposed as the node sees it."""
        weight = np.asarray(nodes.value(self.stored), np.float32)
        for node in self.path:
            if node.op == "Transpose":
                weight = weight.transpose(node.attrs.get("perm"))
        return weight

    @property
    def _weight_element(self) -> int:
        """The weight's ONNX type before it is dequantised. If it is not quantised, the type that the node reads."""
        for node in self.path:
            if node.op == "DequantizeLinear":
                return elements.of(node.inputs[0])
        return elements.of(self.node.inputs[self.weight_index])


def find(graph: gs.Graph) -> Iterator[Layer]:
    """The layers of a normalised graph, with those of its subgraphs."""
    for scope, node in nodes.walk(graph):
        if node.domain:
            continue
        for index in _WEIGHT_INDEXES.get(node.op, ()):
            stored, path = _trace_back(node.inputs[index])
            if isinstance(stored, gs.Constant) and len(stored.shape) > 1 and 0 not in stored.shape:
                yield Layer(scope, node, index, stored, path)
                break


def _trace_back(tensor: gs.Tensor) -> tuple[gs.Tensor, tuple[gs.Node, ...]]:
    """The tensor that `tensor` comes from through views and Q/DQ nodes, and those nodes in the order that they run."""
    path: list[gs.Node] = []
    while tensor.inputs and tensor.inputs[0].op in (*_VIEWS, *nodes.QDQ):
        producer = tensor.inputs[0]
        path.insert(0, producer)
        tensor = producer.inputs[0]
    return tensor, tuple(path)


def are_mostly_convolutions(graph: gs.Graph) -> bool:
    """Whether convolutions hold over half of the weights of a normalised graph's layers."""
    all_layers = list(find(graph))
    return share(all_layers, {layer.name for layer in all_layers if layer.is_convolution}) > 0.5


def share(layers: list[Layer], names: Set[str]) -> float:
    """The fraction of the weights of `layers` that the named layers hold. It is 1 if there are no layers."""
    total = sum(layer.size for layer in layers)
    if total == 0:
        return 1.0
    return sum(layer.size for layer in layers if layer.name in names) / total
