"""Run a graph on the CPU so that it rounds and overflows as it will on a GPU.

onnxruntime computes fp16 nodes in fp32 and drops the casts between them, which hides overflow, and it has
almost no bf16 kernels. So every tensor is made fp32 here, and each node's output is rounded to the type that it had.
A GPU that fuses nodes rounds less often, so this errs on the safe side.
"""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from enginebuild.accuracy.cases import Arrays
from enginebuild.graphs import cpu, nodes, noise, typing
from enginebuild.precision import elements, nvfp4
from enginebuild.precision.elements import FP32

_NARROW_FLOATS = frozenset(elements.FLOATS) - {FP32}

_NEVER_ROUND = elements.DATA_MOVERS | {"Abs", "Clip", "If", "Loop", "Max", "MaxPool", "Min", "Neg", "Relu", "Scan"}
"""Operators whose outputs are exact in the type of their inputs, and so need no rounding."""


def runner(graph: gs.Graph, scratch: Path, rounded: Collection[int] = _NARROW_FLOATS) -> cpu.Runner:
    """Like `cpu.runner`, but it changes `graph`. Only tensors whose element type is in `rounded` are rounded.

    Random nodes give the numbers that the source model was given.
    """
    typing.normalise(graph)
    output_types = {}
    for tensor in graph.outputs:
        if element := elements.of(tensor):
            output_types[tensor.name] = nodes.numpy_type(element)
    nvfp4.spell_out(graph)
    widen(graph, rounded)
    noise.hold(graph)
    run_widened = cpu.runner(graph, scratch)

    def run(feeds: Mapping[str, Any]) -> Arrays:
        with np.errstate(over="ignore"):
            outputs = run_widened(feeds)
            return {name: np.asarray(value, output_types.get(name)) for name, value in outputs.items()}

    return run


def widen(graph: gs.Graph, rounded: Collection[int] = ()) -> None:
    """Make every 16-bit tensor of a normalised graph fp32, in place.

    A node's output whose element type is in `rounded` is then cast to that type and back.
    """
    for scope in nodes.scopes(graph):
        for tensor in scope.inputs:
            if _is_narrow(tensor):
                tensor.dtype = np.dtype(np.float32)
        _widen_nodes(scope, rounded)
        for tensor in scope.outputs:
            if isinstance(tensor, gs.Constant) and _is_narrow(tensor):
                tensor.values = nodes.value(tensor).astype(np.float32)


def _is_narrow(tensor: gs.Tensor) -> bool:
    return elements.of(tensor) in _NARROW_FLOATS


def _widen_nodes(scope: gs.Graph, rounded: Collection[int]) -> None:
    """Build the scope's list of nodes again, with casts among them, so that it stays sorted."""
    originals = scope.nodes
    scope.nodes = []
    widened_constants: dict[str, gs.Variable] = {}
    for node in originals:
        for index, tensor in enumerate(node.inputs):
            if isinstance(tensor, gs.Constant) and _is_narrow(tensor):
                if tensor.name not in widened_constants:
                    widened_constants[tensor.name] = _widen_constant(tensor, scope)
                node.inputs[index] = widened_constants[tensor.name]
        scope.nodes.append(node)
        for index, tensor in enumerate(node.outputs):
            if _is_narrow(tensor):
                scope.nodes += _widen_output(node, index, rounded)


def _widen_constant(constant: gs.Constant, scope: gs.Graph) -> gs.Variable:
    """Cast a constant as the graph runs, so that no fp32 copy of all the weights is ever held."""
    # The number of readers that are left gives each scope's copy a name of its own.
    widened = elements.variable_like(constant, f"wide{len(constant.outputs)}", FP32)
    scope.nodes.append(elements.cast_node(constant, widened))
    return widened


def _widen_output(node: gs.Node, index: int, rounded: Collection[int]) -> list[gs.Node]:
    """Make one output of the node fp32. Returns the nodes that round it, if it needs any."""
    tensor = node.outputs[index]
    element = elements.of(tensor)
    tensor.dtype = np.dtype(np.float32)
    elements.set_type_attributes(node, FP32)
    if node.op == "Constant":
        node.attrs["value"] = gs.Constant("value", nodes.value(node.attrs["value"]).astype(np.float32))
    if element not in rounded or node.op in _NEVER_ROUND or tensor.type != "tensor_type":
        return []
    exact = elements.variable_like(tensor, "exact", FP32)
    narrow = elements.variable_like(tensor, "rounded", element)
    node.outputs[index] = exact
    widening = elements.cast_node(narrow, tensor)
    widening.name = f"{narrow.name}/Widen"  # a cast is named after its output, and `node` may be a cast to `tensor`
    return [elements.cast_node(exact, narrow), widening]
