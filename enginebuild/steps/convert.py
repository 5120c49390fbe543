"""Write a precision into the prepared graph."""

from enginebuild.core.job import Facts, Job
from enginebuild.graphs import files
from enginebuild.precision import recipe


def run(job: Job) -> Facts:
    graph = files.read(job.inputs["model"] / files.MODEL)
    facts = recipe.apply(graph, job.params["precision"], job.params.get("convert", {}))
    files.write(graph, job.out / files.MODEL)
    return facts
