"""`timm: ...`: a model of timm's own list, or a repository or a folder that timm saved."""

from __future__ import annotations

import difflib
from typing import TYPE_CHECKING, Any

import timm

from enginebuild.common import repository
from enginebuild.common.contracts import TorchModel
from enginebuild.common.settings import HubFiles
from enginebuild.core.job import Job
from enginebuild.errors import StepError
from enginebuild.pytorch import checkpoint, state_dicts
from enginebuild.pytorch.sources import Loaded, source_file, untraced

if TYPE_CHECKING:
    from typing_extensions import NotRequired


class Description(TorchModel):
    """It has `name` or `files`. With both, `files` is where the fetch step found that name's weights."""

    name: NotRequired[str]
    """A name in timm's own list."""
    files: NotRequired[HubFiles]
    args: NotRequired[dict[str, Any]]
    """More arguments for create_model."""
    weights: NotRequired[str | None]
    """The path of a checkpoint, or None if it was fetched. Without the key, the model has its published weights."""


def load(description: Description, job: Job[object]) -> Loaded:
    args = {"pretrained": "weights" not in description, **description.get("args", {})}
    if "name" not in description:
        name = _name_of(description["files"])
    else:
        name = description["name"]
        published = listed(name)
        if "files" in description:
            args["pretrained_cfg_overlay"] = _pinned(published, description["files"], args)
    try:
        module = timm.create_model(name, **args)
    except TypeError as error:
        raise StepError(f"timm can't make {name} with these `args`: {error}") from error
    if "weights" in description:
        path, label = source_file(description["weights"], job)
        job.phase(f"loading {label}")
        content = checkpoint.read(untraced(path, job), label, allow_pickle=False)
        return Loaded(module, transcript=state_dicts.load_into(module, content, label, key=None))
    if args["pretrained"] and args.get("num_classes", 0) not in (0, module.pretrained_cfg.get("num_classes")):
        job.warn("`num_classes` is not that of the published weights, so the head is random: add `weights`")
    return Loaded(module)


def listed(name: str) -> Any:
    """What timm's own list says of a name: its PretrainedCfg, or None for a model that has no published weights."""
    architecture, _, tag = name.partition(".")
    names = timm.list_pretrained() if tag else timm.list_models()
    try:
        if timm.is_model(architecture):
            return timm.models.get_pretrained_cfg(name)
    except RuntimeError:  # it has no such tag
        pass
    close = difflib.get_close_matches(name, names, n=1)
    hint = f"did you mean {close[0]}?" if close else "`timm.list_pretrained()` has the names"
    raise StepError(f"{name} is no folder here, and timm {timm.__version__} has no such model; {hint}")


def hub_repo(name: str) -> str:
    """The repository on the hub that has the weights of a name in timm's list."""
    published = listed(name)
    if published and published.hf_hub_id:
        return str(published.hf_hub_id)
    if published and published.url:
        raise StepError(f"the weights of {name} are not on the hub: set `weights: {published.url}`")
    raise StepError(f"timm has no weights for {name}: set `weights`, or `args: {{pretrained: false}}` for random ones")


def _name_of(files: HubFiles) -> str:
    """A repository, as create_model names it."""
    if "architecture" not in repository.read_json(files, "config.json"):
        raise StepError(f"{files['repo']} has no config.json that timm saved: try `huggingface` as the source")
    return f"hf-hub:{files['repo']}@{files['revision']}" if "revision" in files else f"local-dir:{files['repo']}"


def _pinned(published: Any, files: HubFiles, args: dict[str, Any]) -> dict[str, object]:
    """The settings that have timm download from one commit. Naming any source would reset `custom_load`."""
    if published.hf_hub_id != files["repo"]:
        moved = f"this timm takes the weights from {published.hf_hub_id}, and {files['repo']} is pinned"
        raise StepError(f"{moved}: run `enginebuild lock --update`, or add the old weights' tag to the name")
    source = {"hf_hub_id": f"{files['repo']}@{files['revision']}", "custom_load": published.custom_load}
    return {**source, **args.get("pretrained_cfg_overlay", {})}
