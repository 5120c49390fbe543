"""Merge the layers of a spec into models x targets, and check what keys mean together.

Later wins, a whole key at a time: defaults, target, `extends`, model, the model's entry for the target.
"""

from pathlib import Path
from typing import Any

from enginebuild.errors import UsageError
from enginebuild.spec import rules, schema
from enginebuild.spec.documents import Documents, Placed
from enginebuild.spec.layers import Layers
from enginebuild.spec.problems import Problems, suggestion
from enginebuild.spec.resolved import Model
from enginebuild.spec.values import Section

MAX_ENGINES = 100_000

_DEFAULT_TARGET = schema.Target(builder="auto")
_PLAIN_KEYS = [key for key in Model._fields if key in schema.Model.model_fields]
"""Those that a resolved model has as they were written."""


def resolve(path: Path) -> dict[str, Any]:
    """The spec at `path` as JSON (see resolved.py), with the `digests` and `globs` that it came from."""
    problems = Problems(path.parent)
    documents = Documents(path.parent, problems)
    documents.read(path.name)
    main = documents.main
    assert main
    if not documents.models and not problems:
        main.complain(problems, "add `models`, with at least one model; `enginebuild init` writes a first spec")
    targets = documents.targets or {"default": Placed(_DEFAULT_TARGET, main.file, None, ())}
    if len(documents.models) * len(targets) > MAX_ENGINES:
        raise UsageError(f"{problems.shown(main.file)}: models x targets may come to {MAX_ENGINES:,} engines")
    models = {}
    if not documents.invalid & {("defaults",), ("targets",), ("include",)}:
        models = {name: _model(name, documents, targets) for name in documents.models}
    built = {name: model for name, model in models.items() if model}
    rules.check_whole(built, documents)
    if sum(len(b["precisions"]) for model in built.values() for b in model["builds"].values()) > MAX_ENGINES:
        main.complain(problems, f"a spec may have {MAX_ENGINES:,} engines", "models")
    problems.raise_any()
    keys = ("builder", "version", "gpu", "python")
    return {
        "output": main.value.output,
        "remote": main.value.remote,
        "targets": {name: {key: getattr(target.value, key) for key in keys} for name, target in targets.items()},
        "models": built,
        "digests": documents.digests,
        "globs": documents.globs,
    }


def _model(name: str, documents: Documents, targets: dict[str, Placed[schema.Target]]) -> dict[str, Any] | None:
    main, problems = documents.main, documents.problems
    chain = _chain(name, documents)
    if not chain or not main:
        return None
    defaults = Placed(main.value.defaults, main.file, main.document, ("defaults",))
    layers = Layers([defaults, *chain], problems)
    source = layers.source()
    if source is None:
        return None
    model: dict[str, Any] = {key: _json(layers[key]) for key in _PLAIN_KEYS}
    model |= {"kind": source, "source": _json(layers[source]), "builds": {}}
    if source == "onnx":
        model |= {"wrap": None, "call": {}, "export": {}}
    rules.check_model(model, layers)
    for target, entry in (layers["targets"] or dict.fromkeys(targets)).items():
        if target not in targets or (not documents.targets and any(s[:1] == ("targets",) for s in documents.invalid)):
            if not any(spot[:1] == ("targets",) for spot in documents.invalid):
                layers.complain("targets", f"there is no target {target!r}; {suggestion(target, targets)}", target)
            continue
        origin = layers.origin("targets")
        own = [Placed(entry, origin.file, origin.document, (*origin.keys, "targets", target))] if entry else []
        merged = Layers([defaults, targets[target], *chain, *own], problems)
        model["builds"][target] = build = _build(name, merged, shared=(defaults, targets[target], *chain[:-1]))
        rules.check_build(model, build, targets[target].value, merged, documents.root)
    return model


def _build(name: str, layers: Layers, shared: tuple[Placed[Any], ...]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for layer in layers.placed:
        options |= layer.value.options.model_dump(mode="json", exclude_unset=True)
    precisions = list(dict.fromkeys(layers["precisions"]))
    triton = layers["triton"] and layers["triton"].model_dump(mode="json")
    if triton:
        triton["name"] = triton["name"] or name
        triton["precision"] = triton["precision"] or (precisions[0] if len(precisions) == 1 else None)
    return {
        "precisions": precisions,
        "profiles": layers["profiles"],
        "shared_profiles": any(layers.origin("profiles") is layer for layer in shared),
        "options": {key: value for key, value in options.items() if value is not None and value != []},
        "triton": triton,
        "timeout": layers["timeout"],
    }


def _chain(name: str, documents: Documents) -> list[Placed[schema.Model]] | None:
    """The model's ancestors, and then itself."""
    names = [name]
    while parent := (last := documents.models[names[-1]]).value.extends:
        if parent in names:
            last.complain(documents.problems, f"{' extends '.join([*names, parent])}: break the circle", "extends")
        elif parent in documents.models:
            names.append(parent)
            continue
        elif ("models", parent) not in documents.invalid:
            hint = suggestion(parent, documents.models)
            last.complain(documents.problems, f"there is no model {parent!r}; {hint}", "extends")
        return None
    return [documents.models[each] for each in reversed(names)]


def _json(value: Any) -> Any:
    if isinstance(value, Section):
        return value.settings()
    return {key: _json(item) for key, item in value.items()} if isinstance(value, dict) else value
