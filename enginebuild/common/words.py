"""Format counts and lists for messages."""

from collections.abc import Sequence


def counted(count: int, noun: str) -> str:
    """`1 engine`, `2 engines`."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def few(names: Sequence[str], most: int = 3) -> str:
    """`a, b, c and 2 more`."""
    shown = ", ".join(names[:most])
    if len(names) > most:
        return f"{shown} and {len(names) - most} more"
    return shown


def lines(items: Sequence[str], most: int, indent: str = "") -> str:
    """One item a line. After `most` items, a last line counts the rest."""
    shown = list(items[:most])
    if len(items) > most:
        shown.append(f"and {len(items) - most} more")
    return "\n".join(indent + line for line in shown)


def joined(names: Sequence[str], conjunction: str) -> str:
    """`a, b or c`, where `conjunction` is "or"."""
    if len(names) < 2:
        return "".join(names)
    return f"{', '.join(names[:-1])} {conjunction} {names[-1]}"


def size(count: float) -> str:
    """A number of bytes, such as `1.5 MiB`."""
    if count < 1024:
        return f"{count:.0f} B"
    for unit in ("KiB", "MiB"):
        count /= 1024
        if count < 1024:
            return f"{count:.1f} {unit}"
    return f"{count / 1024:.1f} GiB"
