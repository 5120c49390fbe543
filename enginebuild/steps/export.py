"""Turn a PyTorch model into ONNX."""

import numpy as np
import torch

from enginebuild.accuracy.cases import Arrays
from enginebuild.common.contracts import ExportFacts, ExportParams, TensorInfo, TorchInput
from enginebuild.core.job import Job
from enginebuild.errors import StepError
from enginebuild.pytorch import call, detectors, loading, programs
from enginebuild.pytorch.attempts import Attempts
from enginebuild.pytorch.exporters import Traceable
from enginebuild.pytorch.trial import Trial

DEFAULT_OPSET = 18


def run(job: Job[ExportParams]) -> ExportFacts:
    torch.set_num_threads(1)  # the examples are tiny, and sums in one order give the same bytes on any machine
    description = job.params["torch"]
    loaded = loading.load(description, job)
    loaded.module = detectors.for_export(loaded.module, job)
    if loaded.program is not None:
        described, sizes = programs.inputs(loaded.program, description["inputs"])
    else:
        described = [_fully_described(each) for each in description["inputs"]]
        sizes = job.params["examples"]
    input_shapes = {each["name"]: each["shape"] for each in described}

    flat = call.Flat(loaded.module, description)
    flat.bind(list(input_shapes))
    job.phase("running the model")
    trial = Trial(flat, described, sizes, job.params["feeds"])
    _check_outputs(trial.outputs, list(input_shapes), loaded.untrained)

    traceable = Traceable(
        model=flat,
        tensors=trial.tensors(sizes),
        inputs=input_shapes,
        outputs=list(trial.outputs),
        opset=job.params["export"].get("opset", DEFAULT_OPSET),
    )
    exported = Attempts(trial, traceable, job).export(job.params["export"].get("exporter"))
    for path in exported.folder.iterdir():
        if path.is_file():
            path.rename(job.out / path.name)
    facts: ExportFacts = {"bounds": exported.bounds, "shapes": input_shapes}
    if not exported.is_plain:
        facts["method"] = exported.attempt.method
    return facts


def _fully_described(each: TorchInput) -> TensorInfo:
    assert each["dtype"], "the spec gives a type and a shape to every input, except to a program's"
    return {"name": each["name"], "dtype": each["dtype"], "shape": each["shape"]}


def _check_outputs(outputs: Arrays, input_names: list[str], untrained: list[str]) -> None:
    for name, array in outputs.items():
        if untrained and np.isnan(array).any():
            raise StepError(
                f"the output {name!r} uses weights that the checkpoint lacks ({', '.join(untrained[:8])}): "
                "choose the `class` that it was trained with, or leave that output out of `outputs`"
            )
    for name in outputs:
        if name in input_names:
            raise StepError(f"{name!r} names an input and an output: rename the input")
