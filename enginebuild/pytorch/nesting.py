"""Gather inputs with dotted names, such as `features.0` and `data.lanes`, into the lists and dicts that they name."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from enginebuild.errors import StepError

Layout = Literal["lists", "dicts", "flat"]
"""What dots mean.

lists: the parts 0 to n-1 make a list, and any others a dict.
dicts: all parts make dicts, as torchvision's feature pyramids have the keys "0" and "1".
flat:  nothing, as in `input.1`. Each input is an argument of its own.
"""


def layouts(names: Sequence[str], parameters: Sequence[str]) -> list[Layout]:
    """The layouts that the names may have, likeliest first."""
    heads = {name.partition(".")[0] for name in names if "." in name}
    if not heads or not heads.isdisjoint(names):
        return ["flat"]
    if heads.isdisjoint(parameters):
        return ["flat", "lists", "dicts"]
    return ["lists", "dicts", "flat"]


def gather(values: Mapping[str, Any], layout: Layout) -> dict[str, Any]:
    """By the first part of its name, each value or the container that it is in."""
    if layout == "flat":
        return dict(values)
    groups: dict[str, dict[str, Any]] = {}
    for name, value in values.items():
        head, _, rest = name.partition(".")
        groups.setdefault(head, {})[rest] = value
    return {head: _container(head, parts, layout) for head, parts in groups.items()}


def _container(name: str, parts: dict[str, Any], layout: Layout) -> Any:
    if "" in parts:
        if len(parts) > 1:
            raise StepError(f"`inputs` has {name!r} as a tensor, and as a list or dict of tensors: rename one")
        return parts[""]
    items = gather(parts, layout)
    indexes = [str(index) for index in range(len(items))]
    if layout == "lists" and set(items) == set(indexes):
        return [items[index] for index in indexes]
    return items
