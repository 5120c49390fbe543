"""The tasks that a model has once: fetch, export, prepare, reference and calibrate."""

import posixpath
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from enginebuild import shapes, urls
from enginebuild.core.step import Name, Recipe, Skip, Step, Task
from enginebuild.core.toolchain import Python
from enginebuild.errors import StepError, Unavailable, UsageError
from enginebuild.plan import kinds, sizes
from enginebuild.plan.machine import Machine
from enginebuild.spec import matches
from enginebuild.spec.resolved import Json, Model, Profile
from enginebuild.store.result import Result

BASELINE = "baseline.onnx"
UNCHECKED = "--no-check was given"


@dataclass(frozen=True)
class Origin:
    """How a worker gets at the source model: what export and reference both need."""

    description: Json
    inputs: dict[str, Result]
    reads: tuple[str, ...]


@dataclass(frozen=True)
class Prepared:
    result: Result
    origin: Origin | None
    """None under `--from onnx`."""
    profiles: dict[str, dict[str, Profile]]
    """By target."""
    bounds: dict[str, list[int]]


def code(*references: str | None) -> tuple[str, ...]:
    """Observations of the files that `file.py:name` references name."""
    files = (reference.rpartition(":")[0] for reference in references if reference)
    return tuple(f"code:{file}" for file in files if file.endswith(".py"))


@dataclass
class Source:
    model: Model
    machine: Machine
    check: bool

    @cached_property
    def fixed(self) -> sizes.Sizes:
        return self.model.fixed

    @cached_property
    def feeds(self) -> Json:
        found: Json = {}
        for name, described in self.model.inputs.items():
            if "range" in described:
                found.setdefault(name, {})["range"] = described["range"]
            if "values" in described:
                found.setdefault(name, {})["values"] = [shapes.substitute(d, self.fixed) for d in described["values"]]
        return found

    @property
    def python(self) -> Python:
        """The interpreter for the model's own code."""
        return self.machine.python(self.model.python)

    def step(self, function: str, *references: str | None, **fields: Any) -> Step:
        """A step of this model. It is isolated if it runs the model, or any of the user's `references`."""
        isolated = fields.pop("isolated", False) or any(references)
        reads = (*fields.pop("reads", ()), *code(*references), *(self._declared if isolated else ()))
        python = self.python if isolated else self.machine.python()
        context = {"model": self.model.name, **fields.pop("context", {})}
        fields.setdefault("timeout", self.model.timeout)
        if isolated:
            fields |= {"traced": True, "tools": {"python": python.version}}
        return kinds.step(function, python, isolated=isolated, reads=reads, context=context, **fields)

    @property
    def measuring(self) -> str:
        """The cache mode of a step that only serves the checks."""
        return "record" if self.check else "only"

    @cached_property
    def fetch(self) -> Task | None:
        if self._hub_name:
            lacking = kinds.lacking(self.machine.python(), "huggingface-hub") if not self.model.python else None
            return Task(Name("fetch", self.model.name), (), self._fetch_commit, blocked=lacking)
        if self._file and urls.is_url(self._file["url"]):
            return Task(Name("fetch", self.model.name), (), self._fetch_file, cost=10)
        return None

    @cached_property
    def export(self) -> Task | None:
        if self.model.kind == "onnx":
            return None
        hub = ("huggingface-hub",) * (self.model.kind == "huggingface")
        hub += ("transformers",) * (bool(hub) and "." not in self.model.source.get("class", ""))
        try:
            lacking = kinds.lacking(self.python, *hub, *kinds.KINDS["export"].tools)
        except Unavailable as error:
            lacking = error
        needs = (self.fetch,) if self.fetch else ()
        return Task(Name("export", self.model.name), needs, self._export, cost=15, blocked=lacking)

    @cached_property
    def prepare(self) -> Task:
        earlier = self.export or self.fetch
        lacking = (
            None if earlier and earlier.blocked else kinds.lacking(self.machine.python(), *kinds.KINDS["prepare"].tools)
        )
        return Task(Name("prepare", self.model.name), (earlier,) if earlier else (), self._prepare, blocked=lacking)

    @cached_property
    def reference(self) -> Task:
        return Task(Name("reference", self.model.name), (self.prepare,), self._reference, cost=5)

    @cached_property
    def calibrate(self) -> Task:
        return Task(Name("calibrate", self.model.name), (self.prepare,), self._calibrate, cost=20)

    def reference_step(self, prepared: Prepared, at: list[sizes.Sizes], with_samples: bool, **fields: Any) -> Step:
        """Run the source model. Where the graph was edited on purpose, the edited graph stands for it."""
        facts, origin = prepared.result.facts, prepared.origin
        samples, reads = self._data(self.model.samples or self.model.calibration) if origin else (None, ())
        params: Json = {"sizes": at, "samples": samples, "with_samples": with_samples, "feeds": self.feeds}
        params["signature"] = {"inputs": facts["inputs"], "outputs": facts["outputs"]}
        inputs = {"prepared": prepared.result}
        if BASELINE in prepared.result.files or not origin:
            inputs["source"], params["file"] = prepared.result, BASELINE if origin else "model.onnx"
        else:
            params, inputs, reads = params | origin.description, inputs | origin.inputs, reads + origin.reads
        if "torch" in params:
            fields |= {"isolated": True, "preload": ("torch",)}
        fields |= {"params": params, "inputs": inputs, "reads": reads, "traced": "path" in params}
        generator = samples.get("generator") if samples else None
        return self.step(
            "reference", generator, cache=self.measuring, aliases={"signature": "", "samples.files": ""}, **fields
        )

    def prepared(self, result: Result, origin: Origin | None, bounds: dict[str, list[int]]) -> Prepared:
        inputs = result.facts["inputs"]
        try:
            profiles = {target: sizes.profiles(self.model, target, inputs, self.feeds) for target in self.model.builds}
        except StepError as error:  # a warning may hold the better fix
            raise StepError("\n".join([*result.warnings, str(error)])) from None
        return Prepared(result, origin, profiles, bounds)

    def _fetch_commit(self) -> Recipe:
        params = {"repo": self._hub_name, "revision": self.model.source.get("revision", "main")}
        return (yield kinds.step("fetch", self.python, params=params, cache="pin", timeout=self.model.timeout))

    def _fetch_file(self) -> Recipe:
        assert self._file
        url, name = self._file["url"], "model.onnx" if self.model.kind == "onnx" else "model.bin"
        params = {"url": urls.public(url), "sha256": self._file.get("sha256"), "name": name}
        return (yield self.step("fetch", params=params, context={"url": url}, cache="pin"))

    def _export(self, fetched: Result | None = None) -> Recipe:
        model, origin = self.model, self._torch_origin(fetched)
        dims = shapes.names(dim for each in origin.description["torch"]["inputs"] for dim in each.get("shape", ()))
        values = shapes.names(dim for feed in self.feeds.values() for dim in feed.get("values", ()))
        examples = sizes.examples(model, list(dict.fromkeys(dims + values)))
        params = {**origin.description, "export": model.export, "examples": examples, "feeds": self.feeds}
        fields = {"params": params, "inputs": origin.inputs, "reads": origin.reads, "aliases": {"torch": "model"}}
        result = yield self.step("export", isolated=True, preload=("torch",), **fields)
        return origin, result

    def _prepare(self, earlier: Any = None) -> Recipe:
        model, bounds = self.model, {}
        wanted = {
            name: {k: v for k, v in each.items() if k in ("dtype", "shape")} for name, each in model.inputs.items()
        }
        params = {"inputs": wanted, "fixed": self.fixed, "graph": model.graph}
        if model.kind != "onnx":
            origin, exported = earlier
            given, bounds = Origin({}, {"source": exported}, ()), exported.facts["bounds"]
            params["inputs"] = {
                n: {"shape": s} for n, s in exported.facts["shapes"].items() if n not in wanted
            } | wanted
        elif earlier:
            origin = given = Origin({"file": "model.onnx"}, {"source": earlier}, self._declared)
        else:
            origin = given = Origin({"path": model.source["url"]}, {}, (f"file:{model.source['url']}", *self._declared))
        if model.kind == "onnx":
            params |= {"outputs": model.outputs, **given.description}
        fields = {"params": params, "inputs": given.inputs, "reads": given.reads, "traced": "path" in params}
        return self.prepared((yield self.step("prepare", *model.graph.get("surgery", ()), **fields)), origin, bounds)

    def _reference(self, prepared: Prepared) -> Recipe:
        every = [profile for profiles in prepared.profiles.values() for profile in profiles.values()]
        at = sizes.for_checks(every, prepared.result.facts["inputs"], prepared.bounds)
        result = yield self.reference_step(prepared, at, with_samples=True)
        if result is None:
            raise Skip(UNCHECKED)
        return result

    def _calibrate(self, prepared: Prepared) -> Recipe:
        if prepared.result.facts.get("quantised"):
            raise Skip("the graph has its own scales")
        data, reads = self._data(self.model.calibration)
        if data is None:
            raise UsageError(f"{self.model.name}: int8 and fp8 need real inputs: add `calibration: data/*.npz`")
        params = {"data": data, "method": self.model.convert.get("method")}
        fields = {"params": params, "inputs": {"model": prepared.result}, "reads": reads, "aliases": {"data.files": ""}}
        return (yield self.step("calibrate", data.get("generator"), **fields))

    def _torch_origin(self, fetched: Result | None) -> Origin:
        model, source = self.model, dict(self.model.source)
        reads, inputs = code(source.get("factory"), model.wrap), {}
        if model.kind == "huggingface":
            source["repo"] = self._hub_name or source["repo"]["folder"]
            source["revision"] = fetched and fetched.facts["commit"]
            if not fetched:
                config = posixpath.join(source["repo"], source.get("subfolder", ""), "config.json")
                reads += (f"file:{config}",)
        elif self._file:
            source["weights" if "weights" in source else "program"] = None if fetched else self._file["url"]
            inputs = {"file": fetched} if fetched else {}
            reads += () if fetched else (f"file:{self._file['url']}",)
        described = [
            {"name": name, "dtype": each.get("dtype")}
            | ({"shape": [shapes.substitute(dim, self.fixed) for dim in each["shape"]]} if "shape" in each else {})
            for name, each in model.inputs.items()
        ]
        torch = {**source, "wrap": model.wrap, "call": model.call, "inputs": described, "outputs": model.outputs}
        return Origin({"torch": torch}, inputs, reads)

    def _data(self, data: Json | None) -> tuple[Json | None, tuple[str, ...]]:
        """A step's `data` parameter, and the observations of its files."""
        if not data or "generator" in data:
            return data, ()
        files = self._matching(data["files"])
        return {"files": files}, tuple(f"file:{file}" for file in files)

    def _matching(self, patterns: list[str]) -> list[str]:
        found = {pattern: matches(self.machine.root, pattern) for pattern in patterns}
        if empty := [pattern for pattern, files in found.items() if not files]:
            raise StepError(f"no file matches {empty[0]}")
        return sorted({file for files in found.values() for file in files})

    @cached_property
    def _declared(self) -> tuple[str, ...]:
        return (*(f"file:{f}" for f in self._matching(self.model.deps)), *(f"env:{name}" for name in self.model.env))

    @property
    def _file(self) -> Json | None:
        source = self.model.source
        return source if self.model.kind == "onnx" else source.get("weights") or source.get("program")

    @cached_property
    def _hub_name(self) -> str | None:
        """None unless the model comes from the hub. As in from_pretrained, a folder of that name comes first."""
        repo = self.model.source.get("repo")
        return None if not repo or (self.machine.root / repo["folder"]).is_dir() else repo.get("name")
