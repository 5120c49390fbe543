"""The nodes of a detector that must stay in fp32: all that turns the last layers' outputs into boxes.

Past 1024, fp16 counts in whole pixels, and the area of a box of 256 by 256 overflows it.
"""

import onnx_graphsurgeon as gs

from enginebuild.graphs import detector_note, nodes
from enginebuild.precision import layers

_SAMPLERS = ("GridSample", "RoiAlign")
"""Operators that read a feature map, which is their first input, at coordinates of the same type."""

_LARGEST_TABLE = 17
"""A layer with no more weights than this is box arithmetic too. YOLOv8 has one, for the mean of 16 bins."""


def box_arithmetic(graph: gs.Graph) -> set[str]:
    """The names of the nodes between a layer and an output, or a layer and the coordinates of a sampler.

    There are none unless `detect` made the graph.
    """
    if not detector_note.has_one(graph):
        return set()
    layer_names = {layer.name for layer in layers.find(graph) if layer.size > _LARGEST_TABLE}
    pending = [node for tensor in graph.outputs for node in tensor.inputs]
    pending += [node for node in graph.nodes if node.op in _SAMPLERS]
    names = set()
    while pending:
        node = pending.pop()
        if node.name in names or node.name in layer_names or node.op == "Shape":
            continue
        names.add(node.name)
        inputs = node.inputs[1:] if node.op in _SAMPLERS else node.inputs
        pending += [producer for tensor in nodes.present(inputs) for producer in tensor.inputs]
    return names
