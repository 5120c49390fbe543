"""Plain output. Names and log text come from models, so control characters never reach the terminal."""

import json
import re
import sys
from collections.abc import Sequence

from enginebuild.common.words import size as size

_DROPPED = r"\x1b\[[0-9;]*m|\r(?=\n)"
"""Colour codes, and the first half of a Windows line ending."""
_CONTROL = r"[\x00-\x08\x0b-\x1f\x7f-\x9f]"
"""Every control character but tab and newline."""


def printable(text: str) -> str:
    """`text` without colour codes, and with other control characters spelt out."""
    if text.replace("\n", "").isprintable():  # as it mostly is, which saves compiling the pattern
        return text
    return re.sub(f"{_DROPPED}|({_CONTROL})", _spelt_out, text)


def _spelt_out(match: re.Match[str]) -> str:
    control = match[1]
    return f"\\x{ord(control):02x}" if control else ""


def say(text: str, error: bool = False) -> None:
    """Print on stdout, or with `error` on stderr. Under --json, all prose goes to stderr."""
    print(printable(text), file=sys.stderr if error else sys.stdout, flush=True)


def warn(text: str) -> None:
    say(f"warning: {text}", error=True)


def print_json(document: object) -> None:
    print(json.dumps(document))


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Columns that are aligned on the left."""
    all_rows = [header, *rows]
    widths = [max(len(row[column]) for row in all_rows) for column in range(len(header))]
    lines = []
    for row in all_rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def some(items: Sequence[str], most: int = 3) -> str:
    """`a; b; c; and 2 more`, for items that may hold commas."""
    shown = "; ".join(items[:most])
    if len(items) > most:
        return f"{shown}; and {len(items) - most} more"
    return shown
