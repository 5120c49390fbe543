"""`init --add`: put more models into a spec. Text is only inserted, so its comments and its layout stay as they are."""

import shutil
from pathlib import Path

import yaml

from enginebuild import spec
from enginebuild.commands.init import template
from enginebuild.commands.init.template import Draft
from enginebuild.errors import UsageError
from enginebuild.spec import reader
from enginebuild.spec.documents import Documents
from enginebuild.spec.problems import Problems
from enginebuild.store import files

_CHANGE_THE_RESULT = ("wrap", "call", "outputs", "graph", "preprocess", "samples", "calibration", "compare")
"""Keys of `defaults` that were written for other models, and may not suit a new one."""


def model_names(path: Path) -> list[str]:
    """Those of the spec and of the files that it includes. Raises UsageError for a mistake in any."""
    return list(_documents(path).models)


def add(path: Path, drafts: list[Draft]) -> None:
    """Raises UsageError, and leaves the file as it was, if the spec would not be valid."""
    _apply_defaults(_documents(path), drafts)
    before = path.read_bytes()
    encoding = reader.encoding(before).removesuffix("-sig")  # a byte order mark then stays, as a character
    text = _with_models(before.decode(encoding), drafts, path)
    _replace(path, text.encode(encoding))
    try:
        models = spec.load(path).models
        if any(draft.name not in models for draft in drafts):
            raise UsageError("`models` is not laid out as a plain block")
    except UsageError as error:
        _replace(path, before)
        raise _by_hand(path, drafts, f"with the new model, it would not be valid:\n{error}") from None


def _documents(path: Path) -> Documents:
    problems = Problems(path.parent)
    documents = Documents(path, problems)
    problems.raise_any()
    return documents


def _apply_defaults(documents: Documents, drafts: list[Draft]) -> None:
    """Leave the precisions to a spec that chooses them for all models, and tell of other keys that are inherited."""
    defaults = documents.main.section.defaults.model_fields_set
    is_shared = "precisions" in defaults or any(target.sets("precisions") for target in documents.targets.values())
    for draft in drafts:
        if is_shared:
            draft.inherits_precisions = draft.precisions is None
        own = [key for key, value in draft.keys.items() if value] + (["outputs"] if draft.picks_outputs else [])
        if inherited := [f"`{key}`" for key in _CHANGE_THE_RESULT if key in defaults and key not in own]:
            draft.notes.append(
                f"{draft.name} inherits {', '.join(inherited)} from `defaults`: check that this suits it"
            )


def _with_models(text: str, drafts: list[Draft], path: Path) -> str:
    """`text`, with the drafts after its last model."""
    root = yaml.compose(text, yaml.SafeLoader)
    if not isinstance(root, yaml.MappingNode) or root.flow_style:
        raise _by_hand(path, drafts, "it is not written as a block of keys")
    entries = root.value
    margin = entries[0][0].start_mark.column
    key, models = next(((key, value) for key, value in entries if key.value == "models"), (None, None))
    has_models = isinstance(models, yaml.MappingNode) and bool(models.value)
    if models and has_models and models.flow_style:
        raise _by_hand(path, drafts, "it has `models` in braces")

    step = models.value[0][0].start_mark.column - margin if models and has_models else 2
    block = template.models_text(drafts, margin, step)
    if models is None:
        block = f"{' ' * margin}models:\n{block}"
        at = _end_of_block(text, root.end_mark.index, margin)
    elif has_models:
        block = f"\n{block}"
        at = _end_of_block(text, models.end_mark.index, margin)
    else:
        if models.start_mark.index < models.end_mark.index:  # `{}` or `null`
            text = text[: models.start_mark.index].rstrip(" ") + text[models.end_mark.index :]
        at = text.find("\n", key.end_mark.index if key else 0) + 1 or len(text)
    if at and text[at - 1] != "\n":
        block = f"\n{block}"
    if "\r\n" in text:
        block = block.replace("\n", "\r\n")
    return text[:at] + block + text[at:]


def _end_of_block(text: str, next_token: int, margin: int) -> int:
    """Where a block's last line ends. Blank lines and unindented comments after it belong to what follows."""
    lines = text[:next_token].splitlines(keepends=True)
    while lines and (not lines[-1].strip() or lines[-1][: margin + 1].lstrip().startswith("#")):
        lines.pop()
    return sum(map(len, lines))


def _replace(path: Path, data: bytes) -> None:
    """In one step, so that a crash can't leave half a spec. A link stays a link, and the file keeps its mode."""
    real = path.resolve()
    partial = real.with_name(f".{real.name}.new")
    try:
        files.write(partial, data)
        shutil.copymode(real, partial)
        partial.replace(real)
    finally:
        partial.unlink(missing_ok=True)


def _by_hand(path: Path, drafts: list[Draft], cause: str) -> UsageError:
    block = template.models_text(drafts).rstrip()
    return UsageError(f"{path.name} is left as it was, as {cause}\nThis is what belongs under `models`:\n{block}")
