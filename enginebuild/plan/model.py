"""The tasks that a model has once: fetch, data, export, prepare, reference and calibrate."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

from enginebuild.common import shapes
from enginebuild.common.filenames import BASELINE, MODEL
from enginebuild.common.precisions import BEST, PRECISIONS
from enginebuild.common.tuples import NamedTuple
from enginebuild.core.step import CacheMode, Name, Step
from enginebuild.core.task import Recipe, Skip, Task
from enginebuild.errors import StepError, Unavailable, UsageError
from enginebuild.plan import data, kinds, sources, warm_ups
from enginebuild.plan.sources.base import Origin, code_reads
from enginebuild.spec import sizes

if TYPE_CHECKING:
    from enginebuild.common import contracts
    from enginebuild.common.settings import DataSettings, HubFiles, InputSettings
    from enginebuild.common.shapes import Profile
    from enginebuild.plan.kinds import Facts, Kind, Params
    from enginebuild.plan.machine import Machine
    from enginebuild.spec.resolved import Model
    from enginebuild.store.result import Result

NO_CHECK = "--no-check was given"

_DATA_ALIASES = {
    "sets.samples": "samples",
    "samples.files": "",
    "samples.preprocess": "preprocess",
    "sets.calibration": "calibration",
    "calibration.files": "",
    "calibration.preprocess": "preprocess",
}


class Exported(NamedTuple):
    """The value of an export task."""

    result: Result[contracts.ExportFacts]
    origin: Origin


class Prepared(NamedTuple):
    """The value of a prepare task: the graph that every precision and target starts from."""

    result: Result[contracts.PrepareFacts]
    origin: Origin | None
    """None under `--from onnx`, where the source model is not at hand."""
    profiles: dict[str, dict[str, Profile]]
    """Each target's profiles, with only the dimensions that the graph has."""
    bounds: dict[str, list[int]]
    """The limits that the exporter found the model's code to put on dimensions."""
    export: contracts.ExportMethod | None = None
    """How the model was exported, if the first way failed."""

    @property
    def every_profile(self) -> list[Profile]:
        return [profile for named in self.profiles.values() for profile in named.values()]


class ModelTasks:
    """The tasks that all precisions and targets of one model share. Each is made when it is first asked for."""

    def __init__(self, model: Model, machine: Machine, check: bool, shared_files: set[str]) -> None:
        self.model = model
        self.machine = machine
        self.source = sources.locate(model, machine)
        self.feeds = sizes.feeds(model)
        self.check_cache: CacheMode = "record" if check else "only"
        """The cache mode of a step that only serves the checks."""
        self.check_idle = None if check else NO_CHECK
        """Why such a step will not run, if it will not."""
        self._shared_files = shared_files
        self._processors: tuple[HubFiles | None, HubFiles | None] = (None, None)
        """The source's own, and the one that `preprocess` names. The data task finds them."""

    @cached_property
    def prepare(self) -> Task[Prepared]:
        name = Name("prepare", self.model.name)
        fetch = self.source.fetch_task()
        needs: tuple[Task[object], ...] = (fetch,) if fetch else ()
        if not all(data.is_plain(self.machine.matcher, each, self.model) for each in self._used_data.values()):
            needs = (Task(Name("data", self.model.name), needs, self._survey, cost=3),)
        lacks_onnx = self._lacking(None, kinds.PREPARE.tools)
        if not self.source.is_pytorch:
            return Task(name, needs, self._prepare_onnx, blocked=lacks_onnx)
        lacks_torch = self._lacking(self.model.python, (*self.source.packages, *kinds.EXPORT.tools))
        export = Task(Name("export", self.model.name), needs, self._export, cost=15, blocked=lacks_torch)
        return Task(name, (export,), self._prepare_exported, blocked=None if lacks_torch else lacks_onnx)

    @cached_property
    def reference(self) -> Task[Result[contracts.ReferenceFacts] | None]:
        """Its value is None under `--no-check`, unless the cache has it."""
        return Task(Name("reference", self.model.name), (self.prepare,), self._reference, cost=5, idle=self.check_idle)

    def reference_of_every_sample(self, precision: str) -> Task[Result[contracts.ReferenceFacts] | None]:
        """As `reference`, for a precision that has `accuracy`. All such tasks of a model come to the same step."""
        name = Name("reference", self.model.name, precision)
        return Task(name, (self.prepare,), partial(self._reference, every_sample=True), cost=20, idle=self.check_idle)

    @cached_property
    def calibrate(self) -> Task[Result[contracts.CalibrateFacts] | None]:
        """Its value is None for a graph that has its own scales."""
        return Task(Name("calibrate", self.model.name), (self.prepare,), self.calibrate_graph, cost=20)

    def step(
        self,
        kind: Kind[Params, Facts],
        params: Params,
        inputs: Mapping[str, Result[object]],
        reads: tuple[str, ...] = (),
        user_code: Sequence[str | None] = (),
        loads_torch: bool = False,
        data_set: data.DataSet | None = None,
    ) -> Step[Facts]:
        """A step of this model. `user_code` are the `file.py:name` references that it calls.

        A step that calls any, loads the PyTorch model or preprocesses `data_set` runs under the model's `python`,
        `deps` and `env`.
        """
        runs_user_code = loads_torch or any(user_code)
        if data_set:
            reads = (*data_set.reads, *reads)
            runs_user_code = runs_user_code or data_set.runs_code
        if runs_user_code:
            reads = (*reads, *code_reads(*user_code), *self._declared_reads)
        python = self.machine.python(self.model.python if runs_user_code else None)
        step = kind.step(python, params, inputs, reads, runs_user_code=runs_user_code)
        step.context = {"model": self.model.name}
        step.timeout = self.model.timeout
        return step

    def reference_step(
        self, prepared: Prepared, at: list[sizes.Sizes], with_samples: bool, every_sample: bool = False
    ) -> Step[contracts.ReferenceFacts]:
        """Run the source model at some sizes. Where the graph was edited on purpose, the edited graph stands for it."""
        origin = prepared.origin
        facts = prepared.result.facts
        written = self.model.samples or self.model.calibration
        data_set = self._data_set(written) if written and origin else None
        samples = data_set.for_checks(prepared.every_profile) if data_set else None
        params: contracts.ReferenceParams = {
            "sizes": at,
            "samples": samples,
            "with_samples": with_samples,
            "feeds": self.feeds,
            "signature": {"inputs": facts["inputs"], "outputs": facts["outputs"]},
        }
        if self.model.detect:
            params["detect"] = self.model.detect
        if every_sample:
            params["every_sample"] = True
        inputs: dict[str, Result[object]] = {"prepared": prepared.result}
        reads: tuple[str, ...] = ()
        if origin is None or BASELINE in prepared.result.files:
            inputs["source"] = prepared.result
            params["file"] = BASELINE if origin else MODEL
        else:
            inputs |= origin.inputs
            reads += origin.reads
            if origin.torch:
                params["torch"] = origin.torch
            if origin.path:
                params["path"] = origin.path
        step = self.step(kinds.REFERENCE, params, inputs, reads, loads_torch="torch" in params, data_set=data_set)
        step.traced = step.traced or "path" in params  # to find the ONNX file's side files
        if origin and "torch" in params:
            step.warm_ups = self._warm_ups.for_reference(origin)
        step.cache = self.check_cache
        step.aliases = {**self.source.aliases, "signature": "", "samples.files": "", "sizes": "checked sizes"}
        step.aliases |= {"samples.preprocess": "preprocess", "samples.profiles": "the profiles"}
        return step

    def prepared(
        self,
        result: Result[contracts.PrepareFacts],
        origin: Origin | None,
        bounds: dict[str, list[int]],
        export: contracts.ExportMethod | None = None,
    ) -> Prepared:
        """Raises StepError if the profiles don't fit the graph."""
        try:
            return Prepared(result, origin, sizes.profiles(self.model, result.facts["inputs"]), bounds, export)
        except StepError as error:  # a warning of the step may hold the better fix
            raise StepError("\n".join([*result.warnings, str(error)])) from None

    def _survey(
        self, fetched: Result[contracts.FetchFacts] | None = None
    ) -> Recipe[Result[contracts.FetchFacts] | None]:
        """Look through each data set. Its value is that of the fetch task, for the tasks that wait for this one."""
        named: HubFiles | None = None
        if repo := (self.model.preprocess or {}).get("hub"):
            named = {"repo": repo["folder"]}
            if hub_name := self.source.hub_name(repo):
                pinned = yield from self.source.pin_step(hub_name, "main").result()
                named = {"repo": hub_name, "revision": pinned.facts["commit"]}
        self._processors = (self.source.processor(fetched), named)
        sets = {
            key: self._data_set(written)
            for key, written in self._used_data.items()
            if not self.check_idle or written == self._calibration
        }
        if not sets:
            raise Skip(NO_CHECK, fetched)
        reads: tuple[str, ...] = ()
        for data_set in sets.values():
            data_set.require_readable(self.machine.root)
            kinds.versions(self.machine.python(self.model.python), data_set.packages)
            reads += data_set.reads
        params: contracts.DataParams = {
            "sets": {key: data_set.for_survey() for key, data_set in sets.items()},
            "inputs": self._inputs_in_spec(),
        }
        with_code = next((data_set for data_set in sets.values() if data_set.runs_code), None)
        step = self.step(kinds.DATA, params, {}, reads, data_set=with_code)
        step.aliases = _DATA_ALIASES
        yield from step.result()
        return fetched

    def _inputs_in_spec(self) -> list[contracts.TensorInfo]:
        """The graph's inputs, if the spec alone settles them."""
        model = self.model
        is_described = self.source.is_pytorch and "program" not in model.source
        if not is_described or model.graph:
            return []
        return [
            {"name": name, "dtype": each["dtype"], "shape": [shapes.substitute(d, model.fixed) for d in each["shape"]]}
            for name, each in model.inputs.items()
        ]

    def _export(self, fetched: Result[contracts.FetchFacts] | None = None) -> Recipe[Exported]:
        if written := self.model.samples or self.model.calibration:
            data.matching(self.machine.matcher, written.get("files", []))  # a misspelt glob shows before the export
        origin = self.source.origin(fetched)
        assert origin.torch
        dims = [dim for each in origin.torch["inputs"] for dim in each.get("shape", [])]
        dims += [dim for feed in self.feeds.values() for dim in feed.get("values", [])]
        params: contracts.ExportParams = {
            "torch": origin.torch,
            "export": self.model.export,
            "examples": sizes.for_export(self.model, shapes.names(dims)),
            "feeds": self.feeds,
        }
        step = self.step(kinds.EXPORT, params, origin.inputs, origin.reads, loads_torch=True)
        step.aliases = self.source.aliases
        step.warm_ups = self._warm_ups.for_export(origin, is_checked=not self.check_idle)
        step.by_product = self._export_with_any_weights(params, origin)
        return Exported((yield from step.result()), origin)

    def _export_with_any_weights(self, params: contracts.ExportParams, origin: Origin) -> Step[object] | None:
        """The export without its checkpoint, whose key is that of the traced program. See pytorch/kept.py."""
        description: dict[str, object] = {**params["torch"]}
        if "weights" not in description:
            return None
        checkpoint = f"file:{description.pop('weights')}"
        reads = tuple(read for read in origin.reads if read != checkpoint)
        step = self.step(kinds.EXPORT, params, {}, reads, loads_torch=True)  # its one input would be the checkpoint
        step.params = {**params, "torch": description, "weights": "any"}
        return step

    def _prepare_exported(self, exported: Exported) -> Recipe[Prepared]:
        facts = exported.result.facts
        params = self._prepare_params({name: {"shape": shape} for name, shape in facts["shapes"].items()})
        surgery = self.model.graph.get("surgery", [])
        result = yield from self.step(kinds.PREPARE, params, {"source": exported.result}, (), surgery).result()
        return self.prepared(result, exported.origin, facts["bounds"], facts.get("method"))

    def _prepare_onnx(self, fetched: Result[contracts.FetchFacts] | None = None) -> Recipe[Prepared]:
        origin = self.source.origin(fetched)
        params = self._prepare_params({})
        params["outputs"] = self.model.outputs
        if origin.path:
            params["path"] = origin.path
        surgery = self.model.graph.get("surgery", [])
        step = self.step(kinds.PREPARE, params, origin.inputs, origin.reads + self._declared_reads, surgery)
        step.traced = step.traced or "path" in params  # to find the ONNX file's side files
        return self.prepared((yield from step.result()), origin, {})

    def _prepare_params(self, inputs: dict[str, InputSettings]) -> contracts.PrepareParams:
        """`inputs` has the shapes that an export found. The spec's types and shapes are laid over them."""
        for name, described in self.model.inputs.items():
            each = inputs.setdefault(name, {})
            if "dtype" in described:
                each["dtype"] = described["dtype"]
            if "shape" in described:
                each["shape"] = described["shape"]
        params: contracts.PrepareParams = {"inputs": inputs, "fixed": self.model.fixed, "graph": self.model.graph}
        if self.model.detect:
            params["detect"] = self.model.detect
        return params

    def _reference(self, prepared: Prepared, every_sample: bool = False) -> Recipe[Result[contracts.ReferenceFacts]]:
        at = sizes.for_checks(prepared.profiles, prepared.result.facts["inputs"], prepared.bounds)
        result = yield from self.reference_step(
            prepared, at, with_samples=True, every_sample=every_sample
        ).result_if_any()
        if result is None:
            raise Skip(NO_CHECK)
        return result

    def calibrate_graph(self, prepared: Prepared) -> Recipe[Result[contracts.CalibrateFacts]]:
        if prepared.result.facts.get("quantised"):
            raise Skip("the graph has its own scales")
        if not self.model.calibration:
            raise UsageError(f"{self.model.name}: int8 and fp8 need real inputs: add `calibration: data/*.npz`")
        data_set = self._data_set(self.model.calibration)
        settings = data_set.for_calibration(prepared.every_profile, prepared.result.facts["inputs"])
        params: contracts.CalibrateParams = {"data": settings, "method": self.model.convert.get("method")}
        step = self.step(kinds.CALIBRATE, params, {"model": prepared.result}, data_set=data_set)
        step.aliases = {"data.files": "", "data.preprocess": "preprocess", "data.profiles": "the profiles' lengths"}
        return (yield from step.result())

    def _lacking(self, python: str | None, distributions: tuple[str, ...]) -> Unavailable | None:
        """Why an interpreter can't serve a step that needs these distributions. None if it can."""
        try:
            kinds.versions(self.machine.python(python), distributions)
        except Unavailable as error:
            return error
        return None

    def _data_set(self, written: DataSettings) -> data.DataSet:
        return data.resolve(self.machine.matcher, written, self.model, *self._processors)

    @cached_property
    def _calibration(self) -> DataSettings | None:
        """`calibration`, if any precision may need it."""
        is_needed = any(each == BEST or PRECISIONS[each].quantises_activations for each in self.model.precisions)
        return self.model.calibration if is_needed else None

    @cached_property
    def _used_data(self) -> dict[str, DataSettings]:
        """The sets that the checks and calibration read, by the spec's key."""
        used = {}
        if self.model.samples:
            used["samples"] = self.model.samples
        calibration = self._calibration if self.model.samples else self.model.calibration
        if calibration and calibration != self.model.samples:
            used["calibration"] = calibration
        return used

    @property
    def _warm_ups(self) -> warm_ups.WarmUps:
        return warm_ups.WarmUps(self.source, self._declared_reads, self._shared_files)

    @cached_property
    def _declared_reads(self) -> tuple[str, ...]:
        """Observations of the model's `deps` and `env`."""
        files = [f"file:{file}" for file in data.matching(self.machine.matcher, self.model.deps, hidden=True)]
        return (*files, *(f"env:{name}" for name in self.model.env))
