"""Raise a graph's opset to one that has the types that a precision needs, without touching its weights."""

import onnx
import onnx_graphsurgeon as gs

from enginebuild.errors import StepError
from enginebuild.graphs import files

NEEDED = {"int8": 13, "int4": 21, "bf16": 22, "fp8": 22}
"""Q/DQ has a scale for each channel from 13, and blocks from 21. bf16, which fp8 uses too, needs 22."""


def raised(graph: gs.Graph, precision: str) -> gs.Graph:
    """`graph` if its opset will do, else its equal at the lowest one that will."""
    opset = NEEDED.get(precision, 0)
    if graph.opset >= opset:
        return graph
    model, large = files.skeleton(graph)
    try:
        converted = onnx.version_converter.convert_version(model, opset)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise StepError(
            f"{precision} needs opset {opset}, and ONNX can't raise this graph from opset {graph.opset}: "
            f"{error}\nExport the model at opset {opset} or later."
        ) from None
    converted.ir_version = max(
        model.ir_version, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    )
    result = gs.import_onnx(converted)
    for constant in files.constants(result):
        if stub := getattr(getattr(constant._values, "tensor", None), "external_data", None):
            constant.values, constant.data_location = large[int(stub[0].value)]._values, None
    for end, original in zip((*result.inputs, *result.outputs), (*graph.inputs, *graph.outputs), strict=True):
        end.shape = original.shape  # the converter's own inference renames dimensions
    return result
