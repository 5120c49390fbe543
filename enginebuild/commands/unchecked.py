"""Warn of locked artifacts that were never compared with their source model, or refuse them: `--require-checked`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from enginebuild.errors import Error
from enginebuild.outputs import artifact, judge

if TYPE_CHECKING:
    from enginebuild.commands.session import Session
    from enginebuild.outputs.formats import ArtifactEntry


def warn_or_fail(session: Session, entries: Iterable[ArtifactEntry]) -> None:
    """Raises Error under `--require-checked`."""
    found = artifact.never_checked(entries)
    if found and session.options.require_checked:
        raise Error(complaint(found, is_required=True))
    if found:
        session.listener.warn(complaint(found, is_required=False))


def complaint(reasons: Mapping[str, str], is_required: bool) -> str:
    """`reasons` says, by path, why each artifact is unchecked."""
    listed = judge.describe({path: [judge.Cause("record", reason)] for path, reason in reasons.items()})
    ending = ", and --require-checked was given" if is_required else " (--require-checked refuses them)"
    return f"these were never checked against their source model{ending}:\n{listed}"
