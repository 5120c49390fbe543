"""Record the source model's outputs for the samples, and at a few sizes. The checks compare with those."""

import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from enginebuild.accuracy import batching, cases, detections, inputs, samples
from enginebuild.accuracy.cases import Arrays, Case
from enginebuild.common import shapes
from enginebuild.common.contracts import ReferenceFacts, ReferenceParams, TensorInfo
from enginebuild.common.filenames import MODEL
from enginebuild.core.job import Job
from enginebuild.errors import StepError
from enginebuild.graphs import cpu, detector_note, files, noise
from enginebuild.precision import emulate
from enginebuild.precision.elements import BF16

MOST_ROWS = 256
"""How many rows of the user's samples are checked, unless `accuracy` needs them all."""

_LONG_PADDING = (
    "where padding is longer than the window of its attention, the model attends to nothing, which is undefined. "
    "Its outputs at those padded positions may differ from PyTorch's, so it is checked with one padded token"
)

_Runner = Callable[[Arrays], Arrays]
_Against = Literal["source", "baseline", "prepared"]
"""Which model gave the outputs. The baseline is the source with only the edits that the user asked for."""


def run(job: Job[ReferenceParams]) -> ReferenceFacts:
    random_operators = noise.operators(files.read(job.inputs["prepared"] / MODEL))
    if "torch" in job.params:
        from enginebuild import pytorch

        model = pytorch.Runner(job.params["torch"], job, hold_noise=bool(random_operators))
        facts = _write_cases(job, model, "source", model.omitted_arguments, model.attends_to_nothing)
    else:
        facts = _run_onnx(job, hold_noise=bool(random_operators))
    if random_operators:
        facts["noise"] = random_operators
    return facts


def _run_onnx(job: Job[ReferenceParams], hold_noise: bool) -> ReferenceFacts:
    """Write the cases with the first of `_onnx_loaders` that works on all of them."""
    errors: list[StepError] = []
    for against, load in _onnx_loaders(job, hold_noise):
        try:
            return _write_cases(job, load(), against)
        except (cpu.Unsupported, cpu.Failed) as error:
            print(f"can't use the {against} graph: {error}")
            errors.append(error.with_traceback(None))  # the traceback's frames would keep the model in memory
            for path in job.out.iterdir():
                path.unlink()
    run_failures = [error for error in errors if isinstance(error, cpu.Failed)]
    if run_failures:
        raise StepError(
            f"the source model fails at {run_failures[-1]}\nIf it can't take that size, change `profiles`. "
            "If it can't take those values, give `samples`, or a `range` for the input."
        )
    return {"unchecked": f"onnxruntime can't run the graph: {errors[-1]}"}


def _onnx_loaders(job: Job[ReferenceParams], hold_noise: bool) -> Iterator[tuple[_Against, Callable[[], _Runner]]]:
    """The ways to run an ONNX source, starting with the one that depends least on our own code."""

    def emulated(path: Path) -> _Runner:
        # fp16 is not rounded: an overflow that is also in the reference would go unnoticed.
        return emulate.runner(files.read(path), job.scratch, rounded=[BF16])

    name = job.params.get("file", MODEL)
    source = job.inputs["source"] / name if "source" in job.inputs else Path(job.params["path"])
    against: _Against = "source" if name == MODEL else "baseline"
    if not hold_noise:
        yield against, lambda: cpu.load(source)
    yield against, lambda: emulated(source)
    yield "prepared", lambda: emulated(job.inputs["prepared"] / MODEL)


def _write_cases(
    job: Job[ReferenceParams],
    model: _Runner,
    against: _Against,
    omitted: Collection[str] = (),
    attends_to_nothing: Callable[[Arrays], bool] = lambda arrays: False,
) -> ReferenceFacts:
    """Write the samples as they are, if those are wanted, and then one case for each of `sizes`.

    `omitted` names the arguments that the model accepts and the spec leaves out.
    """
    params = job.params
    graph_inputs = params["signature"]["inputs"]
    facts: ReferenceFacts = {"inputs": "real" if params["samples"] else "random", "against": against, "cases": 0}
    note = None
    if "detect" in params:
        note = detector_note.read(job.inputs["prepared"] / MODEL)
        model = detections.reference(model, params["detect"], note)
    selection = None
    if params["samples"] and params["with_samples"]:
        most_rows = None if params.get("every_sample") else MOST_ROWS
        selection = samples.select(params["samples"], graph_inputs, most_rows, job.warn)

    real_cases = (_real_case(sample, graph_inputs) for sample in ([] if selection is None else selection))
    largest = None
    rows = 0
    all_nan: set[str] = set()
    for case in itertools.chain(real_cases, _sized_cases(job, attends_to_nothing)):
        job.phase(f"running the source model at {case.label}")
        case = replace(case, outputs=_outputs(params, model, case), detector=note)
        for name, array in case.outputs.items():
            if name not in all_nan and _is_all_nan(array):
                all_nan.add(name)
                job.warn(
                    f"the source model's {name!r} is all NaN at {case.label}, so nothing is compared there: "
                    "give `samples`, or a `range` for its inputs"
                )
        cases.write(case, job.out)
        facts["cases"] += 1
        rows += case.rows
        if case.rows > (largest.rows if largest else 0):
            largest = case

    if selection is not None:
        facts["samples"] = {"checked": rows, "total": selection.total}
        for warning in selection.warnings(omitted):
            job.warn(warning)
    if largest and batching.batch_dimension(graph_inputs):
        facts["separate_rows"] = batching.has_separate_rows(model, largest)
    return facts


def _real_case(sample: samples.Sample, graph_inputs: list[TensorInfo]) -> Case:
    """A case without outputs."""
    filler = batching.rows_in(sample.arrays, graph_inputs) - sample.rows
    return Case(sample.name, True, sample.arrays, outputs={}, rows=sample.rows, filler=filler, labels=sample.labels)


def _sized_cases(job: Job[ReferenceParams], attends_to_nothing: Callable[[Arrays], bool]) -> Iterator[Case]:
    """A case without outputs for each of `sizes`. It is resized from one of the first samples, if there are any."""
    params = job.params
    graph_inputs = params["signature"]["inputs"]
    given: list[samples.Sample] = []
    if params["samples"]:
        given = list(itertools.islice(samples.read(params["samples"], graph_inputs), len(params["sizes"])))
    for index, sizes in enumerate(params["sizes"]):
        to_resize = given[index % len(given)].arrays if given else None
        arrays = inputs.make(graph_inputs, sizes, params["feeds"], to_resize, seed=index)
        yield Case(inputs.label(sizes), real=False, inputs=arrays, outputs={})
        is_usual_size = params["with_samples"] and index == min(1, len(params["sizes"]) - 1)
        if is_usual_size and (padded := inputs.padded(arrays, params["feeds"])):
            _unmask_new_tokens(padded, graph_inputs, sizes)
            if attends_to_nothing(padded):
                job.warn(_LONG_PADDING)
                padded = {name: _with_last_of(padded[name], array) for name, array in arrays.items()}
            yield Case(f"{inputs.label(sizes)}, with padding", real=False, inputs=padded, outputs={})


def _with_last_of(padded: NDArray[Any], array: NDArray[Any]) -> NDArray[Any]:
    """`array`, with padding in its last position only."""
    return array if padded is array else np.concatenate([array[..., :-1], padded[..., -1:]], axis=-1)


def _unmask_new_tokens(padded: Arrays, graph_inputs: list[TensorInfo], sizes: dict[str, int]) -> None:
    """A decoder's mask of `past+new` has its padding in the past.

    With a sliding window, a new token that is masked may see no token at all, and attention over nothing is undefined.
    """
    token_dims = [each["shape"][-1] for each in graph_inputs if each["name"].endswith("ids") and each["shape"]]
    for each in graph_inputs:
        dims = shapes.names(each["shape"][-1:])
        new = next((dim for dim in dims if dim in token_dims), None)
        mask = padded[each["name"]]
        if each["name"].endswith("attention_mask") and len(dims) > 1 and new:
            mask[..., mask.shape[-1] - sizes[new] :] = 1


def _outputs(params: ReferenceParams, model: _Runner, case: Case) -> Arrays:
    """Run the model on a case. Returns only those outputs that the prepared graph has."""
    copies = {name: array.copy() for name, array in case.inputs.items()}  # the model may edit its inputs
    try:
        returned = model(copies)
    except cpu.Failed as error:
        raise cpu.Failed(f"{case.label}: {error}") from None
    outputs = {}
    for tensor in params["signature"]["outputs"]:
        name = tensor["name"]
        if name not in returned:
            raise cpu.Unsupported(f"the source model has no output {name!r}")
        outputs[name] = np.asarray(returned[name])
    return outputs


def _is_all_nan(array: NDArray[Any]) -> bool:
    return array.size > 0 and not cases.is_discrete(array.dtype) and bool(np.isnan(array).all())
