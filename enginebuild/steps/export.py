"""Turn a PyTorch model into ONNX."""

import numpy as np
import torch

from enginebuild.accuracy.cases import Arrays
from enginebuild.common.contracts import ExportFacts, ExportParams, TensorInfo, TorchInput
from enginebuild.core.job import BY_PRODUCT, Job
from enginebuild.errors import StepError
from enginebuild.pytorch import call, detectors, loading, programs
from enginebuild.pytorch.attempts import Attempts
from enginebuild.pytorch.exporters import Traceable
from enginebuild.pytorch.trial import Trial

DEFAULT_OPSET = 18
_OLDEST_TRACED_OPSET = 18
"""The dynamo exporter reaches an older opset by converting the graph that it has traced."""


def run(job: Job[ExportParams]) -> ExportFacts:
    if not job.warmed:  # a warm-up of loading.py has done the same
        torch.set_num_threads(1)  # the examples are tiny, and sums in one order give the same bytes on any machine
    description = job.params["torch"]
    loaded = loading.load(description, job)
    opset = job.params["export"].get("opset", DEFAULT_OPSET)
    if not _may_keep(job, opset):
        loaded.transcript = None
    loaded.module = detectors.for_export(loaded.module, job)
    if loaded.program is not None:
        described, sizes = programs.inputs(loaded.program, description["inputs"])
    else:
        described = [_fully_described(each) for each in description["inputs"]]
        sizes = job.params["examples"]
    input_shapes = {each["name"]: each["shape"] for each in described}

    flat = call.Flat(loaded.module, description)
    loaded.watch(lambda: flat.bind(list(input_shapes)))
    flat.watcher = loaded.watch
    job.phase("running the model")
    trial = Trial(flat, described, sizes, job.params["feeds"])
    _check_outputs(trial.outputs, list(input_shapes), loaded.untrained)
    flat.watcher = None

    keeper = None
    if loaded.transcript:
        from enginebuild.pytorch.kept import Keeper

        keeper = Keeper(flat, loaded.transcript, job)
    traceable = Traceable(
        model=flat,
        tensors=trial.tensors(sizes),
        inputs=input_shapes,
        outputs=list(trial.outputs),
        opset=opset,
        keeper=keeper,
    )
    exported = Attempts(trial, traceable, job).export(job.params["export"].get("exporter"))
    for path in exported.folder.iterdir():
        if path.is_file():
            path.rename(job.out / path.name)
    facts: ExportFacts = {"bounds": exported.bounds, "shapes": input_shapes}
    if not exported.is_plain:
        facts["method"] = exported.attempt.method
        if keeper:
            print(f"the traced program is not kept: the export needed {exported.attempt}")
    return facts


def _may_keep(job: Job[ExportParams], opset: int) -> bool:
    """Whether to keep the traced program. The converter to older opsets reads the weights, and so may `detect`."""
    is_dynamo = job.params["export"].get("exporter") != "torchscript"
    is_detector = "detections" in job.params["torch"]
    return BY_PRODUCT in job.inputs and is_dynamo and opset >= _OLDEST_TRACED_OPSET and not is_detector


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
