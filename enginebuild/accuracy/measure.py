"""Measure how far a model's outputs are from the source model's.

Nothing here knows the bounds. The parent applies them, so that changing one measures nothing again.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginebuild.accuracy import metrics
from enginebuild.accuracy.cases import Arrays, Case, is_discrete
from enginebuild.accuracy.matching import Matching, is_unpadded
from enginebuild.accuracy.metrics.base import Batch, Metric, Unsuitable
from enginebuild.accuracy.parts import Parts
from enginebuild.accuracy.variety import Variety
from enginebuild.common import usercode
from enginebuild.common.contracts import Measured, MetricNames
from enginebuild.common.detection import COUNT, UNMATCHED
from enginebuild.errors import StepError

Compare = Callable[[Arrays, Arrays], float | dict[str, float]]
"""The user's own measure. Given the expected and the actual outputs, it returns one error, or errors by name."""

_MAX_PROBLEMS = 8
"""How many problems a step reports."""


def load_compare(reference: str | None) -> Compare | None:
    """The function that a spec's `compare` names, if the spec has that key."""
    if not reference:
        return None
    compare: Compare = usercode.load(reference)
    return compare


class Measurements:
    """Collects, case by case, the worst error of each output, the metrics of the real cases, and any problems.

    A problem is a fault that fails whatever the bounds are: NaN, a wrong shape, a failure to run.
    """

    def __init__(
        self, compare: Compare | None = None, metric_names: MetricNames | None = None, scratch: Path = Path()
    ) -> None:
        """`scratch` is where a metric of the user's keeps the rows."""
        self.compare = compare
        self._largest_errors: dict[str, float] = {}
        """The largest error of each output."""
        self._worst_cases: dict[str, str] = {}
        """The label of the case in which each output had that error."""
        self.problems: list[str] = []
        """A sentence for each of the first few problems."""
        self.first_problem_label: str | None = None
        """The label of the case that had the first problem. None if that problem belongs to no case."""
        self.cases = 0
        """How many cases were counted."""
        self.rows = 0
        """How many rows of the user's samples they held."""
        self._metric_names = metric_names or {}
        self._scratch = scratch
        self._metrics: dict[tuple[str, str], dict[int, Metric]] = {
            (output, name): {} for output, names in self._metric_names.items() for name in names
        }
        """By output and name, and then by profile."""
        self._parts: dict[str, Parts] = {}
        self._varieties: dict[str, Variety] = {}
        self._discrete: set[str] = set()
        self._matching = Matching()

    @property
    def errors(self) -> dict[str, float]:
        """The error of each output. Under `detect` it is over all cases together, so a further case may lower it."""
        return {name: value for name, (value, _) in self._matching.errors().items()} | self._largest_errors

    @property
    def worst(self) -> dict[str, str]:
        """Where each of `errors` was found."""
        return {name: where for name, (_, where) in self._matching.errors().items()} | self._worst_cases

    def add(self, case: Case, outputs: Arrays) -> None:
        """Count a case, with the outputs that the model gave for it."""
        self.cases += 1
        if 0 in case.profiles:
            self.rows += case.rows
        comparable = True
        for name, expected in case.outputs.items():
            if not (case.detector and name in (COUNT, "labels")):  # a good detector may have one value of those
                self._varieties.setdefault(name, Variety()).add(expected, case.inputs.values())
            any_shape = self.compare is not None and name not in self._metric_names
            problem = _problem(expected, outputs.get(name), any_shape)
            if problem is not None:
                self.add_problem(f"output {name!r} {problem} at {case.label}", case)
                comparable = False
        if not comparable:
            return
        if case.rows and self._metrics:
            self._add_to_metrics(Batch.of(case, outputs), case.profiles)
        if self.compare is None and case.detector:
            self._matching.add(case, outputs)
            self._discrete.add(UNMATCHED)
            unpadded = {name: array for name, array in case.outputs.items() if is_unpadded(name, case.detector)}
            case = replace(case, outputs=unpadded)
        if self.compare is None:
            self._add_to_parts(case, outputs)
        for name, value in self._errors(case, outputs).items():
            if not np.isfinite(value):
                self.add_problem(f"the error of {name!r} is {value} at {case.label}", case)
            elif value > self._largest_errors.get(name, -1.0):
                self._largest_errors[name] = float(value)
                self._worst_cases[name] = case.label

    def add_failure(self, case: Case, message: str) -> None:
        """Count a case on which the model failed to run."""
        self.cases += 1
        self.add_problem(message, case)

    def add_problem(self, message: str, case: Case | None = None) -> None:
        """Note a problem with one case, or with the model as a whole."""
        if case is not None and not self.problems:
            self.first_problem_label = case.label
        if len(self.problems) < _MAX_PROBLEMS:
            self.problems.append(message)

    def errors_so_far(self) -> Measured:
        """The facts that further cases can only make worse."""
        errors = self._largest_errors
        return {"errors": errors, "worst": self._worst_cases, "problems": self.problems, "cases": self.cases}

    def facts(self) -> Measured:
        """What a check, compare or verify step returns. Ask for it once, after the last case."""
        facts = self.errors_so_far()
        facts["errors"] = self.errors
        facts["worst"] = self.worst
        facts["rows"] = self.rows
        facts["metrics"] = self._metric_values()
        facts["parts"] = {name: worst for name, parts in self._parts.items() if (worst := parts.worst())}
        facts["discrete"] = sorted(self._discrete)
        lacks = {name: lack for name, variety in self._varieties.items() if (lack := variety.lack())}
        facts["caveats"] = [
            f"the source model's {name!r} is {lack}, so comparing it proves little: "
            "give `samples` that vary it, or a `range` for the inputs"
            for name, lack in lacks.items()
        ]
        facts["caveats"] += self._metric_caveats()
        facts["compared_nothing"] = bool(lacks) and all(variety.is_blank for variety in self._varieties.values())
        return facts

    def _errors(self, case: Case, outputs: Arrays) -> dict[str, float]:
        if self.compare is None:
            return {name: error(expected, outputs[name]) for name, expected in case.outputs.items()}
        returned = self.compare(case.outputs, outputs)
        return returned if isinstance(returned, dict) else {"compare": returned}

    def _add_to_parts(self, case: Case, outputs: Arrays) -> None:
        for name, expected in case.outputs.items():
            if is_discrete(expected.dtype):
                self._discrete.add(name)
            else:
                self._parts.setdefault(name, Parts()).add(expected, outputs[name])

    def _add_to_metrics(self, batch: Batch, profiles: tuple[int, ...]) -> None:
        for (output, name), by_profile in self._metrics.items():
            for profile in profiles:
                if profile not in by_profile:
                    by_profile[profile] = metrics.create(name, output, self._scratch)
                with _explaining(output, name):
                    by_profile[profile].add(batch)

    def _metric_values(self) -> dict[str, dict[str, list[float]]]:
        found: dict[str, dict[str, list[float]]] = {output: {} for output in self._metric_names}
        for (output, name), by_profile in self._metrics.items():
            with _explaining(output, name):
                values = [] if self.problems else [metric.value() for metric in by_profile.values()]
            if not values and not self.problems:
                self.add_problem(f"{name} of {output!r} can't be measured, as no sample was run")
            if not all(map(math.isfinite, values)):
                self.add_problem(f"{name} of {output!r} is NaN or inf")
                values = []
            found[output][name] = values
        return found

    def _metric_caveats(self) -> list[str]:
        """At most one for each metric, however many profiles there are."""
        found = []
        for by_profile in self._metrics.values():
            caveats = [caveat for metric in by_profile.values() if (caveat := metric.caveat())]
            found += caveats[:1]
        return found


@contextmanager
def _explaining(output: str, metric: str) -> Iterator[None]:
    """A metric that does not suit its output is a mistake in the spec, which no mending helps."""
    try:
        yield
    except Unsuitable as reason:
        raise StepError(f"`accuracy` can't measure {metric} of {output!r}: {reason}") from None


def error(expected: NDArray[Any], actual: NDArray[Any]) -> float:
    """The relative L2 error, over the elements that should be finite.

    For integers and booleans, it is the share of elements that differ.
    """
    if is_discrete(expected.dtype):
        return float(np.mean(expected != actual)) if expected.size else 0.0
    expected = expected.astype(np.float64).ravel()
    actual = actual.astype(np.float64).ravel()
    finite = np.isfinite(expected)
    distance = np.linalg.norm(actual[finite] - expected[finite])
    norm = np.linalg.norm(expected[finite])
    return float(distance / norm) if norm else float(distance)


def _problem(expected: NDArray[Any], actual: NDArray[Any] | None, any_shape: bool) -> str | None:
    """What is wrong with an output, worded to stand between its name and "at CASE". None if nothing is.

    `any_shape` is for the user's own measure, which may compare outputs of different shapes.
    """
    if actual is None:
        return "is missing"
    same_shape = actual.shape == expected.shape
    if not same_shape and not any_shape:
        return f"has shape {list(actual.shape)}, where the source model's has {list(expected.shape)},"
    if is_discrete(expected.dtype):
        return None
    should_be_finite = np.isfinite(expected) if same_shape else np.isfinite(expected).all()
    if (should_be_finite & ~np.isfinite(actual)).any():
        return "has NaN or inf, where the source model's has none,"
    if not same_shape or should_be_finite.all():
        return None
    if (~should_be_finite & np.isfinite(actual)).any():
        return "is finite, where the source model's has NaN or inf,"
    if (np.isinf(expected) & (actual != expected)).any():
        return "has NaN or the wrong sign, where the source model's has inf,"
    return None
