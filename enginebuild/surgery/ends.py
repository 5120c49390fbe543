"""Give a graph inputs and outputs that an engine can have. Callers see each change, so it is announced."""

from collections.abc import Callable

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from enginebuild.errors import StepError
from enginebuild.graphs import nodes
from enginebuild.surgery import structure
from enginebuild.surgery.rewrite import Rewrite

PASSTHROUGH = Rewrite("passthrough", "an output that is also an input, or listed twice, gets a name of its own")
SEQUENCE_ENDS = Rewrite("sequence_outputs", "an output that is a sequence becomes one output an item")
FLOAT64_ENDS = Rewrite("float64_io", "float64 inputs and outputs become float32")


def repair(graph: gs.Graph, warn: Callable[[str], None]) -> list[Rewrite]:
    """Returns one rewrite for each end that changed."""
    names, done = structure.Names.of(graph), []
    for index, tensor in enumerate(graph.outputs):
        if tensor in graph.inputs or tensor in graph.outputs[:index]:
            copy = gs.Variable(names.fresh(f"{tensor.name}_out"), tensor.dtype, tensor.shape)
            graph.nodes.append(gs.Node("Identity", names.fresh(f"{copy.name}~Identity"), {}, [tensor], [copy]))
            graph.outputs[index] = copy
            warn(f"an engine can't use a name twice, so the output {tensor.name!r} is now {copy.name!r}")
            done.append(PASSTHROUGH)
        elif isinstance(tensor, gs.Constant):
            _behind(graph, index, names, "Identity", nodes.dtype(tensor))
    wide = [tensor.name for tensor in (*graph.inputs, *graph.outputs) if nodes.type_name(tensor) == "float64"]
    if wide:
        _narrow(graph, names)
        warn(f"TensorRT has no float64, so the engine takes or returns float32 for {', '.join(wide)}")
    structure.tidy(graph)
    return done + [FLOAT64_ENDS] * len(wide)


def _narrow(graph: gs.Graph, names: structure.Names) -> None:
    for index, tensor in enumerate(graph.inputs):
        if nodes.type_name(tensor) == "float64":
            graph.inputs[index] = outer = _take_name(tensor, names, np.float32)
            cast = gs.Node("Cast", names.fresh(f"{outer.name}~Cast"), {"to": TensorProto.DOUBLE}, [outer], [tensor])
            graph.nodes.append(cast)
    for index, tensor in enumerate(graph.outputs):
        if nodes.type_name(tensor) == "float64":
            _behind(graph, index, names, "Cast", np.float32, to=TensorProto.FLOAT)


def spread(graph: gs.Graph, warn: Callable[[str], None]) -> list[Rewrite]:
    """Replace each output that is a sequence by its items. Sequence rewrites must have run."""
    names, outputs, done = structure.Names.of(graph), [], []
    for tensor in graph.outputs:
        if not nodes.is_sequence(tensor):
            outputs.append(tensor)
            continue
        if (maker := nodes.producer(nodes.origin(tensor), "SequenceConstruct")) is None:
            raise StepError(
                f"output {tensor.name!r} is a sequence whose length varies, which an engine can't return. "
                "Stack or concatenate it in the model."
            )
        for index, item in enumerate(maker.inputs):
            outputs.append(gs.Variable(names.fresh(f"{tensor.name}.{index}"), item.dtype, item.shape))
            graph.nodes.append(gs.Node("Identity", names.fresh(f"{maker.name}~item"), {}, [item], outputs[-1:]))
        warn(f"an engine can't return a sequence, so {tensor.name!r} is now {tensor.name}.0 and onwards")
        done.append(SEQUENCE_ENDS)
    if done:
        graph.outputs = outputs
        structure.tidy(graph)
    return done


def keep_type(graph: gs.Graph, index: int, dtype: np.dtype[np.generic]) -> None:
    """Cast an output back to the type that it was declared with."""
    _behind(graph, index, structure.Names.of(graph), "Cast", dtype, to=nodes.element_type(dtype))


def _behind(graph: gs.Graph, index: int, names: structure.Names, op: str, dtype: object, **attrs: int) -> None:
    """Put a node between an output and what makes it."""
    inner = graph.outputs[index]
    graph.outputs[index] = outer = _take_name(inner, names, dtype)
    graph.nodes.append(gs.Node(op, names.fresh(f"{outer.name}~{op}"), attrs, [inner], [outer]))


def _take_name(inner: gs.Tensor, names: structure.Names, dtype: object) -> gs.Variable:
    outer = gs.Variable(inner.name, dtype, None if inner.shape is None else list(inner.shape))
    inner.name = names.fresh(f"{inner.name}~inner")
    return outer
