"""Measure a graph against the source model's outputs."""

from collections.abc import Iterable
from pathlib import Path

import onnx_graphsurgeon as gs

from enginebuild.data.cases import Case
from enginebuild.data.measure import Compare, Measurements
from enginebuild.graphs import cpu
from enginebuild.precision import emulate


def measure(graph: gs.Graph, cases: Iterable[Case], compare: Compare | None, scratch: Path) -> Measurements:
    """Run `graph`, which is used up, on each case. Raises cpu.Unsupported if it can't be loaded."""
    measurements = Measurements(compare)
    try:
        run = emulate.runner(graph, scratch)
    except cpu.Invalid as error:
        measurements.problems.append(f"the graph is not valid ONNX: {error}")
        return measurements
    for case in cases:
        try:
            outputs = run(case.inputs)
        except cpu.Failed as error:
            measurements.cases += 1
            measurements.problems.append(
                f"the graph fails at {case.label}, where the source model runs: {error}"
            )
        else:
            measurements.add(case, outputs)
    return measurements
