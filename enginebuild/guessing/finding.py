"""Tell which library a repository is for, from the names of its files. No library but the hub's client is needed."""

import contextlib
import importlib.util
import os
import posixpath
import re
from pathlib import Path
from typing import Literal

from enginebuild.common import faults, repository, words
from enginebuild.common.contracts import FoundRepository, WantedRepository
from enginebuild.common.settings import HubFiles
from enginebuild.errors import StepError
from enginebuild.store import files as stored

_WEIGHTS = r"(?!adapter_model|training_args|rng_state|optimizer|scheduler|openvino)[^/]*\.(safetensors|bin|pth)"
"""A checkpoint's folder also has the trainer's own state, in files with the same suffixes."""
_PROCESSORS = r"(tokenizer(_config)?|(pre)?processor_config|vocab)\.(json|txt)|[^/]*\.model"
_VARIANT = r"[_.-](quantized|q?u?int[48]|quant|q[48]\w*|b?fp?16|bnb4|O[1-4])([_.-]|$)"
"""In the name of an ONNX file that is a smaller or an optimised copy of another."""


def find(wanted: WantedRepository) -> FoundRepository:
    repo = wanted["repo"]
    subfolder = wanted["subfolder"]
    if subfolder.endswith(".onnx"):
        files, names = _open(repo, wanted["revision"], "")
        return _onnx_repository(files, wanted["revision"], names, subfolder)
    try:
        files, names = _open(repo, wanted["revision"], subfolder)
    except StepError as error:
        if "/" in repo:
            raise
        return _listed_by_timm(repo, error)
    if "adapter_config.json" in names and not _has(_WEIGHTS, names):
        return _base_of(files, names)
    label = repository.label(files)
    if "model_index.json" in names:
        parts = [posixpath.dirname(name) for name in names if re.fullmatch(r"[^/]+/config\.json", name)]
        raise StepError(f"{label} is a pipeline: choose a part with --subfolder {words.joined(parts, 'or')}")
    has_weights = _has(_WEIGHTS, names) or ("modules.json" in names and _has(f".*/{_WEIGHTS}", names))
    if not has_weights and _has(r".*\.onnx", names):
        return _onnx_repository(files, wanted["revision"], names, _plain_onnx_file(label, names))
    if "config.json" not in names and "modules.json" not in names:
        raise StepError(f"{label} has no config.json and no ONNX file: it has {words.few(names, 6) or 'no files'}")
    is_offline = "revision" in files and _names_on_hub(repo, files["revision"]) is None
    if "revision" in files and not has_weights and not is_offline:
        raise StepError(f"{label} has no weights for PyTorch and no ONNX file: it has {words.few(names, 6)}")
    return {
        "library": _library(files),
        "files": files,
        "revision": wanted["revision"],
        "has_weights": has_weights,
        "has_processor": _has(rf"(0_\w+/)?({_PROCESSORS})", names) or subfolder.startswith("text_encoder"),
        "has_stages": "modules.json" in names,
        "is_offline": is_offline,
    }


def _open(repo: str, revision: str, subfolder: str) -> tuple[HubFiles, list[str]]:
    """The repository, and the names of the files under `subfolder`, from there."""
    files: HubFiles = {"repo": repo}
    if os.path.isdir(repo):
        names = _names_in(Path(repo))
    else:
        files["revision"] = repository.resolve(repo, revision, print)
        names = _names_on_hub(repo, files["revision"]) or _names_downloaded(repo, files["revision"])
        _note_revision(repo, revision, files["revision"])
    files = repository.inside(files, subfolder)
    prefix = f"{files['subfolder']}/" if "subfolder" in files else ""
    under = sorted(name.removeprefix(prefix) for name in names if name.startswith(prefix))
    if prefix and not under:
        folders = sorted({name.partition("/")[0] for name in names if "/" in name})
        raise StepError(f"{repo} has no folder {subfolder}; it has {words.few(folders, 10) or 'none'}")
    return files, under


def _names_in(folder: Path) -> list[str]:
    """Three levels are enough for any model, and a whole disk may have been named by mistake."""
    paths = (path for pattern in ("*", "*/*", "*/*/*") for path in folder.glob(pattern) if path.is_file())
    names = (path.relative_to(folder).as_posix() for path in paths)
    return [name for name in names if not name.startswith(".")]


def _names_on_hub(repo: str, commit: str) -> list[str] | None:
    """None if the hub can't be asked."""
    try:
        return repository.names_on_hub(repo, commit)
    except Exception as error:
        faults.raise_if_machine_fault(error)
        print(f"the hub can't list the files of {repo}: {error}")
        return None


def _names_downloaded(repo: str, commit: str) -> list[str]:
    names = _names_in(repository.cache_folder(repo) / "snapshots" / commit)
    if not names:
        raise StepError(f"the hub can't list the files of {repo} at {commit}, and none was downloaded earlier")
    return names


def _note_revision(repo: str, revision: str, commit: str) -> None:
    """Do as the hub's client does when it downloads from a branch, so that the first `make` may be offline."""
    if revision != commit and ".." not in revision:
        with contextlib.suppress(OSError):
            stored.write(repository.cache_folder(repo) / "refs" / revision, commit.encode())


def _has(pattern: str, names: list[str]) -> bool:
    return any(re.fullmatch(pattern, name) for name in names)


def _library(files: HubFiles) -> Literal["transformers", "timm", "diffusers"]:
    config = repository.read_json(files, "config.json")
    if "model_type" not in config and "architecture" in config:
        return "timm"
    if "model_type" not in config and "_class_name" in config:
        return "diffusers"
    return "transformers"


def _listed_by_timm(name: str, not_on_hub: StepError) -> FoundRepository:
    if not importlib.util.find_spec("timm"):
        raise StepError(f'{not_on_hub}. For a model of timm: pip install "enginebuild[timm]"')
    import timm

    if "." not in name and not timm.is_model(name):
        raise not_on_hub
    files: HubFiles = {"repo": name, "timm": "listed"}
    return {"library": "timm", "files": files, "revision": "main", "has_weights": True, "has_processor": True}


def _base_of(adapter: HubFiles, names: list[str]) -> FoundRepository:
    """The model that a PEFT adapter was trained on."""
    label = repository.label(adapter)
    if "subfolder" in adapter and "revision" in adapter:
        raise StepError(f"{label} is an adapter in a subfolder: download that folder, and start from it")
    if "subfolder" in adapter:
        adapter = {"repo": label}
    config = repository.read_json(adapter, "adapter_config.json")
    base = config.get("base_model_name_or_path")
    if not base:
        raise StepError(f"{label} is a PEFT adapter, and adapter_config.json has no `base_model_name_or_path`: set it")
    beside = os.path.normpath(os.path.join(label, "..", base))
    if "revision" not in adapter and not os.path.isdir(base) and os.path.isdir(beside):
        base = beside
    try:
        found = find({"repo": base, "revision": config.get("revision") or "main", "subfolder": ""})
    except StepError as error:
        raise StepError(f"{label} is a PEFT adapter, and its base can't be found: {error}") from None
    if found["library"] != "transformers" or "adapter" in found:
        raise StepError(f"{label} is a PEFT adapter, and its base {base} is no whole model of transformers")
    return {**found, "adapter": adapter, "adapter_has_processor": _has(_PROCESSORS, names)}


def _plain_onnx_file(label: str, names: list[str]) -> str:
    """The one ONNX file that is not a quantised copy."""
    every = [name for name in names if name.endswith(".onnx")]
    plain = [name for name in every if not re.search(_VARIANT, Path(name).stem)] or every
    if len(plain) > 1:
        raise StepError(f"{label} has several ONNX files ({words.few(plain, 8)}): name one, as in {label}/{plain[0]}")
    return plain[0]


def _onnx_repository(files: HubFiles, revision: str, names: list[str], name: str) -> FoundRepository:
    if name not in names:
        others = [each for each in names if each.endswith(".onnx")]
        raise StepError(f"{files['repo']} has no file {name}; its ONNX files are {words.few(others, 8) or 'none'}")
    location = repository.label(files, name)
    if "revision" in files:
        import huggingface_hub

        location = huggingface_hub.hf_hub_url(files["repo"], name, subfolder=files.get("subfolder"), revision=revision)
    return {
        "library": "onnx",
        "files": files,
        "revision": revision,
        "has_weights": True,
        "has_processor": _has(_PROCESSORS, names),
        "onnx": location,
    }
