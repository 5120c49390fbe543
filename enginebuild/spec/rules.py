"""Find the mistakes that show only when keys are read together. Each check notes its problems, and raises nothing."""

import fnmatch
import mmap
from pathlib import Path

from enginebuild.common import gpu, precisions, shapes
from enginebuild.common.urls import is_url
from enginebuild.spec import accuracy, data_rules, schema
from enginebuild.spec.documents import Documents
from enginebuild.spec.layers import Layers
from enginebuild.spec.merged import ModelJson, TargetSettingsJson
from enginebuild.spec.problems import suggestion

_PYTORCH_KEYS = ("wrap", "call", "export")


def must_describe_inputs(model: ModelJson) -> bool:
    """Whether only the spec can say what the model takes. An ONNX file or a program says so itself, unless wrapped."""
    source_has_inputs = model["kind"] == "onnx" or "program" in model["source"]
    return not source_has_inputs or bool(model["wrap"] or model["call"])


def check_model(model: ModelJson, layers: Layers) -> None:
    """Check what a model has for all of its targets."""
    if model["kind"] == "onnx":
        own = layers.stack[-1]  # inheriting these keys is no mistake
        for key in _PYTORCH_KEYS:
            if own.sets(key):
                layers.complain(key, "this is for PyTorch models; use `graph` to change an ONNX file")
    data_rules.check(model, layers)
    if must_describe_inputs(model):
        _check_inputs(model, layers)
    _check_tolerance(model, layers)
    accuracy.check(model, layers)


def _check_inputs(model: ModelJson, layers: Layers) -> None:
    if not model["inputs"]:
        layers.complain("inputs", "add `inputs`, such as {x: {dtype: float32, shape: [batch, 3, 224, 224]}}")
    for name, described in model["inputs"].items():
        if "shape" not in described:
            layers.complain("inputs", "add `shape`, such as [batch, 3, 224, 224]; a scalar's is []", name)
    for name in set(model["inputs"]) & set(model["outputs"]):
        layers.complain("outputs", f"{name!r} is an input's name too: rename one")


def _check_tolerance(model: ModelJson, layers: Layers) -> None:
    """Each name or glob under `tolerance` must match an output, where the spec settles what the outputs are called."""
    outputs = model["outputs"]
    if not outputs or model["compare"] or model["detect"] or "cut" in model["graph"] or "surgery" in model["graph"]:
        return
    for precision, limits in model["tolerance"].items():
        for pattern in limits:
            if pattern not in outputs and not fnmatch.filter(outputs, pattern):
                hint = suggestion(pattern, outputs)
                layers.complain("tolerance", f"there is no such output; {hint}", precision, pattern)


def check_target_settings(
    model: ModelJson, settings: TargetSettingsJson, target: schema.Target, layers: Layers, root: Path
) -> None:
    """Check a model's settings for one target. `root` is the spec's folder."""
    _check_profiles(model, settings, layers)
    capabilities = [sm for sm in map(gpu.capability, target.gpu) if sm]
    wanted = [("precisions", precision) for precision in settings["precisions"] if precision != precisions.BEST]
    if precisions.BEST in settings["precisions"]:
        wanted += [("tune", precision) for precision in settings["tune"].get("precisions", [])]
    for key, precision in wanted:
        for sm in capabilities:
            if reason := precisions.unsupported(precision, sm):
                layers.complain(key, f"{reason}: set other precisions under the model's `targets`")
        needs_calibration = precisions.PRECISIONS[precision].quantises_activations
        if needs_calibration and not model["calibration"] and not _may_be_quantised(model, root):
            fix = "add `calibration: data/*.npz`. A model that has its own Q/DQ nodes keeps them under fp32 or fp16"
            layers.complain(key, f"{precision} needs real inputs to calibrate on: {fix}")
    triton = settings["triton"]
    if triton and triton["precision"] not in settings["precisions"]:
        layers.complain("triton", f"set `precision` to one of {', '.join(settings['precisions'])}", "precision")


def _check_profiles(model: ModelJson, settings: TargetSettingsJson, layers: Layers) -> None:
    """Each profile must range every dimension that the inputs name, and give each input shapes that rise."""
    dims_by_input = {name: [*each.get("shape", []), *each.get("values", [])] for name, each in model["inputs"].items()}
    named = shapes.names(dim for dims in dims_by_input.values() for dim in dims)
    if named and not settings["profiles"]:
        ranges = ", ".join(f"{dim}: [1, 4, 8]" for dim in named)
        fix = f"add `profiles: {{default: {{{ranges}}}}}`, with your own [min, opt, max]"
        layers.complain("inputs", f"the dimension {named[0]!r} has no range: {fix}")
    for name, profile in settings["profiles"].items():
        if must_describe_inputs(model) and not settings["shared_profiles"]:
            for dim in set(profile) - set(named):
                layers.complain("profiles", f"no input has this dimension; {suggestion(dim, named)}", name, dim)
        if missing := [dim for dim in named if dim not in profile]:
            fix = f"add `{missing[0]}: [min, opt, max]`"
            layers.complain("profiles", f"the dimension {missing[0]!r} has no range here: {fix}", name)
            continue
        for tensor, dims in dims_by_input.items():
            low, opt, high = (shapes.evaluate(dims, sizes) for sizes in shapes.corners(profile))
            if not all(0 <= a <= b <= c for a, b, c in zip(low, opt, high, strict=True)):
                message = f"this gives {tensor!r} the shapes {low}, {opt}, {high}, which must rise from 0 or more"
                layers.complain("profiles", message, name)


def _may_be_quantised(model: ModelJson, root: Path) -> bool:
    """Whether an ONNX source may have Q/DQ nodes. This only searches its bytes; the prepare step reads the graph."""
    if model["kind"] != "onnx":
        return False
    if is_url(model["source"]["url"]):
        return True
    try:
        with (root / model["source"]["url"]).open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            return data.find(b"uantizeLinear") >= 0  # QuantizeLinear or DequantizeLinear
    except (OSError, ValueError):
        return False


def check_triton_names(models: dict[str, ModelJson], documents: Documents) -> None:
    """No two models may have one folder in a target's Triton repository, and none may take the repository's own."""
    first_model: dict[tuple[str, str], str] = {}  # by target, and by name in Triton
    for name, model in models.items():
        for target, settings in model["builds"].items():
            if not settings["triton"]:
                continue
            first = first_model.setdefault((target, settings["triton"]["name"].lower()), name)
            if first != name:
                message = f"{first!r} has this name in Triton too: set another `triton.name`"
                documents.models[name].complain(documents.problems, message, "triton")
    if not first_model:
        return
    for name in models:
        if name.lower() == "triton":
            documents.models[name].complain(documents.problems, "the Triton repository has this folder: rename it")
