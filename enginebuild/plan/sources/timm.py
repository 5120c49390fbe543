"""`timm:` a name in timm's own list, or a repository or a folder that timm saved."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, cast

from enginebuild.common import urls
from enginebuild.common.filenames import CHECKPOINT
from enginebuild.errors import StepError
from enginebuild.plan.sources.base import Origin, SourceLocation, code_reads

if TYPE_CHECKING:
    from enginebuild.common.contracts import FetchFacts
    from enginebuild.common.settings import HubFiles
    from enginebuild.core.step import Step
    from enginebuild.core.task import Task
    from enginebuild.pytorch.sources import timm
    from enginebuild.store.result import Result


class Location(SourceLocation):
    """Fetching downloads `weights` if that is a URL, and else pins the repository that has the published ones."""

    @property
    def packages(self) -> tuple[str, ...]:
        return ("timm",)

    @property
    def library_modules(self) -> tuple[str, ...]:
        return ("timm",)

    def fetch_task(self) -> Task[Result[FetchFacts]] | None:
        if self._has_url:
            return self._download_task(CHECKPOINT)
        source = self.model.source
        is_pretrained = "weights" not in source and source.get("args", {}).get("pretrained", True)
        if not self._name or (self._is_listed and not is_pretrained):
            return None
        return self.pin_task(lambda: self._pin().result(), self.packages)

    def origin(self, fetched: Result[FetchFacts] | None) -> Origin:
        source = self.model.source
        description = cast("timm.Description", self._torch_model())
        description["loader"] = "timm"
        reads = code_reads(self.model.wrap)
        if self._name and self._is_listed:
            description["name"] = self._name
        if files := self._files(fetched):
            description["files"] = files
        if not self._name:
            reads += (f"file:{source['name']['folder']}/config.json",)
        if "args" in source:
            description["args"] = source["args"]
        if fetched and self._has_url:
            description["weights"] = None
            return Origin({"file": fetched}, reads, torch=description)
        if "weights" in source:
            description["weights"] = source["weights"]["url"]
            reads += (f"file:{description['weights']}",)
        return Origin({}, reads, torch=description)

    def processor(self, fetched: Result[FetchFacts] | None) -> HubFiles:
        if self._name and self._is_listed:
            return {"repo": self._name, "timm": "listed"}
        files = self._files(fetched)
        assert files
        return {**files, "timm": "saved"}

    def _pin(self) -> Step[FetchFacts]:
        assert self._name
        step = self.pin_step(self._name, "main")
        if self._is_listed:
            step.params = {**step.params, "library": "timm"}
            step.isolated = True  # it imports torch
        return step

    def _files(self, fetched: Result[FetchFacts] | None) -> HubFiles | None:
        """The folder, or the commit that is pinned. None for a listed model without its published weights."""
        if not self._name:
            return {"repo": self.model.source["name"]["folder"]}
        if fetched and not self._has_url:
            return {"repo": fetched.facts.get("repo", self._name), "revision": fetched.facts["commit"]}
        if self._is_listed:
            return None
        raise StepError("with `weights` at a URL, `timm.name` must be a folder or a name such as resnet18")

    @cached_property
    def _name(self) -> str | None:
        """None for a folder. One with no config.json may only happen to be named as a model is."""
        written = self.model.source["name"]
        is_saved_here = (self.machine.root / written["folder"] / "config.json").is_file()
        return None if is_saved_here else written.get("name")

    @property
    def _is_listed(self) -> bool:
        return self._name is not None and "/" not in self._name

    @property
    def _has_url(self) -> bool:
        return self.model.file is not None and urls.is_url(self.model.file["url"])
