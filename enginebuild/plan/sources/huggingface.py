"""`huggingface:` a model on the hub, or a folder that save_pretrained wrote."""

from __future__ import annotations

import posixpath
from functools import cached_property
from typing import TYPE_CHECKING, cast

from enginebuild.core.step import Name
from enginebuild.core.task import Recipe, Task
from enginebuild.plan.sources.base import Origin, SourceLocation, code_reads

if TYPE_CHECKING:
    from enginebuild.common.contracts import FetchFacts
    from enginebuild.common.settings import HubFiles
    from enginebuild.pytorch.sources import huggingface
    from enginebuild.store.result import Result


class Location(SourceLocation):
    """Fetching only resolves the revision to a commit. The model's own library downloads the files."""

    _adapter_commit: str | None = None
    """The fetch task sets it, for an adapter on the hub."""

    @property
    def packages(self) -> tuple[str, ...]:
        packages = ["huggingface-hub"]
        if "." not in self.model.source.get("class", ""):  # a dotted class is of another library
            packages.append("transformers")
        if "adapter" in self.model.source:
            packages.append("peft")
        return tuple(packages)

    @property
    def library_modules(self) -> tuple[str, ...]:
        source = self.model.source
        may_be_other_library = "." in source.get("class", "") or "subfolder" in source
        if may_be_other_library or source.get("args", {}).get("trust_remote_code"):
            return ()
        return ("transformers.models.auto.modeling_auto", "transformers.modeling_utils")

    def fetch_task(self) -> Task[Result[FetchFacts]] | None:
        if not self._hub_name and not self._adapter_name:
            return None
        return self.pin_task(self._resolve, ("huggingface-hub",))

    def _resolve(self) -> Recipe[Result[FetchFacts]]:
        """Its value is the model's commit, if the model is on the hub."""
        if self._adapter_name:
            step = self.pin_step(self._adapter_name, "main")
            if self._hub_name:
                step.name = Name("fetch-adapter", self.model.name)
            pinned = yield from step.result()
            self._adapter_commit = pinned.facts["commit"]
        if self._hub_name:
            pinned = yield from self.pin_step(self._hub_name, self.model.source.get("revision", "main")).result()
        return pinned

    def origin(self, fetched: Result[FetchFacts] | None) -> Origin:
        source = self.model.source
        files = self.processor(fetched)
        description = cast("huggingface.Description", self._torch_model())
        description["repo"] = files["repo"]
        description["revision"] = files.get("revision")
        for key in ("subfolder", "class", "args", "task"):
            if key in source:
                description[key] = source[key]
        reads = code_reads(self.model.wrap)
        if not self._hub_name:
            reads += (f"file:{posixpath.join(description['repo'], source.get('subfolder', ''), 'config.json')}",)
        if self._adapter_name and self._adapter_commit:
            description["adapter"] = {"repo": self._adapter_name, "revision": self._adapter_commit}
        elif "adapter" in source:
            description["adapter"] = {"repo": source["adapter"]["folder"]}
            reads += (f"file:{source['adapter']['folder']}/adapter_config.json",)
        return Origin({}, reads, torch=description)

    def processor(self, fetched: Result[FetchFacts] | None) -> HubFiles:
        source = self.model.source
        files: HubFiles = {"repo": self._hub_name or source["repo"]["folder"]}
        if fetched and self._hub_name:
            files["revision"] = fetched.facts["commit"]
        if "subfolder" in source:
            files["subfolder"] = source["subfolder"]
        return files

    @cached_property
    def _hub_name(self) -> str | None:
        return self.hub_name(self.model.source["repo"])

    @cached_property
    def _adapter_name(self) -> str | None:
        return self.hub_name(self.model.source["adapter"]) if "adapter" in self.model.source else None
