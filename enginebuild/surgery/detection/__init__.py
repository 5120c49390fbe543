"""Give a graph the outputs of fixed size that `detect` asks for.

    heads.py      adds NMS to a raw head
    rows.py       follows the rows that a file's own NonMaxSuppression or NonZero selects
    padding.py    pads those rows, and the outputs that have them
    nms.py        batched, class-aware NMS, around ONNX's operator
    greedy.py     that operator from ordinary ones
    tensors.py    what those have in common

The prepared graph keeps ONNX's NonMaxSuppression and NonZero, each followed by padding to a fixed size, so a builder
that has them uses its own. For a builder that refuses them, families/selections.py puts ordinary operators there.
"""

import onnx_graphsurgeon as gs

from enginebuild.common.detection import DetectSettings
from enginebuild.errors import StepError
from enginebuild.graphs import detector_note
from enginebuild.surgery.detection import heads, nms, padding
from enginebuild.surgery.rewrite import Rewrite

ADDED_NMS = Rewrite("detect", "NMS is added to the raw head")
PADDED = Rewrite("detect", "outputs whose size depends on the data are padded to `detect.max`")

_OLDEST_OPSET = 11


def apply(graph: gs.Graph, settings: DetectSettings) -> list[Rewrite]:
    """Change a typed and folded graph in place. Returns the rewrites to report."""
    if graph.opset < _OLDEST_OPSET:
        raise StepError(f"`detect` needs opset {_OLDEST_OPSET} or later, not {graph.opset}: export the model again")
    if "head" in settings:
        detector_note.attach(graph, heads.add_nms(graph, settings["head"], settings["max"]))
        return [ADDED_NMS]
    if note := nms.note_of_exported_detector(graph):
        detector_note.attach(graph, note)
        return []
    detector_note.attach(graph, padding.pad(graph, settings["max"]))
    return [PADDED]
