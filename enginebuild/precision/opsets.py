"""Raise a graph's opset to one that has the types and operators that a precision needs.

ONNX's version converter takes one protobuf, so the large weights are left out of it and put back afterwards.
"""

import onnx
import onnx_graphsurgeon as gs

from enginebuild.common.precisions import Precision
from enginebuild.errors import StepError
from enginebuild.graphs import files, internals

FP16_QDQ = 19
"""The lowest opset in which Q/DQ nodes read and write fp16."""


def raised(graph: gs.Graph, precision: Precision) -> gs.Graph:
    """`graph` itself if its opset will do. Otherwise an equivalent graph, at the lowest opset that will."""
    return raised_to(graph, precision.opset, precision.name)


def raised_to(graph: gs.Graph, opset: int, needed_by: str) -> gs.Graph:
    """As `raised`, for anything else that needs an opset."""
    if graph.opset >= opset:
        return graph
    model, large = files.skeleton(graph)
    try:
        converted = onnx.version_converter.convert_version(model, opset)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise StepError(
            f"{needed_by} needs opset {opset}, and ONNX can't raise this graph from opset {graph.opset}: "
            f"{error}\nExport the model at opset {opset} or later."
        ) from None
    needed_ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    converted.ir_version = max(model.ir_version, needed_ir_version)
    new_graph = gs.import_onnx(converted)
    internals.restore_large(new_graph, large)
    for new, old in zip((*new_graph.inputs, *new_graph.outputs), (*graph.inputs, *graph.outputs), strict=True):
        new.shape = old.shape  # the converter's own shape inference renames dimensions
    return new_graph
