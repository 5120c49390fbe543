"""Tell what the user wants to start from, draft its models, and write them to a new spec or add them to one."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from enginebuild import spec
from enginebuild.commands.init import adding, drafts, naming, repositories, template
from enginebuild.commands.init.template import Draft
from enginebuild.common import urls
from enginebuild.errors import UsageError

SOURCE_KINDS = "a model's name, such as microsoft/resnet-50, or its folder; an ONNX file or its URL; or file.py:factory"


@dataclass(frozen=True)
class Request:
    """What `init` was asked for. It must have either `source` or `trtexec`."""

    file: str | None
    """The spec to write. The default is engines.yaml."""
    name: str | None
    """What to call the model. The default comes from its source."""
    source: str | None
    """One of SOURCE_KINDS."""
    trtexec: str | None
    """A whole trtexec command line."""
    weights: str | None
    """For a factory, its checkpoint. `key` and `args` are for a factory too, and are as under `torch` in a spec."""
    key: str | None
    args: dict[str, object]
    subfolder: str | None
    """Where in a repository the model is."""
    add: bool
    """Whether to add to the spec, if there is one."""


class Written(NamedTuple):
    """What `init` did."""

    path: Path
    is_new: bool
    names: list[str]
    notes: list[str]
    """What the user should know or do."""


def write_spec(request: Request, tell: Callable[[str], None]) -> Written:
    """`tell` is told before anything that takes long."""
    existing = _existing_spec(request)
    path = existing or Path(request.file or spec.NAMES[0])
    root = path.absolute().parent
    taken = adding.model_names(spec.find(existing)) if existing else []
    if request.trtexec and not request.source:
        drafted = [drafts.of_trtexec(request.trtexec, root)]
    elif request.source and not request.trtexec:
        drafted = _draft_source(request.source.strip(), request, root, tell)
    else:
        raise UsageError(f"give one thing to start from: {SOURCE_KINDS}; or --from-trtexec")
    naming.settle(drafted, request.name, taken)
    if existing:
        adding.add(spec.find(existing), drafted)
    else:
        is_second_spec = any((root / name).exists() for name in spec.NAMES)
        output_folder = f"build-{path.stem}" if is_second_spec else "build"
        root.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(template.spec_text(drafted, output_folder))
    notes = [note for draft in drafted for note in draft.notes]
    return Written(path, not existing, [draft.name for draft in drafted], notes)


def _existing_spec(request: Request) -> Path | None:
    """The spec to add to. None if a new one is to be written."""
    names = (request.file,) if request.file else spec.NAMES
    found = next((name for name in names if os.path.lexists(name)), None)
    if found is None:
        return None
    if not request.add:
        raise UsageError(f"{found} exists, and is never overwritten: add to it with --add, or name another with -f")
    return Path(found, spec.find(found).name) if os.path.isdir(found) else Path(found)


def _draft_source(source: str, request: Request, root: Path, tell: Callable[[str], None]) -> list[Draft]:
    if source.endswith((".py", ".pt", ".pth", ".ckpt", ".safetensors")) and not os.path.isdir(source):
        raise UsageError("name the function that makes the model, and its checkpoint: file.py:name --weights FILE")
    if request.key and not request.weights:
        raise UsageError("--key picks from a checkpoint: add --weights")
    wanted = repositories.parse(source)
    if wanted and not request.key:
        if request.subfolder:
            wanted["subfolder"] = request.subfolder.replace("\\", "/").strip("/")
        return repositories.draft(wanted, request.weights, request.args, root, tell)
    if request.subfolder:
        raise UsageError("--subfolder goes with a model's name or folder")
    is_file = os.path.isfile(source) or urls.is_url(source)
    before_colon = source.rpartition(":")[0]
    if not is_file and re.fullmatch(r".+\.py|\w\w+(\.\w+)*", before_colon):
        return [drafts.of_factory(source, request.weights, request.key, request.args, root)]
    if request.weights or request.args:
        raise UsageError("--weights, --key and --arg go with file.py:factory")
    return [drafts.of_onnx(source, root)]
