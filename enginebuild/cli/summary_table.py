"""The table of artifacts that `make` and `status` print.

A figure with its name, its bound and its samples is too wide for a column, so it has a line under its artifact.
"""

from __future__ import annotations

import re
import textwrap
from typing import TYPE_CHECKING, NamedTuple

from enginebuild.cli import text
from enginebuild.common import gpu
from enginebuild.outputs import figures, speed

if TYPE_CHECKING:
    from enginebuild.commands.status import Standing
    from enginebuild.outputs.formats import ManifestEntry

_COLUMNS = ["artifact", "status", "size", "note"]


class Row(NamedTuple):
    """One artifact, under _COLUMNS."""

    path: str
    status: str
    size: str
    note: str


def render(artifacts: list[Standing]) -> str:
    header, *rows = text.table(_COLUMNS, [row(standing) for standing in artifacts]).split("\n")
    wordings = figures.describe_once({standing.path: standing.entry for standing in artifacts if standing.entry})
    lines = [header]
    for standing, line in zip(artifacts, rows, strict=True):
        lines.append(line)
        if standing.path in wordings:
            lines.append(f"  {wordings[standing.path].headline}")
    return "\n".join(lines)


def tried(entry: ManifestEntry) -> str:
    """The variants that were tried for an engine of `best`, and what became of each."""
    table = text.table(speed.TRIED_COLUMNS, [speed.tried_row(each) for each in entry["tried"]])
    return f"{speed.tried_heading(entry)}:\n{textwrap.indent(table, '  ')}"


def row(standing: Standing) -> Row:
    entry = standing.entry
    path = standing.path.replace("\n", "\\n")
    note = text.some(standing.reasons, 2)
    if not entry:
        return Row(path, standing.status, size="", note=_first_line(note))
    return Row(path, standing.status, text.size(entry["size"]), _first_line(note or where_measured(entry)))


def where_measured(entry: ManifestEntry) -> str:
    """Where the artifact itself was run. For an engine that was not, the reason."""
    if entry["kind"] == "onnx":
        return "checked on the CPU" if entry["check"]["status"] == "passed" else ""
    if entry["verified"]:
        return f"verified on {gpu.name_in(entry['verification']['gpu'])}"
    return f"not verified: {entry['verification']['reason']}"


def _first_line(note: str) -> str:
    """A line that ends in a colon says nothing alone, so the next is joined to it."""
    return re.sub(r":\n\s*", ": ", note).partition("\n")[0]
