"""What `bench --layers` prints of one engine at one profile. The JSON has every layer, and this the slowest."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from typing import TYPE_CHECKING

from enginebuild.cli import text
from enginebuild.common import words

if TYPE_CHECKING:
    from enginebuild.commands.bench import Layers
    from enginebuild.common.contracts import LayerTime

_COLUMNS = ["ms", "share", "precision", "layer"]
_SHOWN = 15


def render(found: Layers) -> str:
    layers = found["layers"]
    total = sum(layer["ms"] for layer in layers) or 1.0
    slowest = sorted(layers, key=lambda layer: -layer["ms"])[:_SHOWN]
    rows = [[f"{each['ms']:.4f}", f"{each['ms'] / total:.1%}", each["precision"], _name(each)] for each in slowest]
    by_precision: dict[str, float] = defaultdict(float)
    for layer in sorted(layers, key=lambda layer: layer["precision"]):
        by_precision[layer["precision"]] += layer["ms"]
    reformats = [layer for layer in layers if layer["role"] == "reformat"]
    lines = [
        text.table(_COLUMNS, rows),
        f"by precision: {', '.join(f'{name} {ms / total:.0%}' for name, ms in by_precision.items())}",
        f"casts and reformats: {_cost(reformats, total) if reformats else 'none'}",
        *_attention(layers, total),
    ]
    heading = f"{found['goal']}, profile {found['profile']}: {_cost(layers, None)}; the slowest are"
    return f"\n{heading}\n" + textwrap.indent("\n".join(lines), "  ")


def _attention(layers: list[LayerTime], total: float) -> list[str]:
    """A Softmax outside a fused layer may be an attention that did not fuse, or have nothing to do with one."""
    fused = [layer for layer in layers if layer["role"] == "attention"]
    others = [layer for layer in layers if layer["role"] != "attention"]
    apart = list(dict.fromkeys(node for layer in others for node in layer["nodes"] if _may_be_attention(node)))
    apart = [node for node in apart if not any(node in layer["nodes"] for layer in fused)]
    lines = []
    if fused:
        lines.append(f"fused attention: {_cost(fused, total)}")
    if apart:
        lines.append(f"not fused into attention: {words.few(apart)}")
    return lines or ["no fused attention, and no Softmax"]


def _may_be_attention(node: str) -> bool:
    last = node.rpartition("/")[2].lower()
    return "softmax" in last or last.endswith("~attention") or last.startswith("attention_")


def _cost(layers: list[LayerTime], total: float | None) -> str:
    ms = sum(layer["ms"] for layer in layers)
    share = f" ({ms / total:.0%})" if total else ""
    return f"{words.counted(len(layers), 'layer')}, {ms:.3f} ms{share}"


def _name(layer: LayerTime) -> str:
    """The model's own nodes. A layer that TensorRT added has none, and so goes by TensorRT's name."""
    name = words.few(layer["nodes"], 2) if layer["nodes"] else layer["name"]
    return name if layer["role"] == "compute" else f"({layer['role']}) {name}"
