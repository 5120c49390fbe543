"""Keep a DetectorNote in a graph's doc string.

There it passes through every conversion and into the published file, so it is at hand under `--from onnx` too.
"""

import json
from pathlib import Path

import onnx_graphsurgeon as gs

from enginebuild.common.detection import DetectorNote
from enginebuild.graphs import wire

VERSION = 1

_PREFIX = "enginebuild detect: "


def attach(graph: gs.Graph, note: DetectorNote) -> None:
    graph.doc_string = _PREFIX + json.dumps(note, sort_keys=True)


def has_one(graph: gs.Graph) -> bool:
    return (graph.doc_string or "").startswith(_PREFIX)


def read(path: Path) -> DetectorNote:
    """The note of an ONNX file that has one."""
    with path.open("rb") as file:
        model, _ = wire.read(file)
    note: DetectorNote = json.loads(model.graph.doc_string.removeprefix(_PREFIX))
    return note
