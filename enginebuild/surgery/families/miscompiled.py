"""Write in another, equal form what some builders take and then compute wrongly."""

import numpy as np
import onnx_graphsurgeon as gs

from enginebuild.graphs import nodes
from enginebuild.surgery.rewrite import Rewrite
from enginebuild.surgery.writer import NodeWriter

TRILU = Rewrite("trilu", "Trilu becomes a Where", when="wrong")
PRODUCT_CAST = Rewrite("product_cast", "a product is kept apart from its cast to an integer", when="wrong", opset=11)
LP_POOL_ABS = Rewrite("lp_pool_abs", "a GlobalLpPool with an odd p is given absolute values, as TensorRT takes none")


@TRILU.rule("Trilu")
def trilu(node: gs.Node, write: NodeWriter) -> gs.Tensor:
    """TensorRT-RTX 1.6 gets the upper triangle wrong."""
    x, diagonal = nodes.padded(node, 2)
    rows = write("Unsqueeze", write.arange(write.axis_size(x, -2)), axes=[1])
    distances = write("Sub", write.arange(write.axis_size(x, -1)), rows)
    comparison = "GreaterOrEqual" if node.attrs.get("upper", 1) else "LessOrEqual"
    is_kept = write(comparison, distances, 0 if diagonal is None else diagonal)
    return write("And", is_kept, x) if nodes.dtype(x) == np.bool_ else write("Where", is_kept, x, 0)


def _casts_product_to_integer(node: gs.Node) -> bool:
    product = nodes.producer(node.inputs[0], "MatMul", "Gemm", "Conv")
    is_of_floats = nodes.type_name(node.inputs[0]) in nodes.FLOATS
    return product is not None and is_of_floats and nodes.type_name(node.outputs[0]) in ("int8", "int32", "int64")


@PRODUCT_CAST.rule("Cast", where=_casts_product_to_integer)
def product_cast(node: gs.Node, write: NodeWriter) -> list[gs.Tensor]:
    """TensorRT-RTX 1.5 gets the two wrong together. A CumSum over one element changes nothing, and keeps them apart."""
    stacked = write("Unsqueeze", write.cast(node.inputs[0], np.float32), axes=[0])
    return write.copy_of(node, [write("Squeeze", write("CumSum", stacked, np.int64(0)), axes=[0])])


def _needs_absolute_values(node: gs.Node) -> bool:
    return node.attrs.get("p", 2) % 2 != 0 and nodes.producer(node.inputs[0], "Abs") is None


@LP_POOL_ABS.rule("GlobalLpPool", where=_needs_absolute_values)
def lp_pool_abs(node: gs.Node, write: NodeWriter) -> list[gs.Tensor]:
    """This does not wait for a wrong engine. At opset 22, onnxruntime can't run the node, so none is noticed."""
    return write.copy_of(node, [write("Abs", node.inputs[0])])
