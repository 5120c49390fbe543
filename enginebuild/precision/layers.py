"""The nodes that multiply by a weight. They are what gets quantised, and what a share is a share of."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import NDArray
from onnx import TensorProto

from enginebuild.graphs import nodes
from enginebuild.precision import elements

_PRECISIONS: dict[int, str] = {
    **elements.FLOATS,
    TensorProto.INT8: "int8",
    TensorProto.UINT8: "int8",
    TensorProto.FLOAT8E4M3FN: "fp8",
    TensorProto.INT4: "int4",
    TensorProto.UINT4: "int4",
}
_VIEWS = ("Cast", "Identity", "Transpose")


@dataclass(frozen=True)
class Layer:
    scope: gs.Graph
    node: gs.Node
    slot: int
    """Which of the node's inputs is the weight."""
    stored: gs.Constant
    path: tuple[gs.Node, ...]
    """The nodes from `stored` to the layer."""

    @property
    def name(self) -> str:
        return str(self.node.name)

    @property
    def size(self) -> int:
        return math.prod(self.stored.shape)

    @property
    def activation(self) -> gs.Tensor:
        return self.node.inputs[1 - self.slot]

    @property
    def precision(self) -> str:
        quantised = [node.inputs[0] for node in self.path if node.op == "DequantizeLinear"]
        return _PRECISIONS.get(elements.of([*quantised, self.node.inputs[self.slot]][0]), "other")

    @property
    def quantisable(self) -> bool:
        return self.precision in elements.FLOATS.values() and all(node.op in _VIEWS for node in self.path)

    @property
    def is_linear(self) -> bool:
        """Whether it is `activation @ matrix`: the activation's channels are then its last axis."""
        plain = self.slot == 1 and len(self.stored.shape) == 2 and not self.node.attrs.get("transA")
        return plain and self.node.op in ("Gemm", "MatMul")

    @property
    def output_axis(self) -> int:
        """The weight's axis of output channels."""
        if self.node.op == "MatMul":
            return len(self.stored.shape) - 2 + self.slot
        if self.node.op == "Gemm":
            return self.slot ^ int(self.node.attrs.get("transB" if self.slot else "transA", 0))
        return int(self.node.op == "ConvTranspose")

    @property
    def input_channels(self) -> int:
        """Of a linear layer."""
        return int(self.weight().shape[1 - self.output_axis])

    def weight(self) -> NDArray[Any]:
        """The weight as the node sees it, in fp32."""
        weight = np.asarray(nodes.value(self.stored), np.float32)
        for node in self.path:
            if node.op == "Transpose":
                weight = weight.transpose(node.attrs.get("perm"))
        return weight


def find(graph: gs.Graph) -> Iterator[Layer]:
    """The layers of a normalised graph, those of its subgraphs too."""
    for scope, node in nodes.walk(graph):
        if node.op in ("Conv", "ConvTranspose", "Gemm", "MatMul") and not node.domain:
            for slot in (1, 0) if node.op in ("Gemm", "MatMul") else (1,):
                stored, path = _source(node.inputs[slot])
                if isinstance(stored, gs.Constant) and len(stored.shape) > 1 and all(stored.shape):
                    yield Layer(scope, node, slot, stored, path)
                    break


def _source(tensor: gs.Tensor) -> tuple[gs.Tensor, tuple[gs.Node, ...]]:
    path: tuple[gs.Node, ...] = ()
    while tensor.inputs and tensor.inputs[0].op in (*_VIEWS, *nodes.QDQ):
        path = (tensor.inputs[0], *path)
        tensor = path[0].inputs[0]
    return tensor, path


def share(layers: list[Layer], names: set[str]) -> float:
    """The share of the weights of `layers` that is in the named ones; 1 if there are none at all."""
    total = sum(layer.size for layer in layers)
    return sum(layer.size for layer in layers if layer.name in names) / total if total else 1.0
