"""Say why TensorRT refused a graph."""

from pathlib import Path
from typing import Any

from enginebuild.surgery import nodes, source


def explain(model: Path, errors: list[dict[str, Any]], log: list[str], profiles: list[dict[str, Any]]) -> str:
    """The nodes at fault."""
    known = {node.name: node for node in nodes.every(source.load(model, model.name))}
    found = [nodes.describe(known[error["node"]]) for error in errors if error["node"] in known]
    return "\n".join(f"TensorRT refuses {node}" for node in found) or "TensorRT can't build this graph."
