"""A model's `accuracy`: bounds on metrics, by precision, output and metric."""

import fnmatch
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema

from enginebuild.common import bounds, precisions
from enginebuild.spec.problems import suggestion
from enginebuild.spec.reader import guess_types
from enginebuild.spec.values import function_reference

if TYPE_CHECKING:
    from enginebuild.spec.layers import Layers
    from enginebuild.spec.merged import ModelJson

_Bound = dict[str, float]
_ByOutput = dict[str, dict[str, _Bound]]

_NUMBER = {"type": "number"}
_MIN_OR_MAX = {
    "type": "object",
    "properties": {"min": _NUMBER, "max": _NUMBER},
    "additionalProperties": False,
    "minProperties": 1,
}
_METRICS_SCHEMA = {"type": "object", "additionalProperties": {"anyOf": [_NUMBER, _MIN_OR_MAX]}, "minProperties": 1}


def _precision_pattern(value: Any) -> Any:
    pattern = precisions.named(str(value)) or str(value)
    if not fnmatch.filter(precisions.NAMES, pattern):
        hint = suggestion(pattern, precisions.NAMES)
        raise ValueError(f'this matches no precision; {hint} (the form is `"*": {{logits: {{top1: 0.99}}}}`)')
    return pattern


def _metrics(value: Any) -> dict[str, _Bound]:
    """One output's metrics, each with its bound as `min` or `max`."""
    if not isinstance(value, dict) or not value:
        raise ValueError("write this output's metrics and their bounds here, such as {top1: 0.99}")
    found = {}
    for name, written in value.items():
        bound = guess_types(written)
        if name in bounds.METRICS:
            found[str(name)] = _built_in_bound(name, bound)
        elif ":" in name:
            found[function_reference(name)] = _own_bound(name, bound)
        else:
            raise ValueError(f"{str(name)!r} is no metric, and no file.py:name; {suggestion(name, bounds.METRICS)}")
    return found


def _built_in_bound(name: str, bound: Any) -> _Bound:
    metric = bounds.METRICS[name]
    if isinstance(bound, dict) and list(bound) == [metric.side]:
        bound = bound[metric.side]
    if not _is_number(bound) or not metric.lowest <= bound <= metric.highest:
        extreme = "least" if metric.side == "min" else "most"
        raise ValueError(f"{name} takes the {extreme} that may pass: a number from {metric.lowest} to {metric.highest}")
    return {metric.side: float(bound)}


def _own_bound(name: str, bound: Any) -> _Bound:
    has_sides = isinstance(bound, dict) and bound and set(bound) <= {"min", "max"}
    if not has_sides or not all(map(_is_number, bound.values())):
        raise ValueError(f"say which way {name} is bounded: write {{min: 0.9}} or {{max: 0.1}}")
    if len(bound) == 2 and bound["min"] > bound["max"]:
        raise ValueError(f"the min of {name} is above its max")
    return {str(side): float(limit) for side, limit in bound.items()}


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < float("inf")


def _by_precision(by_pattern: dict[str, _ByOutput]) -> dict[str, _ByOutput]:
    """Expand the globs. Metric by metric, a precision's own name wins, and then the longest glob."""
    weakest_first = sorted(by_pattern, key=lambda pattern: (pattern in precisions.NAMES, len(pattern)))
    found: dict[str, _ByOutput] = {}
    for pattern in weakest_first:
        for precision in fnmatch.filter(precisions.NAMES, pattern):
            for output, metrics in by_pattern[pattern].items():
                found.setdefault(precision, {}).setdefault(output, {}).update(metrics)
    return found


_PrecisionPattern = Annotated[str, BeforeValidator(_precision_pattern)]
_Metrics = Annotated[dict[str, _Bound], BeforeValidator(_metrics), WithJsonSchema(_METRICS_SCHEMA)]
_Outputs = Annotated[dict[str, _Metrics], Field(min_length=1)]
Accuracy = Annotated[dict[_PrecisionPattern, _Outputs], AfterValidator(_by_precision)]


def check(model: "ModelJson", layers: "Layers") -> None:
    """Note what keeps a model's metrics from being measured."""
    for message in dict.fromkeys(_obstacles(model)):
        layers.complain("accuracy", message)


def _obstacles(model: "ModelJson") -> Iterator[str]:
    data = model["samples"] or model["calibration"]
    if model["accuracy"] and not data:
        yield "metrics are measured on real inputs: add `samples: data/*.npz`"
    lacks_labels = data and "label" not in set(data)
    outputs = model["outputs"]
    knows_outputs = outputs and not model["detect"] and "cut" not in model["graph"] and "surgery" not in model["graph"]
    for by_output in model["accuracy"].values():
        for pattern, metrics in by_output.items():
            if knows_outputs and pattern not in outputs and not fnmatch.filter(outputs, pattern):
                yield f"there is no output {pattern!r}; {suggestion(pattern, outputs)}"
            for name in metrics:
                if lacks_labels and name in bounds.METRICS and bounds.METRICS[name].needs_labels:
                    yield f"{name} needs labels: write `samples: {{files: ..., label: NAME}}`"
