"""Read what TensorRT's inspector says of an engine's layers. Its JSON has no schema, and its keys vary by version."""

import json
import re
from typing import Any

from enginebuild.common.contracts import LayerTime

_TYPES = {
    "nvfp4": r"fp4|e2m1",
    "int4": r"int4",
    "fp8": r"fp8|e4m3",
    "int8": r"int8|(?<![a-z0-9])i8",
    "bf16": r"bf16|bfloat",
    "fp16": r"fp16|half|(?<![a-z])f16",
    "fp32": r"fp32|float|f32",
}
"""How the inspector spells each type, the narrowest first."""

_ONNX_NODE = r"\[ONNX Layer: (.*?)\](?=[^\w ]*(?:\[ONNX Layer|$))"
_PROFILE_SUFFIX = r" \[profile \d+\]"
_FUSED_ATTENTION = r"mha|flash_?att"
_MOVES = "Cast|Tran|Resh|Move|Repl"
_ONLY_MOVES = rf"__myl_({_MOVES})+_"
"""TensorRT names a kernel that it generates after the first four letters of each of its operations."""


def describe(information: str, times: dict[str, float]) -> list[LayerTime]:
    """`information` is the inspector's JSON, and `times` has the profiler's milliseconds by the name of a layer."""
    listed = [layer for layer in json.loads(information).get("Layers", []) if isinstance(layer, dict)]
    by_name = {_plain(layer.get("Name", "")): layer for layer in listed}
    return [_layer(_plain(name), by_name.get(_plain(name), {}), ms) for name, ms in times.items()]


def _plain(name: str) -> str:
    return re.sub(_PROFILE_SUFFIX, "", name)


def _layer(name: str, layer: dict[str, Any], ms: float) -> LayerTime:
    nodes = list(dict.fromkeys(re.findall(_ONNX_NODE, layer.get("Metadata", ""))))
    found: LayerTime = {"name": name, "nodes": nodes, "role": "compute", "precision": _precision(layer), "ms": ms}
    if re.search(_FUSED_ATTENTION, f"{name} {layer.get('TacticName', '')}", re.IGNORECASE):
        found["role"] = "attention"
    elif layer.get("LayerType") == "Reformat" or re.match(_ONLY_MOVES, name):
        found["role"] = "reformat"
    return found


def _precision(layer: dict[str, Any]) -> str:
    """The narrowest float or quantised type that a layer reads, and what it writes if that is another."""
    reads = _narrowest([*layer.get("Inputs", []), *layer.get("Constants", [])])
    writes = _narrowest(layer.get("Outputs", []))
    if reads and writes and reads != writes:
        return f"{reads} to {writes}"
    return reads or writes or "other"


def _narrowest(tensors: list[dict[str, Any]]) -> str | None:
    spelt = " ".join(str(value) for tensor in tensors for key, value in tensor.items() if "Datatype" in key).lower()
    return next((name for name, pattern in _TYPES.items() if re.search(pattern, spelt)), None)
