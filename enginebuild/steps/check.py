"""Measure an ONNX graph against the source model, on the CPU, as the GPU would compute it."""

import onnx_graphsurgeon as gs

from enginebuild.accuracy import cases, measure
from enginebuild.common import words
from enginebuild.common.contracts import CheckParams, Measured
from enginebuild.common.filenames import MODEL
from enginebuild.core.job import Job
from enginebuild.graphs import cpu, files, noise
from enginebuild.precision import evaluation

_ON_CALIBRATION_DATA = (
    "it is checked on data that it was calibrated on, which flatters it: give `samples` that are not in `calibration`"
)


def run(job: Job[CheckParams]) -> Measured:
    reference = job.inputs["reference"]
    if not cases.any_in(reference):
        return {"unchecked": "the source model can't be run on the CPU"}
    compare = measure.load_compare(job.params["compare"])
    graph = files.read(job.inputs["model"] / MODEL)
    caveats = _caveats(graph, job.params)
    measurements = measure.Measurements(compare, job.params.get("metrics"), job.scratch)
    try:
        evaluation.measure(graph, cases.read(reference), measurements, job.scratch)
    except cpu.Unsupported as error:
        return {"unchecked": f"onnxruntime can't run the graph: {error}"}
    facts = measurements.facts()
    facts["caveats"] += caveats
    for caveat in facts["caveats"]:
        job.warn(caveat)
    return facts


def _caveats(graph: gs.Graph, params: CheckParams) -> list[str]:
    """What weakens the check, whatever the outputs are."""
    caveats = []
    if random := noise.operators(graph):
        caveats.append(
            f"the graph draws random numbers ({words.joined(random, 'and')}), so it is checked with the noise held "
            "equal to the source model's. An engine draws other numbers: to verify one, make the noise an input"
        )
    if unheld := [operator for operator in random if operator not in noise.HELD]:
        caveats.append(f"the noise of {words.joined(unheld, 'and')} can't be held, so the errors are partly chance")
    if params.get("on_calibration_data"):
        caveats.append(_ON_CALIBRATION_DATA)
    return caveats
