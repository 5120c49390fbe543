"""Draft the models of a repository: a name on the hub or in timm's list, or a folder. guessing/ does the looking."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from urllib.parse import unquote

from enginebuild.commands.init import asking, drafts, paths
from enginebuild.commands.init.template import Draft
from enginebuild.common import urls
from enginebuild.common.contracts import DescribeParams, FoundRepository, GuessedModel, WantedRepository
from enginebuild.common.settings import HubFiles
from enginebuild.errors import UsageError

_NAME = r"[\w-][\w.-]*"
_PAGE = (
    rf"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/(?P<repo>{_NAME}(?:/{_NAME})?)"
    r"(?:/(?:tree|blob)/(?P<revision>[^/?#]+)(?P<inside>/[^?#]*)?)?/?(?:[?#].*)?"
)
"""The address of a model's page, of one of its folders, or of the page that shows one of its files."""
_TYPED = rf"(?:hf[-_]hub:)?(?P<repo>{_NAME}(?:/{_NAME})?)(?P<inside>/[^@:]*)?(?:@(?P<revision>.+))?"
"""A name as people type it. With a colon, as in `models/net.py:build`, it is a factory."""


def parse(source: str) -> WantedRepository | None:
    """What `source` names, if that can be a repository."""
    folder = os.path.expanduser(source.replace("\\", "/"))
    if os.path.isfile(folder) and Path(folder).name in ("config.json", "adapter_config.json", "modules.json"):
        folder = os.path.dirname(folder) or "."
    if os.path.isdir(folder):
        parent, part = os.path.split(os.path.normpath(folder))
        if os.path.isfile(os.path.join(parent, "model_index.json")):
            return {"repo": parent or ".", "revision": "main", "subfolder": part}
        return {"repo": os.path.normpath(folder), "revision": "main", "subfolder": ""}
    match = re.fullmatch(_PAGE, source) or re.fullmatch(_TYPED, source)
    if not match or os.path.exists(folder):
        return None
    inside = (match["inside"] or "").strip("/")
    if source.lower().endswith(".onnx") and (not inside or os.path.exists(source.partition("/")[0])):
        return None  # a mistyped path
    return {"repo": match["repo"], "revision": unquote(match["revision"] or "main"), "subfolder": unquote(inside)}


def draft(
    wanted: WantedRepository, weights: str | None, args: dict[str, object], root: Path, tell: Callable[[str], None]
) -> list[Draft]:
    """One draft, or an encoder and a decoder. `tell` is told before anything that takes long."""
    if not os.path.isdir(wanted["repo"]):
        asking.require("huggingface-hub")
    found = asking.describe({"find": wanted})["found"]
    library = found["library"]
    if weights and library != "timm":
        raise UsageError("--weights goes with file.py:factory, or a model of timm")
    if args and library == "onnx":
        raise UsageError("--arg does not go with an ONNX file")

    params: DescribeParams = {"found": found, "args": args}
    url = None
    if library == "onnx":
        asking.require("onnx-graphsurgeon")
        if urls.is_url(found["onnx"]):
            url = found["onnx"]
        else:
            params["path"] = found["onnx"]
    else:
        asking.require(library, "torch", *(["peft"] if "adapter" in found else []))
    if weights:
        params["weights"] = paths.existing(weights, Path.cwd())
    if "revision" in found["files"] and library != "timm":
        tell(f"downloading {found['files']['repo']}, to see what it takes")

    made = []
    for model in asking.describe(params, url)["models"]:
        each = drafts.of_guess(_name(found, wanted), _keys(found, model, weights, args, root), model)
        if "revision" in (named := found.get("adapter", found["files"])):
            each.owner = named["repo"].rpartition("/")[0]
        made.append(each)
    return made


def _keys(
    found: FoundRepository, model: GuessedModel, weights: str | None, args: dict[str, object], root: Path
) -> dict[str, object]:
    """The model's source, and how it is called and fed."""
    files = found["files"]
    if found["library"] == "onnx":
        keys: dict[str, object] = {"onnx": paths.relative(found["onnx"], root) or found["onnx"]}
        if found["has_processor"] and "subfolder" not in files:
            keys["preprocess"] = {"hub": _written(files, root)}
        return keys
    if found["library"] == "timm":
        if found["revision"] != "main" or "subfolder" in files:
            raise UsageError(
                "a model of timm is read from the top of its main branch: download it, and name the folder"
            )
        source = {"name": _written(files, root), **model.get("source", {})}
        if args:
            source["args"] = args
        if weights:
            source["weights"] = paths.existing(weights, root)
        image = {"image": model["image"]} if "image" in model else None
        return {"timm": source if len(source) > 1 else source["name"], "preprocess": image}

    source = {"repo": _written(files, root)}
    if found["revision"] != "main" and "revision" in files:
        source["revision"] = found["revision"]
    if "subfolder" in files:
        source["subfolder"] = files["subfolder"]
    if "adapter" in found:
        source["adapter"] = _written(found["adapter"], root)
    keys = {"huggingface": source | model.get("source", {}), "call": model.get("call")}
    if found.get("adapter_has_processor"):
        keys["preprocess"] = {"hub": source["adapter"]}
    return keys


def _written(files: HubFiles, root: Path) -> str:
    """`repo` as the spec has it."""
    is_name = "revision" in files or files.get("timm") == "listed"
    return files["repo"] if is_name else paths.existing(files["repo"], root)


def _name(found: FoundRepository, wanted: WantedRepository) -> str:
    """The repository's whole name, since the start of one is often another model's; then which part of it this is."""
    words = [Path(os.path.abspath(wanted["repo"])).name]
    inside = Path(wanted["subfolder"]).stem if wanted["subfolder"].endswith(".onnx") else wanted["subfolder"]
    if inside and (found["library"] != "onnx" or inside not in ("model", "onnx")):
        words.append(inside)
    return "-".join(words)
