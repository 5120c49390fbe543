"""NVFP4: 4-bit floats in blocks of 16. Each block has an fp8 scale, which is in units of one fp32 scale for the tensor.

A weight's blocks are scaled here. An activation's are scaled as the engine runs, by an operator that only TensorRT
has, so the check on the CPU spells that operator out. The nodes are those that NVIDIA's Model Optimizer exports.
"""

from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from enginebuild.graphs import nodes
from enginebuild.precision import elements
from enginebuild.precision.layers import Layer

BLOCK_SIZE = 16
LARGEST = 6
"""The greatest 4-bit float. The others are 0, 0.5, 1, 1.5, 2, 3 and 4."""

_FP4 = ml_dtypes.float4_e2m1fn
_FP8 = ml_dtypes.float8_e4m3fn
_FP8_LARGEST = 448
_FP8_SMALLEST = 2.0**-9


class _Writer:
    """Appends nodes to a list, and names them and their tensors after one prefix."""

    def __init__(self, new_nodes: list[gs.Node], prefix: str) -> None:
        self._new_nodes = new_nodes
        self._prefix = prefix
        self._count = 0

    def __call__(self, op: str, *inputs: Any, dtype: Any = np.float32, **attributes: Any) -> gs.Variable:
        """Add a node, and return its output. An input that is no tensor becomes a constant."""
        name = self._name(op)
        tensors = [each if isinstance(each, gs.Tensor) else self.constant(each) for each in inputs]
        output = gs.Variable(f"{name}_output", np.dtype(dtype))
        self._new_nodes.append(gs.Node(op, name, attributes, tensors, [output]))
        return output

    def constant(self, values: Any) -> gs.Constant:
        array = np.asarray(values, np.float32) if isinstance(values, (int, float)) else np.asarray(values)
        return gs.Constant(self._name("constant"), array)

    def dequantise(self, values: Any, block_scales: Any, tensor_scale: gs.Constant, axis: int) -> gs.Variable:
        scales = self("DequantizeLinear", block_scales, tensor_scale)
        return self("DequantizeLinear", values, scales, axis=axis, block_size=BLOCK_SIZE)

    def _name(self, what: str) -> str:
        self._count += 1
        return f"{self._prefix}/{what}_{self._count}"


def declare_operator(graph: gs.Graph) -> None:
    """Import the domain of TensorRT's operator."""
    imports = list(graph.import_domains or [])
    if all(each.domain != elements.TRT_DOMAIN for each in imports):
        graph.import_domains = [*imports, onnx.helper.make_opsetid(elements.TRT_DOMAIN, 1)]


def quantise_activation(tensor: gs.Tensor, prefix: str, limit: float, new_nodes: list[gs.Node]) -> gs.Variable:
    """Add the nodes that quantise `tensor`, whose magnitudes reach `limit`. Returns the tensor to read in its place."""
    write = _Writer(new_nodes, prefix)
    tensor_scale = write.constant(_tensor_scale(limit))
    values = gs.Variable(f"{prefix}/values", np.dtype(_FP4), tensor.shape)
    block_scales = gs.Variable(f"{prefix}/block_scales", np.dtype(_FP8))
    attributes = {"axis": -1, "block_size": BLOCK_SIZE, "scale_type": onnx.TensorProto.FLOAT8E4M3FN}
    op = elements.DYNAMIC_QUANTISE
    inputs = [tensor, tensor_scale]
    new_nodes.append(gs.Node(op, f"{prefix}/{op}", attributes, inputs, [values, block_scales], elements.TRT_DOMAIN))
    return write.dequantise(values, block_scales, tensor_scale, axis=-1)


def quantise_weight(layer: Layer, weight: NDArray[Any], new_nodes: list[gs.Node]) -> gs.Variable:
    """Add the nodes that dequantise a linear layer's weight. Returns the tensor to read in its place."""
    axis = layer.input_axis
    blocks = weight.reshape(*weight.shape[:axis], -1, BLOCK_SIZE, *weight.shape[axis + 1 :])
    peaks = np.abs(blocks).max(axis=axis + 1, keepdims=True)
    tensor_scale = _tensor_scale(float(peaks.max()))
    block_scales = np.clip(peaks / LARGEST / tensor_scale, _FP8_SMALLEST, _FP8_LARGEST).astype(_FP8)
    values = np.clip(blocks / (block_scales.astype(np.float32) * tensor_scale), -LARGEST, LARGEST).astype(_FP4)
    write = _Writer(new_nodes, f"{layer.name}/weight")
    stored = write.constant(values.reshape(weight.shape))
    return write.dequantise(stored, block_scales.squeeze(axis + 1), write.constant(tensor_scale), axis)


def _tensor_scale(limit: float) -> np.float32:
    """The scale that gives the block with the largest magnitude the largest fp8 scale."""
    return np.float32(max(limit / (LARGEST * _FP8_LARGEST), float(np.finfo(np.float32).tiny) / _FP8_SMALLEST))


def spell_out(graph: gs.Graph) -> None:
    """Make a normalised graph one that onnxruntime runs, in place. 4-bit floats are then held, exactly, in fp8."""
    for scope in nodes.scopes(graph):
        originals = scope.nodes
        scope.nodes = []
        for node in originals:
            if nodes.kind(node) == f"{elements.TRT_DOMAIN}.{elements.DYNAMIC_QUANTISE}":
                _spell_out_quantising(node, scope.nodes)
                continue
            stored = node.inputs[0] if node.op == "DequantizeLinear" else None
            if isinstance(stored, gs.Constant) and elements.of(stored) == onnx.TensorProto.FLOAT4E2M1:
                stored.values = nodes.value(stored).astype(np.float32).astype(_FP8)
            scope.nodes.append(node)


def _spell_out_quantising(node: gs.Node, new_nodes: list[gs.Node]) -> None:
    tensor, tensor_scale = node.inputs
    values, block_scales = node.outputs
    node.inputs = []
    node.outputs = []
    write = _Writer(new_nodes, node.name)
    fp8 = onnx.TensorProto.FLOAT8E4M3FN

    shape = write("Shape", tensor, dtype=np.int64)
    row_shape = write("Shape", tensor, dtype=np.int64, end=-1)
    block_count = write("Div", write("Shape", tensor, dtype=np.int64, start=-1), [BLOCK_SIZE], dtype=np.int64)
    scales_shape = write("Concat", row_shape, block_count, dtype=np.int64, axis=0)
    blocks = write("Reshape", write("Cast", tensor, to=elements.FP32), [-1, BLOCK_SIZE])

    peaks = write("ReduceMax", write("Abs", blocks), [1])
    ideal_scales = write("Div", peaks, write("Mul", tensor_scale, LARGEST))
    rounded_scales = write("Cast", write("Cast", ideal_scales, dtype=_FP8, to=fp8), to=elements.FP32)  # it saturates
    divisors = write("Mul", write("Max", rounded_scales, _FP8_SMALLEST), tensor_scale)
    scaled = write("Clip", write("Div", blocks, divisors), -LARGEST, LARGEST)

    magnitudes = write("Abs", scaled)
    spacing_from_two = write("Where", write("Less", magnitudes, 4, dtype=np.bool_), 1, 2)
    spacing = write("Where", write("Less", magnitudes, 2, dtype=np.bool_), 0.5, spacing_from_two)
    rounded = write("Mul", write("Round", write("Div", scaled, spacing)), spacing)

    values.dtype = np.dtype(_FP8)
    new_nodes.append(elements.cast_node(write("Reshape", rounded, shape, allowzero=1), values))
    new_nodes.append(elements.cast_node(write("Reshape", rounded_scales, scales_shape, allowzero=1), block_scales))
