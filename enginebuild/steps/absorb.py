"""Merge a timing cache from elsewhere into this GPU's, for `enginebuild timing import`."""

from pathlib import Path

from enginebuild.builders import CLASSIC
from enginebuild.core.job import Facts, Job
from enginebuild.gpu import Gpu
from enginebuild.store.timing import Shelf
from enginebuild.trt import tactics
from enginebuild.trt.library import echo, load


def run(job: Job) -> Facts:
    library = load(CLASSIC)
    shelf = Shelf.of(Path(job.context["cache"]), Gpu(**job.context["gpu"]), library.name, library.version)
    with library.listen(echo):
        tactics.absorb(Path(job.params["file"]).read_bytes(), shelf, job.params["variant"], job.warn)
    return shelf.label
