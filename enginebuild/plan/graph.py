"""The tasks that a model has for each precision: convert, check, and after a miss, mend."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from enginebuild.common import bounds
from enginebuild.common.bounds import Limits
from enginebuild.common.filenames import BASELINE, MODEL
from enginebuild.common.precisions import PRECISIONS, UNCONVERTED
from enginebuild.common.tuples import NamedTuple
from enginebuild.core.step import Name, Step
from enginebuild.core.task import Recipe, Skip, Task
from enginebuild.errors import StepError
from enginebuild.outputs.artifact import Artifact, onnx_path
from enginebuild.plan import kinds, tolerances
from enginebuild.plan.model import NO_CHECK, ModelTasks, Prepared
from enginebuild.spec import sizes
from enginebuild.store.result import Result

if TYPE_CHECKING:
    from enginebuild.common import contracts
    from enginebuild.common.settings import DataSettings
    from enginebuild.outputs.formats import Check, Details, GraphSummary, LockRecord
    from enginebuild.spec.resolved import Model

    GraphResult = Result[contracts.GraphFacts]
    Reference = Result[contracts.ReferenceFacts]
    Ranges = Result[contracts.CalibrateFacts]

_BAKED = "If it fails at some sizes only, the exporter baked one in: look for int(), len() or an `if` on a shape."


class Inaccurate(StepError):
    """A graph or an engine misses its bounds."""

    def __init__(self, message: str, measured: contracts.Measured, on_gpu: bool = False) -> None:
        super().__init__(message)
        self.measured = measured
        self.on_gpu = on_gpu


class Checked(NamedTuple):
    """The value of a graph's last task: an ONNX graph that is fit to publish, and to build engines from."""

    result: GraphResult
    prepared: Prepared
    reference: Reference | None
    check: Check
    measured: contracts.Measured | None = None
    """What the CPU found, if it was asked in this build."""
    ranges: Ranges | None = None

    @property
    def summary(self) -> GraphSummary:
        """What the manifest says of this graph, and of its engines."""
        return {
            "rewrites": self.prepared.result.facts["rewrites"],
            "kept": self.result.facts.get("kept", []),
            "share": self.result.facts.get("share"),
            "check": self.check,
        }


class GraphTasks:
    """The tasks behind one ONNX artifact: one model in one precision."""

    def __init__(
        self,
        model_tasks: ModelTasks,
        precision: str,
        locked: LockRecord | None,
        label: str = "",
        model: Model | None = None,
    ) -> None:
        self.model_tasks = model_tasks
        self.model = model or model_tasks.model
        """Under `best`, it has the bounds of `best` and the settings of a variant."""
        self.precision = precision
        self.label = label or precision
        """What names and paths have as its precision. It is another only under `best`."""
        self.locked = locked
        """Under `--from onnx`, the lock file's record of this graph."""
        self.name = Name("convert", self.model.name, self.label)
        self.path = onnx_path(self.model.name, self.label)
        self.builders: dict[str, Callable[[Checked, str], Recipe[bool]]] = {}
        """For each target among the goals, a recipe that says whether its builder may take a graph that missed."""
        self.only_for_rtx = False
        """Whether the spec has only TensorRT-RTX build it. If so it has RTX's form, and no engine needs to widen it."""

    @cached_property
    def task(self) -> Task[Checked]:
        if self.locked:
            return Task(self.name, (), self._from_lock)
        shared = self.model_tasks
        calibrate = (shared.calibrate,) if PRECISIONS[self.precision].quantises_activations else ()
        convert = Task(self.name, (shared.prepare, *calibrate), self.convert, cost=2)
        has_accuracy = self.precision in self.model.accuracy
        reference = shared.reference_of_every_sample(self.label) if has_accuracy else shared.reference
        needs = (convert, shared.prepare, reference, *calibrate)
        name = Name("check", self.model.name, self.label)
        return Task(name, needs, self.check, cost=2, idle=shared.check_idle, warnings=self._warnings)

    def artifact(self, checked: Checked) -> Artifact:
        result = checked.result
        weights = {name: digest for name, digest in result.files.items() if not name.endswith(".onnx")}
        beside = {f"{self.model.name}/{name}": digest for name, digest in weights.items()}
        summary = checked.summary
        details: Details = {
            "inputs": result.facts["inputs"],
            "outputs": result.facts["outputs"],
            "rewrites": summary["rewrites"],
            "kept": summary["kept"],
            "share": summary["share"],
            "check": summary["check"],
        }
        if result.facts.get("fp16_layers"):
            details["fp16_layers"] = True
        if checked.prepared.export:
            details["export"] = checked.prepared.export
        return Artifact(self.path, "onnx", self.name, result.files[MODEL], beside, details)

    def metric_names(self, graph: GraphResult) -> contracts.MetricNames:
        """What `accuracy` wants measured in this precision."""
        return tolerances.metric_names(self.model, self.precision, graph.facts["outputs"])

    def user_code(self, graph: GraphResult) -> list[str | None]:
        """The user's functions that measuring calls."""
        return [self.model.compare, *tolerances.own_metrics(self.metric_names(graph))]

    def measure(
        self, graph: GraphResult, reference: Reference | None, name: Name | None = None, attempt: str = ""
    ) -> Recipe[contracts.Measured | None]:
        """Run a graph on the CPU. Returns None under `--no-check`, unless the cache has the measurements."""
        if reference is None:
            return None
        if "unchecked" in reference.facts:
            return {"unchecked": reference.facts["unchecked"]}
        params: contracts.CheckParams = {"compare": self.model.compare}
        if metrics := self.metric_names(graph):
            params["metrics"] = metrics
        if self._is_checked_on_calibration_data():
            params["on_calibration_data"] = True
        inputs = {"model": graph, "reference": reference}
        step = self.model_tasks.step(kinds.CHECK, params, inputs, user_code=self.user_code(graph))
        step.cache = self.model_tasks.check_cache
        step.name = name
        step.attempt = attempt
        result = yield from step.result_if_any()
        return result.facts if result else None

    def verdict(self, measured: contracts.Measured | None, prepared: Prepared, reference: Reference | None) -> Check:
        """The manifest's `check`. Raises StepError for a miss."""
        if measured is None or reference is None:
            return {"status": "unchecked", "reason": NO_CHECK}
        if "unchecked" in measured:
            return {"status": "unchecked", "reason": measured["unchecked"]}
        if misses := tolerances.misses(self.model, self.precision, measured):
            samples = tolerances.sample_note(measured, reference.facts)
            lines = ["the ONNX graph does not match the source model:", *misses, *samples, self._advice(measured)]
            raise Inaccurate("\n".join([*lines, *_notes(measured)]), measured)
        if measured.get("compared_nothing"):
            return {"status": "unchecked", "reason": measured["caveats"][0]}
        about = reference.facts
        check = cast("Check", tolerances.figures(self.model, self.precision, measured, about))
        check["status"] = "passed"
        check["inputs"] = about["inputs"]
        check["against"] = about["against"]
        if shortfall := sizes.shortfall(prepared.profiles, prepared.result.facts["inputs"]):
            check["caveats"] = [*check.get("caveats", []), *shortfall]
        return check

    def mend_step(self, graph: Checked, limits: Limits, for_rtx: bool = False) -> Step[contracts.MendFacts]:
        """Convert what `graph` was converted from again, so that it comes within `limits`.

        With `for_rtx` the result has TensorRT-RTX's form, whichever form `graph` has.
        """
        assert graph.reference
        params: contracts.MendParams = {
            "precision": self.precision,
            "convert": self._convert_params()["convert"],
            "compare": self.model.compare,
            "tolerance": limits.tolerance,
        }
        if self._has_fp16_layers and not for_rtx:
            params["fp16_layers"] = True
        if limits.accuracy:
            params["accuracy"] = limits.accuracy
            params["unjudged"] = limits.unjudged
        if limits.part_tolerance:
            params["part_tolerance"] = limits.part_tolerance
        inputs = {**_conversion_inputs(graph.prepared, graph.ranges), "reference": graph.reference}
        step = self.model_tasks.step(kinds.MEND, params, inputs, user_code=self.user_code(graph.result))
        step.name = Name("mend", self.model.name, self.label)
        step.failure = _mend_failure
        return step

    def convert(self, prepared: Prepared, ranges: Ranges | None = None) -> Recipe[GraphResult]:
        self.metric_names(prepared.result)  # a misspelt output fails now, and not after the samples have run
        step: Step[contracts.GraphFacts]
        if self.precision == UNCONVERTED and not self.model.convert.get("io"):
            step = Step("", 1, self.model_tasks.machine.python(), {}, {}, {"model": prepared.result})
        else:
            step = self.model_tasks.step(kinds.CONVERT, self._convert_params(), _conversion_inputs(prepared, ranges))
        result = yield from step.result()
        if BASELINE not in result.files:
            return result
        return Result({name: digest for name, digest in result.files.items() if name != BASELINE}, result.facts)

    def check(
        self, graph: GraphResult, prepared: Prepared, reference: Reference | None, ranges: Ranges | None = None
    ) -> Recipe[Checked]:
        measured = yield from self.measure(graph, reference)
        can_mend = self.precision != UNCONVERTED
        if can_mend and (misses := self._reasons_to_mend(measured)):
            missed = Checked(graph, prepared, reference, {"status": "unchecked"}, measured, ranges)
            graph = yield from self._mend(missed, misses)
            measured = yield from self.measure(graph, reference)
        checked = Checked(graph, prepared, reference, self.verdict(measured, prepared, reference), measured, ranges)
        if measured is None or (reference and "unchecked" in reference.facts):  # no check step has a result
            raise Skip(checked.check["reason"], checked)
        return checked

    def _reasons_to_mend(self, measured: contracts.Measured | None) -> list[str]:
        if not measured or "errors" not in measured:
            return []
        limits = tolerances.limits(self.model, self.precision, measured)
        return limits.misses(measured) + [part.describe_miss(rows=0) for part in limits.destroyed_parts(measured)]

    def _warnings(self, checked: Checked) -> list[str]:
        return tolerances.part_warnings(self.model, self.precision, checked.measured)

    def _mend(self, missed: Checked, misses: list[str]) -> Recipe[GraphResult]:
        assert missed.measured
        assert missed.reference
        limits = tolerances.limits(self.model, self.precision, missed.measured)
        step = self.mend_step(missed, limits)
        step.first_reason = misses[0]
        what = "accuracy" if limits.accuracy else "tolerance"
        if not (yield from self._is_worth_mending(missed, step)):
            first = Name("parse", self.model.name, self.label, next(iter(self.builders)))
            raise StepError(
                f"it was not mended, as no target's builder takes the graph: see `enginebuild log {first.id}`"
            )
        try:
            return (yield from step.result())
        except StepError:
            samples = tolerances.sample_note(missed.measured, missed.reference.facts)
            lines = [f"it misses its {what}, and could not be mended:", *misses, *samples, *_notes(missed.measured)]
            raise Inaccurate("\n".join(lines), missed.measured) from None

    def _is_worth_mending(self, missed: Checked, mend: Step[contracts.MendFacts]) -> Recipe[bool]:
        """Ask each builder, so that a refusal is explained now. They decide whether to mend, and never how."""
        if not self.builders:
            return True
        cached = yield from mend.peek()
        if cached and cached.files:
            return True
        answers = []
        for may_take in self.builders.values():
            answers.append((yield from may_take(missed, mend.first_reason)))
        return any(answers)

    def _is_checked_on_calibration_data(self) -> bool:
        calibration = self.model.calibration
        if not calibration or not PRECISIONS[self.precision].quantises_activations:
            return False
        samples = self.model.samples or calibration
        return samples == calibration or not self._sources(samples).isdisjoint(self._sources(calibration))

    def _sources(self, data: DataSettings) -> set[str]:
        """The files of `samples` or `calibration`, or its generator."""
        if "generator" in data:
            return {data["generator"]}
        matcher = self.model_tasks.machine.matcher
        return {file for pattern in data["files"] for file in matcher.files(pattern)}

    def _convert_params(self) -> contracts.ConvertParams:
        settings = self.model.convert.copy()
        settings.pop("method", None)  # it is calibrate's, and reaches this step through the ranges
        if not PRECISIONS[self.precision].quantises_activations:
            settings.pop("placement", None)
        params: contracts.ConvertParams = {"precision": self.precision, "convert": settings}
        if self._has_fp16_layers:
            params["fp16_layers"] = True
        return params

    @property
    def _has_fp16_layers(self) -> bool:
        return PRECISIONS[self.precision].rtx_float_type is not None and not self.only_for_rtx

    def _from_lock(self) -> Recipe[Checked]:
        """Under `--from onnx`, all that the earlier steps would give comes from the lock file."""
        assert self.locked
        entry = self.locked["manifest"]
        files = {MODEL: entry["sha256"]} | {path.rpartition("/")[2]: d for path, d in entry["beside"].items()}
        facts: contracts.GraphFacts = {
            "inputs": entry["inputs"],
            "outputs": [{**each} for each in entry["outputs"]],
            "kept": entry["kept"],
            "share": entry["share"],
        }
        if entry.get("fp16_layers"):
            facts["fp16_layers"] = True
        step: Step[contracts.GraphFacts] = Step("lock", 1, self.model_tasks.machine.python(), {}, {"files": files}, {})
        step.given = Result(files, facts)
        graph = yield from step.result()
        prepared_facts: contracts.PrepareFacts = {
            "inputs": facts["inputs"],
            "outputs": facts["outputs"],
            "rewrites": entry["rewrites"],
            "adaptable": self.locked["adaptable"],
        }
        prepared = self.model_tasks.prepared(Result(graph.files, prepared_facts), None, {}, entry.get("export"))
        stored = self.locked["reference"]
        reference: Result[Any] | None = Result(stored["files"], stored["facts"]) if stored else None
        return Checked(graph, prepared, reference, entry["check"])

    def _advice(self, measured: contracts.Measured) -> str:
        figures = tolerances.limits(self.model, self.precision, measured).figures(measured)
        if any(not figure.holds and figure.metric not in bounds.ERRORS for figure in figures):
            return "If that is acceptable, change the bound under `accuracy`."
        if self.precision == UNCONVERTED and self.model_tasks.source.is_pytorch:
            return _BAKED
        if measured["problems"]:
            return ""  # no tolerance excuses those
        return f"If that is acceptable, set `tolerance: {{{self.label.partition('.')[0]}: ...}}`."


def _mend_failure(facts: contracts.MendFacts) -> str | None:
    if "failed" not in facts:
        return None
    return f"{facts['failed']}\nThe search is not repeated until something changes, or -B is given."


def _notes(measured: contracts.Measured) -> list[str]:
    """The caveats, for an error message: one of them may be the cause."""
    return [f"note: {caveat}" for caveat in measured.get("caveats", [])]


def _conversion_inputs(prepared: Prepared, ranges: Ranges | None) -> dict[str, Result[object]]:
    return {"model": prepared.result, "ranges": ranges} if ranges else {"model": prepared.result}
