"""Name the models that `init` writes. A name is never cut short, as the start of one is often another model's."""

import hashlib
import itertools
import re
from collections.abc import Collection

from enginebuild.commands.init.template import Draft
from enginebuild.errors import UsageError

_LONGEST = 72
"""A spec allows 80 characters, of which `-encoder` takes eight."""
_DIGEST_LENGTH = 6
_RESERVED = r"con|prn|aux|nul|com\d|lpt\d|triton|x-.*"
"""Windows allows no folder of the first few names, Triton's repository has the next, and `x-` is for anchors."""


def settle(drafts: list[Draft], chosen: str | None, existing: Collection[str]) -> None:
    """Name the parts of one model alike: as the user chose, or else after its source. `existing` are in the spec."""
    taken = {name.lower() for name in existing}
    first = drafts[0]
    if chosen:
        choices = iter([chosen])
    else:
        with_owner = [f"{first.owner}-{first.name}"] if first.owner else []
        numbered = (f"{first.name}-{number}" for number in itertools.count(2))
        choices = itertools.chain([first.name], with_owner, numbered)
    for choice in choices:
        stem = _valid(choice)
        names = [f"{stem}-{draft.part}" if draft.part else stem for draft in drafts]
        if taken.isdisjoint(names):
            break
    else:
        raise UsageError(f"the spec already has a model {min(taken.intersection(names))}: choose another --name")
    if not chosen and stem != _valid(first.name):
        first.notes.append(f"the spec already has a model of its usual name, so this one is {stem}")
    for draft, name in zip(drafts, names, strict=True):
        draft.name = name


def _valid(text: str) -> str:
    """`text` as a name that a spec accepts. One that is too long ends in a digest of the whole."""
    name = re.sub(r"[^A-Za-z0-9_-]+", "-", text).strip("-").lower() or "model"
    if re.fullmatch(_RESERVED, name):
        name = name.replace("-", "_", 1) if name.startswith("x-") else f"{name}-model"
    if len(name) <= _LONGEST:
        return name
    digest = hashlib.sha256(name.encode()).hexdigest()[:_DIGEST_LENGTH]
    return f"{name[: _LONGEST - _DIGEST_LENGTH - 1]}-{digest}"
