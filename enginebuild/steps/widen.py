"""Make the fp32 form of a graph whose quantised layers are typed fp16, for a builder that overflows in those.

It needs only the converted graph, so it works under `--from onnx`. No scale or quantised value changes.
"""

from enginebuild.common.contracts import GraphFacts, WidenParams
from enginebuild.common.filenames import MODEL
from enginebuild.core.job import Job
from enginebuild.graphs import files, typing
from enginebuild.precision import conversion


def run(job: Job[WidenParams]) -> GraphFacts:
    graph = files.read(job.inputs["model"] / MODEL)
    typing.normalise(graph)
    conversion.widen_layers(graph)
    typing.normalise(graph)  # a new Cast may have the name of an old one
    files.write(graph, job.out / MODEL)
    signature = typing.signature(graph)
    return {"inputs": signature["inputs"], "outputs": signature["outputs"]}
