"""Find a few nodes that fail as a whole graph does, in a logarithmic number of tries."""

import bisect
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from enginebuild.diagnosis.scene import Scene
from enginebuild.graphs import files, nodes
from enginebuild.surgery import structure

_MOST_TRIES = 100
"""Past this, each node still in doubt is kept. A lack of memory, say, needs most of a graph."""

_SETTINGS = ("Clip", "NonMaxSuppression", "Pad", "Range", "Resize", "Upsample")
"""Operators whose constant inputs are settings, not weights."""


class Pieces:
    """Makes a graph of any set of a scene's nodes. The pieces share the scene's nodes and weights."""

    def __init__(self, scene: Scene) -> None:
        self.graph, self._shape_values = scene.graph, set(scene.known)
        usual = {t.name: t.shape for t in structure.tensors(scene.at(next(scene.corners(), {})).graph)}
        for tensor in structure.tensors(self.graph):
            if tensor.shape is not None and None in tensor.shape and usual.get(tensor.name):
                tensor.shape = [
                    size if dim is None else dim for dim, size in zip(tensor.shape, usual[tensor.name], strict=True)
                ]

    def of(self, chosen: Iterable[gs.Node]) -> gs.Graph:
        """The chosen nodes, and those that make what can't be an input."""
        pending, names = list(chosen), set()
        while pending:
            if (node := pending.pop()).name not in names:
                names.add(node.name)
                pending += [maker for t in structure.reads(node) if not self._can_feed(t) for maker in t.inputs]
        kept = [node for node in self.graph.nodes if node.name in names]
        made = {t.name: t for node in kept for t in node.outputs if t.name}
        read = {t.name: t for node in kept for t in structure.reads(node) if not isinstance(t, gs.Constant)}
        outputs = [tensor for name, tensor in made.items() if name not in read or tensor in self.graph.outputs]
        inputs = [tensor for name, tensor in read.items() if name not in made]
        whole = self.graph
        return gs.Graph(
            kept,
            inputs,
            outputs,
            whole.name,
            opset=whole.opset,
            import_domains=whole.import_domains,
            ir_version=whole.ir_version,
        )

    def _can_feed(self, tensor: gs.Tensor) -> bool:
        if tensor.dtype is None or tensor.shape is None or None in tensor.shape or nodes.is_sequence(tensor):
            return False
        weight = any(all(isinstance(t, gs.Constant) for t in maker.inputs if t.name) for maker in tensor.inputs)
        return not weight and tensor.name not in self._shape_values


def shrink(pieces: Pieces, suspects: Sequence[gs.Node], fails: Callable[[gs.Graph], bool]) -> gs.Graph:
    """A small piece that `fails`. The whole graph does, and TensorRT named the `suspects`."""
    verdicts: dict[tuple[str, ...], bool] = {}

    def failing(chosen: Sequence[gs.Node]) -> bool:
        piece = pieces.of(chosen)
        key = tuple(node.name for node in piece.nodes)
        if key not in verdicts:
            verdicts[key] = len(verdicts) < _MOST_TRIES and bool(key) and fails(piece)
        return verdicts[key]

    kept = list(pieces.graph.nodes)
    named = [node for node in kept if any(node is suspect for suspect in suspects)][:1]
    if named and failing(named):
        return pieces.of(named)
    return pieces.of(_needed(kept, failing))


def _needed(candidates: list[gs.Node], failing: Callable[[Sequence[gs.Node]], bool]) -> list[gs.Node]:
    """Bisect for the shortest prefix that fails: its last node is needed. Keep that one, and repeat.

    So k nodes among n take about k log n tries, however far apart they are.
    """
    needed: list[gs.Node] = []
    while candidates and not (needed and failing(needed)):
        # The neighbour of a needed node is the likeliest to be needed too, so step back from the end first.
        low, step = len(candidates) - 1, 1
        while needed and low > 0 and failing(candidates[:low] + needed):
            candidates, low, step = candidates[:low], max(0, low - 2 * step), 2 * step
        lengths = range(low + 1 if needed else 1, len(candidates))
        length = lengths.start + bisect.bisect_left(lengths, True, key=lambda n: failing(candidates[:n] + needed))
        needed, candidates = [candidates[length - 1], *needed], candidates[: length - 1]
    return needed


def randomise(graph: gs.Graph) -> None:
    """Replace the weights by noise. Shapes, indices, scalars and zero points stay: they are structure."""
    random = np.random.default_rng(0)
    for weight in files.constants(graph):
        if not weight.shape or any(
            reader.op in _SETTINGS and reader.inputs[0] is not weight for reader in weight.outputs
        ):
            continue
        if nodes.type_name(weight) in nodes.FLOATS:
            noise = random.normal(0, 0.1, weight.shape)
            positive = (weight.values > 0).all()  # as scales and variances must be
            weight.values = (np.abs(noise) + 0.01 if positive else noise).astype(weight.values.dtype)
        elif any(reader.op == "DequantizeLinear" and reader.inputs[0] is weight for reader in weight.outputs):
            weight.values = random.integers(-7, 8, weight.shape).astype(np.float32).astype(weight.values.dtype)
