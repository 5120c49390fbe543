"""Compute the nodes whose inputs are all constant.

Graphsurgeon's own folding serialises every weight into one onnxruntime session, which fails past 2 GB.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper
from onnx_graphsurgeon.exporters.onnx_exporter import OnnxExporter

from enginebuild.graphs import nodes
from enginebuild.surgery import inference

_GROWTH = 1 << 18
"""The bytes by which one fold may grow the file."""

# TensorRT reads precision from Q/DQ nodes, and a random value must stay random.
_NEVER = {*nodes.QDQ, "Dropout", "Bernoulli", "Multinomial"}

# These are most of all folds. They need no session, copy nothing that they don't have to, and take bfloat16.
_IN_NUMPY = {"Add", "Cast", "Concat", "ConstantOfShape", "Equal", "Expand", "Gather", "Mul", "Reshape"}
_IN_NUMPY |= {"Slice", "Squeeze", "Sub", "Transpose", "Unsqueeze", "Where"}

_LITERALS = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}


def fold(node: gs.Node, opset: int) -> Sequence[Any] | None:
    """The values of the node's outputs; None if it is to stay."""
    op, inputs = nodes.kind(node), [tensor for tensor in node.inputs if tensor.name]
    if op == "Constant":
        return _literal(node)
    if not inputs or not _all_constant(node) or op in _NEVER or op.startswith("Random"):
        return None
    if nodes.schema(op, opset) is None or any(node.subgraphs()) or any(map(nodes.is_sequence, node.outputs)):
        return None
    room = _GROWTH + sum(_bytes(t) for t in inputs if all(map(_all_constant, t.outputs)))
    if sum(map(_bytes, node.outputs)) > room:
        return None
    results = evaluate(node, opset)
    return results if results is not None and sum(r.nbytes for r in results) <= room else None


def _literal(node: gs.Node) -> list[Any] | None:
    for key, literal in node.attrs.items():
        if key == "value":
            return [literal._values]
        if key in _LITERALS:
            return [np.array(literal, _LITERALS[key])]
    return None if node.attrs else [np.zeros(0, nodes.dtype(node.outputs[0]) or np.int64)]


def _all_constant(node: gs.Node) -> bool:
    return all(isinstance(tensor, gs.Constant) for tensor in node.inputs if tensor.name)


def _bytes(tensor: gs.Tensor) -> int:
    dtype = nodes.dtype(tensor)
    return math.prod(tensor.shape) * dtype.itemsize if nodes.is_static(tensor.shape) and dtype else 0


def alone(node: gs.Node, opset: int) -> onnx.ModelProto:
    """A model of just this node, with all that it reads as inputs."""
    inputs = {tensor.name: tensor for tensor in node.inputs if tensor.name}
    graph = helper.make_graph(
        [OnnxExporter.export_node(node)],
        node.op,
        [helper.make_value_info(name, inference.type_proto(tensor)) for name, tensor in inputs.items()],
        [helper.make_empty_tensor_value_info(tensor.name) for tensor in node.outputs if tensor.name],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def evaluate(node: gs.Node, opset: int) -> list[nodes.Array] | None:
    """Run a node whose inputs are constants. None if it can't be run: the check will say why."""
    if not all(tensor.name for tensor in node.outputs):
        return None
    model = alone(node, opset)
    try:
        runner = _numpy(model) if node.op in _IN_NUMPY else _onnxruntime(model)
        with np.errstate(all="ignore"):
            results = runner.run(None, {tensor.name: tensor.values for tensor in node.inputs if tensor.name})
    except Exception:  # neither library has a base class for its errors
        return None
    return [np.asarray(result) for result in results]


def _numpy(model: Any) -> Any:
    from onnx.reference import ReferenceEvaluator

    return ReferenceEvaluator(model)


def _onnxruntime(model: Any) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # sums in one order, for the same bytes on any number of cores
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
