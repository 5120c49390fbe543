"""Choose the class that loads a repository of transformers, and load the model as `make` will."""

from dataclasses import dataclass, field
from typing import Any, cast

import transformers

from enginebuild.common import faults, repository
from enginebuild.common.contracts import DescribeParams, FoundRepository
from enginebuild.common.settings import HubFiles
from enginebuild.core.job import Job
from enginebuild.errors import StepError
from enginebuild.guessing.trial import bare_description
from enginebuild.pytorch import checkpoint, loading, modules
from enginebuild.pytorch.sources import Loaded, adapters, huggingface
from enginebuild.pytorch.sources.tasks import embedding

_PEFT_TASKS = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
_CLASSIFIERS = ("classifier", "classifier.out_proj", "score")
"""The layers that have a row of weights for each label."""


@dataclass
class Head:
    """A loaded model, and the keys under `huggingface` that load it."""

    model: Any
    source: dict[str, object]
    processor: HubFiles
    untrained: list[str]
    notes: list[str] = field(default_factory=list)


def load(found: FoundRepository, job: Job[DescribeParams]) -> Head:
    adapter = found.get("adapter")
    args = dict(job.params.get("args", {}))
    notes: list[str] = []
    files = found["files"]
    stages = embedding.stages(adapter) if adapter else []
    if found.get("has_stages"):
        stages = stages or embedding.stages(files)
        files = embedding.transformer_files(files)
    elif found.get("is_offline"):
        notes.append("the hub can't be asked: if this is a model of sentence-transformers, run init again online")
    class_name = _class_of_adapter(adapter) if adapter else None
    source: dict[str, object] = {"class": class_name or _class_in_config(files, args, notes)}
    if adapter and class_name and "Classification" in class_name:
        args = _labels_of(adapter) | args
    if len(stages) > 1:  # a cross-encoder has only the first
        source["task"] = "embedding"
    if args:
        source["args"] = args
    if found["has_weights"]:
        loaded = load_source(found, source, job)
    else:
        loaded = Loaded(_with_random_weights(str(source["class"]), files, args))
        notes.append(f"{repository.label(files)} has no weights yet, and `make` will need them")
    processor = adapter if adapter and found.get("adapter_has_processor") else files
    return Head(loaded.module, source, processor, loaded.untrained, notes)


def load_source(found: FoundRepository, source: dict[str, object], job: Job[DescribeParams]) -> Loaded:
    """`source` has the keys under `huggingface` that `found` does not give."""
    description = cast("huggingface.Description", {**bare_description(), "revision": None, **found["files"], **source})
    if "adapter" in found:
        description["adapter"] = found["adapter"]
    try:
        return loading.load(description, job)
    except StepError:
        raise
    except Exception as error:
        faults.raise_if_machine_fault(error)
        label = repository.label(found["files"])
        raise StepError(f"{source['class']} can't load {label}: {repository.first_line(error)}") from error


def _class_in_config(files: HubFiles, args: dict[str, object], notes: list[str]) -> str:
    config = repository.read_json(files, "config.json")
    label = repository.label(files)
    saved_as = next(iter(config.get("architectures") or ()), "")
    own_code = [auto for auto, target in config.get("auto_map", {}).items() if str(target).endswith(f".{saved_as}")]
    if own_code and args.get("trust_remote_code"):
        return str(own_code[0])
    is_known = config.get("model_type") in transformers.CONFIG_MAPPING
    if is_known and hasattr(transformers, saved_as):
        return saved_as
    if "auto_map" in config and not args.get("trust_remote_code"):
        raise StepError(f"{label} runs code of its own: if you trust it, add --arg trust_remote_code=true")
    if not is_known and "auto_map" not in config:
        kind = config.get("model_type")
        raise StepError(f"transformers {transformers.__version__} does not know the `model_type` of {label}: {kind}")
    if "LMHead" in saved_as:  # an old name, such as T5WithLMHeadModel
        return "AutoModelForSeq2SeqLM" if config.get("is_encoder_decoder") else "AutoModelForCausalLM"
    cause = f"transformers has no class {saved_as}" if saved_as else "its config.json names no class"
    notes.append(f"{cause}, so the model has no head: set `class` for one")
    return "AutoModel"


def _class_of_adapter(adapter: HubFiles) -> str | None:
    config = repository.read_json(adapter, adapters.CONFIG)
    trained_on = (config.get("auto_mapping") or {}).get("base_model_class", "")
    return trained_on if hasattr(transformers, trained_on) else _PEFT_TASKS.get(config.get("task_type"))


def _labels_of(adapter: HubFiles) -> dict[str, object]:
    """An adapter may bring a classifier, and only the shape of that tells how many labels there are."""
    path = adapters.weights_file(adapter)
    for name, weight in checkpoint.read(path, repository.label(adapter, path.name), allow_pickle=False).items():
        if name.endswith(tuple(f".{layer}.weight" for layer in _CLASSIFIERS)):
            return {"num_labels": len(weight)}
    return {}


def _with_random_weights(class_name: str, files: HubFiles, args: dict[str, object]) -> Any:
    config = transformers.AutoConfig.from_pretrained(str(repository.path(files, "config.json")), **args)
    loader = huggingface.model_class(class_name)
    model = loader.from_config(config) if hasattr(loader, "from_config") else loader(config)
    modules.set_for_inference(model)
    return model.float()
