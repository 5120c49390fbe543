"""Merge the layers of a spec into settings for each model and each target, and have rules.py check them.

A later layer wins, a whole key at a time. In order: defaults, the target, the models that `extends` leads to, the
model, and the model's entry for the target. Only `options` merges option by option.
"""

from pathlib import Path
from typing import Any, cast

from enginebuild.common.precisions import BEST, BEST_IS_HELD_AS
from enginebuild.common.settings import BuilderOptions, TritonSettings
from enginebuild.errors import UsageError
from enginebuild.spec import rules, schema
from enginebuild.spec.documents import Documents, Located
from enginebuild.spec.layers import Layers
from enginebuild.spec.merged import ModelJson, SpecJson, TargetJson, TargetSettingsJson
from enginebuild.spec.problems import Problems, suggestion
from enginebuild.spec.resolved import Model
from enginebuild.spec.values import Section

MAX_ENGINES = 100_000

_DEFAULT_TARGET = schema.Target(builder="auto")
_COPIED_KEYS = [key for key in Model._fields if key in schema.Model.model_fields]
"""The keys that a resolved model has just as the spec gives them. A new one needs no code here."""

Targets = dict[str, Located[schema.Target]]


def resolve(path: Path) -> SpecJson:
    """The spec at `path`, merged. If it is not valid, raises UsageError with every problem at once."""
    problems = Problems(path.parent)
    documents = Documents(path, problems)
    main = documents.main
    if not documents.models and not problems.found_any:
        main.complain(problems, "add `models`, with at least one model; `enginebuild init` writes a first spec")
    targets = documents.targets or {"default": Located(_DEFAULT_TARGET, main.file, None, ())}
    if len(documents.models) * len(targets) > MAX_ENGINES:
        raise UsageError(f"{problems.shown(main.file)}: models x targets may come to {MAX_ENGINES:,} engines")

    models: dict[str, ModelJson] = {}
    # Every model may depend on these three. If one is invalid, checking the models would report false problems.
    if not any(documents.is_set_aside(key) for key in ("defaults", "targets", "include")):
        for name in documents.models:
            if model := _model(name, documents, targets):
                models[name] = model
    rules.check_triton_names(models, documents)
    engines = sum(len(settings["precisions"]) for model in models.values() for settings in model["builds"].values())
    if engines > MAX_ENGINES:
        main.complain(problems, f"a spec may have {MAX_ENGINES:,} engines", "models")
    problems.raise_any()
    return {
        "output": main.section.output,
        "remote": main.section.remote,
        "targets": {name: _target(target.section) for name, target in targets.items()},
        "models": models,
        "digests": documents.digests,
        "globs": documents.globs,
    }


def _target(target: schema.Target) -> TargetJson:
    return {"builder": target.builder, "version": target.version, "gpu": target.gpu, "python": target.python}


def _model(name: str, documents: Documents, targets: Targets) -> ModelJson | None:
    """One model, merged and checked. None if a problem keeps it from being merged."""
    ancestors = _ancestors(name, documents)
    if ancestors is None:
        return None
    own = documents.models[name]
    defaults = documents.main.inner(documents.main.section.defaults, "defaults")
    layers = Layers([defaults, *ancestors, own], documents.problems)
    source_key = layers.source_key()
    if source_key is None:
        return None
    model = _without_targets(layers, source_key)
    rules.check_model(model, layers)
    _inherit_for_best(model["tolerance"])
    _inherit_for_best(model["accuracy"])

    for target_name in _chosen_targets(layers, documents, targets):
        target = targets[target_name]
        shared: list[Located[Any]] = [defaults, target, *ancestors]
        stack = [*shared, own]
        if target_name in layers["targets"]:
            stack.append(layers.origin("targets").inner(layers["targets"][target_name], "targets", target_name))
        target_layers = Layers(stack, documents.problems)
        settings = _target_settings(name, target_layers, shared)
        rules.check_target_settings(model, settings, target.section, target_layers, documents.root)
        model["builds"][target_name] = settings
    return model


def _ancestors(name: str, documents: Documents) -> list[Located[schema.Model]] | None:
    """The models that `extends` leads to from this one, the furthest first. None if that chain is broken."""
    chain = [name]
    while True:
        child = documents.models[chain[-1]]
        parent = child.section.extends
        if not parent:
            return [documents.models[ancestor] for ancestor in reversed(chain[1:])]
        if parent in chain:
            child.complain(documents.problems, f"{' extends '.join([*chain, parent])}: break the circle", "extends")
            return None
        if parent not in documents.models:
            if not documents.is_set_aside("models", parent):
                hint = suggestion(parent, documents.models)
                child.complain(documents.problems, f"there is no model {parent!r}; {hint}", "extends")
            return None
        chain.append(parent)


def _without_targets(layers: Layers, source_key: str) -> ModelJson:
    """What a model has for all of its targets. `builds` is left empty."""
    model = cast(ModelJson, {key: _as_json(layers[key]) for key in _COPIED_KEYS})
    model["kind"] = source_key
    model["source"] = _as_json(layers[source_key])
    model["builds"] = {}
    if source_key == "onnx":  # it may have inherited these keys, which are for PyTorch models
        model["wrap"] = None
        model["call"] = {}
        model["export"] = {}
    if rules.must_describe_inputs(model):
        for described in model["inputs"].values():
            described.setdefault("dtype", "float32")
    return model


def _inherit_for_best(by_precision: dict[str, Any]) -> None:
    if BEST_IS_HELD_AS in by_precision:
        by_precision.setdefault(BEST, by_precision[BEST_IS_HELD_AS])


def _chosen_targets(layers: Layers, documents: Documents, targets: Targets) -> list[str]:
    """The targets that a model is built for: those that it names, or else all."""
    some_are_invalid = documents.has_invalid_target()
    if some_are_invalid and not documents.targets:
        return []  # `targets` holds only the default one, which the user does not mean
    chosen = []
    for name in layers["targets"] or targets:
        if name in targets:
            chosen.append(name)
        elif not some_are_invalid:
            layers.complain("targets", f"there is no target {name!r}; {suggestion(name, targets)}", name)
    return chosen


def _target_settings(model_name: str, layers: Layers, shared: list[Located[Any]]) -> TargetSettingsJson:
    """`shared` are those of the layers that other models have too."""
    precisions = list(dict.fromkeys(layers["precisions"]))
    return {
        "precisions": precisions,
        "profiles": layers["profiles"],
        "shared_profiles": any(layers.origin("profiles") is layer for layer in shared),
        "options": _options(layers),
        "tune": layers["tune"].settings(),
        "budget": layers["budget"].settings(),
        "triton": _triton(layers, model_name, precisions),
        "timeout": layers["timeout"],
    }


def _options(layers: Layers) -> BuilderOptions:
    merged: dict[str, Any] = {}
    for layer in layers.stack:
        merged |= layer.section.options.model_dump(mode="json", exclude_unset=True)
    return cast(BuilderOptions, {key: value for key, value in merged.items() if value is not None and value != []})


def _triton(layers: Layers, model_name: str, precisions: list[str]) -> TritonSettings | None:
    """Among several precisions, the user must choose. If none is chosen it stays None here, and rules.py complains."""
    if layers["triton"] is None:
        return None
    triton: TritonSettings = layers["triton"].model_dump(mode="json")
    if triton["keep"] == 1:  # so that the key's digest is what earlier releases locked
        del triton["keep"]
    if not triton["name"]:
        triton["name"] = model_name
    if not triton["precision"] and len(precisions) == 1:
        triton["precision"] = precisions[0]
    return triton


def _as_json(value: Any) -> Any:
    if isinstance(value, Section):
        return value.settings()
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    return value
