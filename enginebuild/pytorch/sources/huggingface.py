"""`huggingface: ...`: a model from the hub or from a folder, loaded by its class's from_pretrained."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any, Literal, TypedDict

import torch

from enginebuild.common import repository
from enginebuild.common.contracts import TorchModel
from enginebuild.common.settings import HubFiles
from enginebuild.core.job import Job
from enginebuild.errors import StepError
from enginebuild.pytorch.sources import Loaded, adapters
from enginebuild.pytorch.sources.tasks import classifying, embedding

if TYPE_CHECKING:
    from typing_extensions import NotRequired

# `class` is a keyword, so that key needs this syntax.
_ClassKey = TypedDict("_ClassKey", {"class": str}, total=False)


class Description(TorchModel, _ClassKey):
    """Beside these keys it may have `class`: a name in transformers, or a dotted one. The default is AutoModel."""

    repo: str
    """A name on the hub, or a folder."""
    revision: str | None
    """The commit that the fetch step resolved. None for a folder."""
    subfolder: NotRequired[str]
    args: NotRequired[dict[str, Any]]
    """More arguments for from_pretrained."""
    task: NotRequired[Literal["embedding", "encoder", "decoder"]]
    adapter: NotRequired[HubFiles]


def load(description: Description, job: Job[object]) -> Loaded:
    files: HubFiles = {"repo": description["repo"]}
    if description["revision"]:
        files["revision"] = description["revision"]
    files = repository.inside(files, description.get("subfolder", ""))
    task = description.get("task")
    adapter = description.get("adapter")
    module, missing = _from_pretrained(
        description, embedding.transformer_files(files) if task == "embedding" else files
    )
    for name, weight in module.named_parameters():
        if name in missing:
            weight.data.fill_(float("nan"))
    if adapter:
        module = adapters.merge(module, adapter)
    untrained = [name for name, weight in module.named_parameters() if name in missing and weight.isnan().any()]
    if task == "embedding":
        module = embedding.Embedder(module, adapter if adapter and embedding.stages(adapter) else files)
    elif task:
        from enginebuild.pytorch.sources.tasks import generation  # it imports transformers, which diffusers may lack

        wanted = description["outputs"]
        with_cross = any(name.startswith("cross") for name in wanted) if wanted else module.can_generate()
        module = generation.Encoder(module, with_cross) if task == "encoder" else generation.Decoder(module)
    elif classifying.suits(module, description):
        module = classifying.EndOfTextClassifier(module)
    return Loaded(module, untrained=sorted(untrained))


def _from_pretrained(description: Description, files: HubFiles) -> tuple[Any, set[str]]:
    """The model as its class loads it, and the names of the weights that the checkpoint lacks."""
    loader = model_class(description.get("class") or _default_class(description, files))
    args = _arguments(files) | description.get("args", {})
    try:
        module, info = loader.from_pretrained(files["repo"], **{"local_files_only": True, **args})
    except Exception as error:
        if "revision" not in files:  # a folder, so there is nothing to download
            _refuse_adapter(files)
            raise
        print(f"not all of it has been downloaded: {error}")
        try:
            module, info = _download(loader, files["repo"], args)
        except (OSError, ValueError):
            _refuse_adapter(files)
            raise
    if "dtype" not in args and "torch_dtype" not in args:
        module.float()
    return module, set(info["missing_keys"])


def _default_class(description: Description, files: HubFiles) -> str:
    """AutoModel, unless that can't be right: for a part of a diffusers pipeline, or where a head must generate."""
    task = description.get("task")
    if task not in ("encoder", "decoder") and "subfolder" not in files:
        return "AutoModel"
    config = repository.read_json(files, "config.json")
    if "_class_name" in config and "model_type" not in config:
        return f"diffusers.{config['_class_name']}"
    if task not in ("encoder", "decoder"):
        return "AutoModel"
    import transformers

    for name in config.get("architectures") or ():
        if hasattr(transformers, name) and getattr(transformers, name).can_generate():
            return str(name)
    return "AutoModelForSeq2SeqLM" if config.get("is_encoder_decoder") else "AutoModelForCausalLM"


def _refuse_adapter(files: HubFiles) -> None:
    try:
        base = repository.read_json(files, adapters.CONFIG).get("base_model_name_or_path")
    except StepError:
        return  # the error of from_pretrained says more
    if base:
        adapter = repository.label(files)
        raise StepError(f"{adapter} is a PEFT adapter: write `huggingface: {{repo: {base}, adapter: {adapter}}}`")


def model_class(dotted_name: str) -> Any:
    package, _, name = dotted_name.rpartition(".")
    package = package or "transformers"
    try:
        found = getattr(importlib.import_module(package), name, None)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise StepError(f"{package} is not installed, and the class {dotted_name} needs it") from None
    if not hasattr(found, "from_pretrained"):
        raise StepError(f"{package} has no class {name} with from_pretrained: correct `class`")
    return found


def _arguments(files: HubFiles) -> dict[str, Any]:
    """Our own keyword arguments for from_pretrained."""
    args: dict[str, Any] = {"output_loading_info": True}
    if "revision" in files:
        args["revision"] = files["revision"]
    if "subfolder" in files:
        args["subfolder"] = files["subfolder"]
    return args


def _download(loader: Any, repo: str, args: dict[str, Any]) -> tuple[torch.nn.Module, dict[str, Any]]:
    """The module, and from_pretrained's account of the keys that it loaded."""
    try:
        module, info = loader.from_pretrained(repo, **args)
    except OSError as error:
        if "does not appear to have a file named" not in str(error):
            raise
        advice = f"If it has only ONNX files, or is an adapter, `enginebuild init {repo}` writes the source for it."
        raise StepError(f"{error}\n{advice}") from error
    return module, info
