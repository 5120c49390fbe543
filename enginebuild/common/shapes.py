"""Dimensions: a number, a name such as `batch`, or a linear expression such as `32*h` or `past+new`.

A profile gives each name a min, an opt and a max. Those three sets of sizes are the profile's corners.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache

Dim = int | str
Profile = Mapping[str, Sequence[int]]
"""The min, opt and max of each name."""

_MIN = 0
_OPT = 1
_MAX = 2

_NAME = r"[A-Za-z_]\w*"
_TERM = rf"([+-])(?:(?:(\d+)\*)?({_NAME})(?:\*(\d+))?|(\d+))"
"""A sign, and then `h`, `32*h`, `h*32` or `32`."""


@cache
def terms(dim: Dim) -> tuple[tuple[str, int], ...]:
    """Each name in `dim` with its factor; the name "" holds the constant. Raises ValueError if `dim` is not linear."""
    if isinstance(dim, int):
        return (("", dim),)
    if dim.isascii() and dim.isidentifier():  # as most are, which saves compiling the patterns
        return ((dim, 1),)
    text = re.sub(r"\s*([-+*])\s*", r"\1", dim.strip())
    if not text.startswith("-"):
        text = f"+{text}"
    factors: dict[str, int] = {}
    position = 0
    while position < len(text):
        match = re.compile(_TERM).match(text, position)
        if not match:
            raise ValueError(f"{dim!r} is not a number, a name or a linear expression such as 32*h or past+new")
        sign, before, name, after, constant = match.groups(default="")
        factor = int(before or 1) * int(after or 1) * int(constant or 1)
        if sign == "-":
            factor = -factor
        factors[name] = factors.get(name, 0) + factor
        position = match.end()
    return tuple(factors.items())


def names(dims: Iterable[Dim]) -> list[str]:
    """The names in `dims`, in order of first use."""
    return list(dict.fromkeys(name for dim in dims for name, _ in terms(dim) if name))


def substitute(dim: Dim, sizes: Mapping[str, int]) -> Dim:
    """`dim` in its one canonical spelling, with the names in `sizes` replaced by their numbers."""
    constant = 0
    text = ""
    for name, factor in sorted(terms(dim)):
        if not name:
            constant += factor
        elif name in sizes:
            constant += factor * sizes[name]
        elif factor == 1:
            text += f"+{name}"
        elif factor == -1:
            text += f"-{name}"
        elif factor != 0:
            text += f"{factor:+d}*{name}"
    if not text:
        return constant
    if constant:
        text += f"{constant:+d}"
    return text.removeprefix("+")


def evaluate(shape: Sequence[Dim], sizes: Mapping[str, int]) -> list[int]:
    """The numbers of `shape`, given a size for each of its names."""
    return [_value(dim, sizes) for dim in shape]


def corners(profile: Profile) -> list[dict[str, int]]:
    """The size of each name at a profile's min, opt and max."""
    return [{name: sizes[corner] for name, sizes in profile.items()} for corner in (_MIN, _OPT, _MAX)]


def bounds(dims: Sequence[Dim], profile: Profile) -> list[list[int]]:
    """The least, usual and greatest values of `dims` within a profile."""
    return [[_bound(dim, profile, corner) for dim in dims] for corner in (_MIN, _OPT, _MAX)]


def _value(dim: Dim, sizes: Mapping[str, int]) -> int:
    return sum(factor * sizes[name] if name else factor for name, factor in terms(dim))


def _bound(dim: Dim, profile: Profile, corner: int) -> int:
    """A name that is subtracted takes the opposite corner: `total-new` is least where `new` is at its max."""
    opposite = _MAX - corner
    sizes = {name: profile[name][corner if factor > 0 else opposite] for name, factor in terms(dim) if name}
    return _value(dim, sizes)
