"""A precision with its exceptions, and the one function that writes it into a graph."""

import math
from dataclasses import dataclass
from fnmatch import fnmatchcase

import onnx_graphsurgeon as gs

from enginebuild.core.job import Facts
from enginebuild.graphs import files, typing
from enginebuild.precision import casts, hazards, nodes
from enginebuild.precision.nodes import BF16, FP16, FP32


def apply(graph, precision, settings):
    nodes.normalise(graph)
    element = {"fp16": FP16, "bf16": BF16}.get(precision)
    kept = set()
    if element:
        hazards.clamp_sentinels(graph, element, kept)
        kept |= hazards.unsafe(graph, element)
        casts.retype(graph, {n.name: FP32 if n.name in kept else element for _, n in nodes.walk(graph)})
    casts.retype_ends(graph, settings.get("io", {}))
    return {**typing.signature(graph), "kept": sorted(kept), "share": 1.0}
