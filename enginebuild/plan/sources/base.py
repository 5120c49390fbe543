"""What every kind of source provides, and the parts that several share."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

from enginebuild.common import shapes, urls
from enginebuild.common.tuples import NamedTuple
from enginebuild.core.step import Name, Step
from enginebuild.core.task import Recipe, Task
from enginebuild.errors import Unavailable
from enginebuild.plan import kinds
from enginebuild.spec.resolved import code_files

if TYPE_CHECKING:
    from collections.abc import Callable

    from enginebuild.common.contracts import FetchFacts, FetchParams, TorchInput, TorchModel
    from enginebuild.common.settings import HubFiles, RepoSettings
    from enginebuild.plan.machine import Machine
    from enginebuild.spec.resolved import Model
    from enginebuild.store.result import Result


class Origin(NamedTuple):
    """What a step needs in order to load the source model."""

    inputs: dict[str, Result[object]]
    """The fetched file, if there is one."""
    reads: tuple[str, ...]
    torch: TorchModel | None = None
    """For a PyTorch model."""
    path: str | None = None
    """For an ONNX file on this disk."""


def code_reads(*references: str | None) -> tuple[str, ...]:
    """Observations of the files that `file.py:name` references name."""
    return tuple(f"code:{file}" for file in code_files(*references))


class SourceLocation:
    """Knows how to fetch one model's source, and how to describe it to workers."""

    is_pytorch = True
    """Whether the source has to be exported. If not, it is ONNX already."""

    def __init__(self, model: Model, machine: Machine) -> None:
        self.model = model
        self.machine = machine

    @property
    def packages(self) -> tuple[str, ...]:
        """The distributions that loading it needs, beyond torch."""
        return ()

    @property
    def library_modules(self) -> tuple[str, ...]:
        """What loading it imports before any code of the user's can run. Empty if it begins with such code."""
        return ()

    def fetch_task(self) -> Task[Result[FetchFacts]] | None:
        """None if the source is on this disk."""
        raise NotImplementedError

    def origin(self, fetched: Result[FetchFacts] | None) -> Origin:
        """`fetched` is the value of the fetch task, if there is one."""
        raise NotImplementedError

    def processor(self, fetched: Result[FetchFacts] | None) -> HubFiles | None:
        """Where the model's own processor is, if it has one."""
        return None

    def pin_step(self, hub_name: str, revision: str) -> Step[FetchFacts]:
        """The step that resolves a revision on the hub to its commit, once."""
        step = kinds.FETCH.step(self.machine.python(self.model.python), {"repo": hub_name, "revision": revision})
        step.cache = "pin"
        step.timeout = self.model.timeout
        return step

    def pin_task(
        self, recipe: Callable[[], Recipe[Result[FetchFacts]]], packages: tuple[str, ...]
    ) -> Task[Result[FetchFacts]]:
        """The fetch task of a recipe that asks the hub, for which it needs `packages`."""
        task = Task(Name("fetch", self.model.name), (), recipe)
        if not self.model.python:
            try:
                kinds.versions(self.machine.python(), packages)
            except Unavailable as error:
                task.blocked = error
        return task

    def hub_name(self, repo: RepoSettings) -> str | None:
        """None unless `repo` is on the hub. As in from_pretrained, a folder of that name comes first."""
        return None if (self.machine.root / repo["folder"]).is_dir() else repo.get("name")

    @cached_property
    def aliases(self) -> dict[str, str]:
        """The spec's names for the parameters of the steps that run the model."""
        kind = self.model.kind
        found = {"torch": kind, "feeds": "inputs", "examples": "traced sizes"}
        found |= {f"{kind}.{key}": key for key in ("wrap", "call", "inputs", "outputs")}
        found[f"{kind}.detections"] = "detect.max"
        found |= {f"inputs.{index}": f"inputs.{name}" for index, name in enumerate(self.model.inputs)}
        return found

    def _torch_model(self) -> TorchModel:
        """The keys that every PyTorch source has. A subclass adds those of its loader's `Description`."""
        model = self.model
        fixed = model.fixed
        inputs = []
        for name, described in model.inputs.items():
            each: TorchInput = {"name": name, "dtype": described.get("dtype")}
            if "shape" in described:
                each["shape"] = [shapes.substitute(dim, fixed) for dim in described["shape"]]
            inputs.append(each)
        description: TorchModel = {"wrap": model.wrap, "call": model.call, "inputs": inputs, "outputs": model.outputs}
        if model.detect and "head" not in model.detect:
            description["detections"] = model.detect["max"]
        return description

    def _download_task(self, file_name: str) -> Task[Result[FetchFacts]] | None:
        """A task that downloads the model's file under this name, if the spec gives a URL for it."""
        file = self.model.file
        if not file or not urls.is_url(file["url"]):
            return None

        def download() -> Recipe[Result[FetchFacts]]:
            params: FetchParams = {"url": urls.public(file["url"]), "sha256": file.get("sha256"), "name": file_name}
            step = kinds.FETCH.step(self.machine.python(), params)
            step.context = {"url": file["url"]}
            step.cache = "pin"
            step.timeout = self.model.timeout
            return step.result()

        return Task(Name("fetch", self.model.name), (), download, cost=10)
