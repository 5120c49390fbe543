"""Build one engine, or say why TensorRT would not."""

from pathlib import Path

from enginebuild.common import faults
from enginebuild.common.contracts import EngineFacts, EngineParams
from enginebuild.common.filenames import ENGINE, MODEL
from enginebuild.core.job import Job
from enginebuild.errors import StepError
from enginebuild.trt.build import Request, build
from enginebuild.trt.refusal import Complaints, Refusal


def run(job: Job[EngineParams]) -> EngineFacts:
    request = Request.of(job.params, job.context.get("gpu"), job.context.get("cache"))
    return build_or_explain(job, request, job.out / ENGINE)


def build_or_explain(job: Job[EngineParams], request: Request, engine_path: Path) -> EngineFacts:
    model = job.inputs["model"] / MODEL
    try:
        signature = build(model, request, engine_path, job.phase, job.warn)
        return {"inputs": signature["inputs"], "outputs": signature["outputs"]}
    except Refusal as refusal:
        faults.raise_if_machine_fault(refusal)
        # Only the words leave this block: the traceback holds the network, and so all the weights.
        refusal_text = str(refusal)
        complaints = refusal.complaints

    job.phase("explaining the refusal")
    message = f"{_explain(model, complaints, job.params)}\n\n{refusal_text}"
    refused = complaints.refused_nodes()
    # Facts are cached, so a refusal is a fact only if it is of an operator: only that is sure to happen again.
    if refused["operators"]:
        return {"refused": {"message": message, "nodes": refused["nodes"], "operators": refused["operators"]}}
    raise StepError(message)


def _explain(model: Path, complaints: Complaints, params: EngineParams) -> str:
    try:
        # Imported here, so that a build that succeeds does not load onnx. A target's `python` need not have it.
        from enginebuild.diagnosis.explain import explain
    except ModuleNotFoundError as error:
        return (
            f"TensorRT refused the graph. To have that explained, install `enginebuild[onnx]` under the target's "
            f"`python`, which has no {error.name}, and build with -B."
        )
    return explain(model, complaints, params["profiles"])
