"""`enginebuild init`."""

import argparse
import contextlib
import os
import re
from pathlib import Path
from typing import Any

from enginebuild import spec, starter
from enginebuild.cli import flags, text
from enginebuild.core import toolchain
from enginebuild.core.runner import run_once
from enginebuild.errors import StepError, UsageError
from enginebuild.plan import kinds
from enginebuild.starter import Draft, trtexec
from enginebuild.store import cache_folder
from enginebuild.store.local import Store

_KINDS = "an ONNX file, a hub model such as microsoft/resnet-50, or file.py:factory"


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_spec(parser)
    flag = parser.add_argument
    flag("source", nargs="?", metavar="SOURCE", help=_KINDS)
    flag("--weights", metavar="FILE", help="the checkpoint for a factory")
    flag("--from-trtexec", metavar="COMMAND", help="a whole trtexec command line, in quotes")
    flag("--name", help="what to call the model")


def run(args: argparse.Namespace) -> int:
    path = Path(args.file or spec.NAMES[0])
    if taken := next((name for name in ([args.file] if args.file else spec.NAMES) if os.path.lexists(name)), None):
        raise UsageError(f"{taken} exists, and is never overwritten: name another file with -f")
    if bool(args.source) == bool(args.from_trtexec):
        raise UsageError(f"give one thing to start from: {_KINDS}; or --from-trtexec")
    root = path.absolute().parent
    draft = (
        _from_trtexec(args.from_trtexec, root) if args.from_trtexec else _from_source(args.source, args.weights, root)
    )
    draft.name = starter.name_from(args.name, 80) if args.name else starter.name_from(draft.name, 24)
    root.mkdir(parents=True, exist_ok=True)
    with path.open("x", encoding="utf-8") as file:
        file.write(draft.text())
    make = "enginebuild make" + (f" -f {path}" if args.file else "")
    text.say("\n".join([f"wrote {path}", *draft.notes, f"next: look over its sizes, then run `{make}`"]))
    return 0


def _from_source(source: str, weights: str | None, root: Path) -> Draft:
    file, _, function = source.rpartition(":")
    is_factory = re.fullmatch(r".+\.py|\w\w+(\.\w+)*", file) and not os.path.exists(source)
    if weights and not is_factory:
        raise UsageError("--weights goes with file.py:factory")
    if is_factory:
        return _from_factory(file, function, weights, root)
    if source.endswith((".py", ".pt", ".pth", ".ckpt", ".safetensors")):
        raise UsageError("name the function that makes the model, and its checkpoint: file.py:name --weights FILE")
    if os.path.isfile(source) or source.lower().endswith(".onnx"):
        found = _describe({"path": _existing(source, Path.cwd())}, "onnx-graphsurgeon")
        draft = Draft(Path(source).stem, {"onnx": _existing(source, root)}, found["inputs"])
        if whole := [each["name"] for each in found["inputs"] if each["dtype"].startswith("int")]:
            draft.notes.append(
                f"checks will give {', '.join(whole)} only 0 and 1, until you set a `range` or `samples`"
            )
    else:
        found = _describe({"repo": source}, "transformers", "torch")
        hub = {"repo": _relative(source, root) or source, "class": found["class"]}
        draft = Draft(Path(source).name, {"huggingface": hub, "call": found["call"]}, found["inputs"])
    draft.outputs, draft.profiles = found["outputs"], starter.starting_profiles(draft.inputs, found.get("ranges", {}))
    return draft


def _from_factory(file: str, function: str, weights: str | None, root: Path) -> Draft:
    def keys(folder: Path) -> dict[str, Any]:
        factory = f"{_existing(file, folder) if file.endswith('.py') else file}:{function}"
        return {"factory": factory} | ({"weights": _existing(weights, folder)} if weights else {})

    found = _describe({"torch": {**keys(Path.cwd()), "wrap": None, "call": {}, "outputs": []}}, "torch")
    profiles = starter.starting_profiles(found["inputs"], found.get("ranges", {}))
    draft = Draft(Path(file).stem, {"torch": keys(root)}, found["inputs"], profiles, outputs=found["outputs"])
    ran = "it ran on none of the shapes tried: correct" if found.get("failed") else "it runs on these guesses: check"
    draft.notes.append(f"{ran} {', '.join(each['name'] + ' ' + starter.flow(each['shape']) for each in draft.inputs)}")
    if not weights:
        draft.notes.append(
            "it has the weights that the factory gives it; for a checkpoint, add `weights` under `torch`"
        )
    return draft


def _from_trtexec(line: str, root: Path) -> Draft:
    command = trtexec.parse(line, lambda path: _relative(path, root))
    shaped, profiles = trtexec.dimensions(command)
    draft = Draft(Path(command.onnx).stem, {"onnx": command.onnx, "options": command.options}, profiles=profiles)
    draft.inputs = [{"name": name, "shape": shape} for name, shape in shaped.items()]
    draft.precisions = list(dict.fromkeys(command.precisions)) or ["fp32"]
    draft.notes = [f"not carried over: {flag}" for flag in command.dropped]
    if not (root / command.onnx).is_file():
        draft.notes.append(f"{command.onnx} is not here, and `make` will need it")
    elif not shaped:
        draft.inputs = _describe({"path": str(root / command.onnx)}, "onnx-graphsurgeon")["inputs"]
        draft.profiles = starter.starting_profiles(draft.inputs, {})
    if {"int8", "fp8"} & set(draft.precisions):
        draft.keys["calibration"] = "calibration/*.npz"
        draft.notes.append("put real inputs in calibration/*.npz, as arrays by input name: quantising needs them")
    return draft


def _describe(params: dict[str, Any], *needed: str) -> dict[str, Any]:
    """Ask a worker, as this process imports neither torch nor onnx."""
    python = toolchain.own()
    kinds.versions(python, needed)
    with contextlib.closing(Store(cache_folder(), print)) as store, store.scratch() as folder:
        try:
            step = kinds.step("describe", python, params=params, isolated=True)
            return run_once(step, Path.cwd(), store, folder / "log").facts
        except StepError as error:
            raise UsageError(f"can't start from that: {error}") from None


def _relative(path: str, root: Path) -> str | None:
    path = os.path.expanduser(path.replace("\\", "/"))
    if not os.path.exists(path):
        return None
    return Path(os.path.relpath(path, root) if Path(path).absolute().is_relative_to(Path.cwd()) else path).as_posix()


def _existing(path: str, root: Path) -> str:
    if found := _relative(path, root):
        return found
    raise UsageError(f"{path} does not exist")
