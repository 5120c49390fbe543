"""Draft a model from an ONNX file, a factory or a trtexec command. repositories.py drafts the rest.

`root` is the folder of the spec.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from enginebuild.commands.init import asking, paths, trtexec
from enginebuild.commands.init.template import Draft, Profiles, flow
from enginebuild.common import shapes, urls
from enginebuild.common.contracts import GuessedInput, GuessedModel
from enginebuild.common.precisions import PRECISIONS, UNCONVERTED
from enginebuild.common.settings import InputSettings
from enginebuild.errors import StepError, UsageError

if TYPE_CHECKING:
    from enginebuild.pytorch.sources import factory


def of_guess(name: str, keys: dict[str, object], model: GuessedModel) -> Draft:
    """`keys` are the source of what a worker has described, and any others that need no comment."""
    is_onnx = "onnx" in keys
    return Draft(
        name=name,
        keys=keys,
        inputs=_input_settings(model["inputs"]),
        profiles=_starting_profiles(model["inputs"], model.get("ranges", {})),
        outputs=model["outputs"],
        picks_outputs=bool(model["outputs"]) and not is_onnx and "torch" not in keys,
        part=model.get("part"),
        notes=[*model.get("notes", []), *(_notes_on_integers(model["inputs"]) if is_onnx else [])],
    )


def of_onnx(source: str, root: Path) -> Draft:
    """`source` is a path or a URL."""
    name = Path(urls.public(source).partition("?")[0]).stem
    if not urls.is_url(source):
        return of_guess(name, {"onnx": paths.existing(source, root)}, _describe_onnx_file(source))
    asking.require("onnx-graphsurgeon")
    return of_guess(name, {"onnx": source}, asking.describe({}, url=source)["models"][0])


def of_factory(reference: str, weights: str | None, key: str | None, args: dict[str, Any], root: Path) -> Draft:
    """`reference` is `file.py:name` or `package.module:name`. The others are as under `torch` in a spec."""
    here = Path.cwd()
    description: factory.Description = {
        "factory": _factory_from(reference, here),
        "args": args,
        "wrap": None,
        "call": {},
        "inputs": [],
        "outputs": [],
    }
    source: dict[str, object] = {"factory": _factory_from(reference, root)}
    if weights:
        description["weights"] = paths.existing(weights, here)
        source["weights"] = paths.existing(weights, root)
    if key:
        description["key"] = key
        source["key"] = key
    if args:
        source["args"] = args
    asking.require("torch")
    model = asking.describe({"torch": description})["models"][0]

    draft = of_guess(Path(reference.rpartition(":")[0]).stem, {"torch": source}, model)
    guesses = ", ".join(f"{each['name']} {flow(each['shape'])}" for each in model["inputs"])
    if model.get("failed"):
        draft.notes.append(f"it ran on none of the shapes tried: correct {guesses}")
    else:
        draft.notes.append(f"it runs on these guesses: check {guesses}")
    if not weights:
        draft.notes.append("it has the factory's own weights; for a checkpoint, add `weights` under `torch`")
    return draft


def of_trtexec(line: str, root: Path) -> Draft:
    """`line` is a whole trtexec command line. Its ONNX file need not be here yet."""
    command = trtexec.parse(line, lambda path: paths.relative(path, root))
    precisions = list(dict.fromkeys(command.precisions)) or [UNCONVERTED]
    draft = Draft(
        name=Path(command.onnx).stem,
        keys={"onnx": command.onnx, "options": command.options},
        precisions=precisions,
        notes=[f"not carried over: {flag}" for flag in command.dropped],
    )
    try:
        graph_inputs = _describe_onnx_file(str(root / command.onnx))["inputs"]
    except (UsageError, StepError) as error:
        graph_inputs = []
        draft.notes.append(f"the graph was not read, and `make` will need it: {error}")

    graph_shapes = {each["name"]: each["shape"] for each in graph_inputs}
    command_shapes, profiles = trtexec.shapes_and_profiles(command, graph_shapes)
    if command_shapes:
        draft.inputs = {name: {"shape": shape} for name, shape in command_shapes.items()}
        draft.profiles = profiles
    else:
        draft.inputs = _input_settings(graph_inputs)
        draft.profiles = _starting_profiles(graph_inputs, {})

    unknown = [name for name in command_shapes if name not in graph_shapes]
    if graph_shapes and unknown:
        takes = ", ".join(graph_shapes)
        draft.notes.append(f"correct `inputs`: the graph has no {', '.join(unknown)}, and takes {takes}")
    draft.notes += _notes_on_integers(graph_inputs)
    if len(precisions) > 1:
        draft.notes.append("each of `precisions` is an engine of its own, where trtexec mixes them in one")
    if any(PRECISIONS[name].quantises_activations for name in precisions):
        draft.keys["calibration"] = "calibration/*.npz"
        draft.notes.append("put real inputs in calibration/*.npz, as arrays by input name: quantising needs them")
    return draft


def _input_settings(inputs: list[GuessedInput]) -> dict[str, InputSettings]:
    """The spec's `inputs`."""
    settings: dict[str, InputSettings] = {}
    for each in inputs:
        settings[each["name"]] = {"dtype": each["dtype"], "shape": each["shape"]}
        if "range" in each:
            settings[each["name"]]["range"] = each["range"]
    return settings


def _starting_profiles(inputs: list[GuessedInput], known: dict[str, list[int]]) -> Profiles:
    """One profile, with the `known` range of each dimension, or else a guess from the axis where it first stands."""
    ranges: dict[str, list[int]] = {}
    for each in inputs:
        for axis, dim in enumerate(each["shape"]):
            for name in shapes.names([dim]):
                if name not in ranges:
                    ranges[name] = known.get(name, _usual_range(axis, len(each["shape"])))
    return {"default": ranges} if ranges else {}


def _usual_range(axis: int, rank: int) -> list[int]:
    if axis == 0:
        return [1, 4, 8]  # a batch
    if rank >= 4 and axis >= rank - 2:
        return [64, 224, 512]  # a picture's height or width
    return [1, 32, 128]  # a sequence


def _notes_on_integers(inputs: list[GuessedInput]) -> list[str]:
    names = ", ".join(each["name"] for each in inputs if each["dtype"].startswith("int") and "range" not in each)
    if not names:
        return []
    return [f"checks will give {names} only 0 and 1, until you set a `range` or `samples`"]


def _describe_onnx_file(path: str) -> GuessedModel:
    found = paths.existing(path, Path.cwd())
    asking.require("onnx-graphsurgeon")
    return asking.describe({"path": found})["models"][0]


def _factory_from(reference: str, folder: Path) -> str:
    """`reference` with its file, if it has one, written from `folder`."""
    where, _, name = reference.rpartition(":")
    if where.endswith(".py"):
        return f"{paths.existing(where, folder)}:{name}"
    return reference
