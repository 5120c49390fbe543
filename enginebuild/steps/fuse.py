"""Write a prepared graph's attention as ONNX's Attention operator. If it has none, the step writes no file."""

from enginebuild.common.contracts import FuseFacts, NoParams
from enginebuild.common.filenames import MODEL
from enginebuild.core.job import Job
from enginebuild.graphs import files
from enginebuild.precision import opsets
from enginebuild.surgery import attention_operator, inference, rewrite, source
from enginebuild.surgery.sweep import Sweep


def run(job: Job[NoParams]) -> FuseFacts:
    graph = source.load(job.inputs["model"] / MODEL, MODEL)
    output_shapes = [tensor.shape for tensor in graph.outputs]
    inference.forget(graph)
    Sweep(graph).run()
    if not rewrite.any_match(graph, [attention_operator.fuse]):
        return {"fused": 0}

    graph = opsets.raised_to(graph, attention_operator.OPSET, "the Attention operator")
    inference.forget(graph)
    sweep = Sweep(graph).run([attention_operator.fuse])
    for tensor, shape in zip(graph.outputs, output_shapes, strict=True):
        tensor.shape = shape
    files.write(graph, job.out / MODEL)
    return {"fused": sweep.applied[attention_operator.FUSE]}
