"""A model's `graph` key."""

from enginebuild.spec.values import Free, Many, Reference, Section


class GraphEdits(Section):
    """Changes to the ONNX graph."""

    freeze: dict[str, Free] = {}
    """Inputs to replace by constants: `{ratio: [2.0]}`."""
    cut: Many[str] = []
    """Tensors that become the graph's outputs. Whatever they don't need is dropped."""
    allow: Many[str] = []
    """Rewrites that cost accuracy or speed, or guess intent. An error names the one that would help."""
    surgery: Many[Reference] = []
    """Your own functions, each given the onnx-graphsurgeon Graph."""
