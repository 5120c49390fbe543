"""Plain output. Names and log text come from models, so control characters never reach the terminal."""

import json
import re
import sys
from collections.abc import Sequence
from typing import Any


def printable(text: str) -> str:
    return re.sub(r"\x1b\[[0-9;]*m|\r(?=\n)|([\x00-\x08\x0b-\x1f\x7f-\x9f])", _escaped, text)


def _escaped(match: re.Match[str]) -> str:
    return f"\\x{ord(match[1]):02x}" if match[1] else ""


def say(text: str, error: bool = False) -> None:
    print(printable(text), file=sys.stderr if error else sys.stdout, flush=True)


def warn(text: str) -> None:
    say(f"warning: {text}", error=True)


def print_json(document: Any) -> None:
    print(json.dumps(document))


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(len(row[column]) for row in (header, *rows)) for column in range(len(header))]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024 or unit == "GiB":
            break
        count /= 1024
    return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"


def some(items: Sequence[str], most: int = 3) -> str:
    return "; ".join(items[:most]) + (f"; and {len(items) - most} more" if len(items) > most else "")
