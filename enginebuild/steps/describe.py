"""Find out what a repository holds, or what a model takes, for `enginebuild init`.

Each branch imports its own libraries, since the user may have installed only torch, or only onnx.
"""

from enginebuild.common.contracts import DescribeFacts, DescribeParams, GuessedInput, GuessedModel
from enginebuild.core.job import Job


def run(job: Job[DescribeParams]) -> DescribeFacts:
    if "find" in job.params:
        from enginebuild.guessing import finding

        return {"found": finding.find(job.params["find"])}
    return {"models": _models(job)}


def _models(job: Job[DescribeParams]) -> list[GuessedModel]:
    if "torch" in job.params:
        from enginebuild.pytorch import guess

        return [guess.of_module(job.params["torch"], job)]
    if "found" not in job.params:
        return [_of_onnx(job)]
    found = job.params["found"]
    if found["library"] == "onnx":
        from enginebuild.guessing import onnx_models

        return [onnx_models.with_hints(_of_onnx(job), found)]
    if found["library"] == "timm":
        from enginebuild.guessing import timm_models

        return [timm_models.describe(found, job)]
    if found["library"] == "diffusers":
        from enginebuild.guessing import diffusers_models

        return [diffusers_models.describe(found, job)]
    from enginebuild.guessing import transformers_models

    return transformers_models.describe(found, job)


def _of_onnx(job: Job[DescribeParams]) -> GuessedModel:
    from enginebuild.graphs import typing
    from enginebuild.surgery import dimensions, source

    graph = source.of_job(job)
    dimensions.bind(graph, {}, {})  # gives a name to each dynamic dimension
    inputs = [
        GuessedInput(name=each["name"], dtype=each["dtype"], shape=each["shape"])
        for each in typing.signature(graph)["inputs"]
    ]
    return {"inputs": inputs, "outputs": [tensor.name for tensor in graph.outputs]}
