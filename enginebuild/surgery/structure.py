"""Keep a graph well formed: unique names, no dead nodes, producers before consumers.

Graphsurgeon compares nodes and tensors by name, so names must be unique across all scopes before any edit.
Its own sort recurses once a node and reorders sorted graphs, so it is not used.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import onnx_graphsurgeon as gs

from enginebuild.errors import StepError
from enginebuild.graphs import nodes


class Names:
    """Hands out names that nothing else has."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._counts: dict[str, int] = {}

    @classmethod
    def of(cls, graph: gs.Graph) -> "Names":
        return cls(thing.name for thing in (*nodes.every(graph), *tensors(graph)))

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name


def tensors(graph: gs.Graph) -> list[gs.Tensor]:
    """Every tensor once, the graph's own inputs and outputs first."""
    found: dict[int, gs.Tensor] = {}
    for scope in nodes.scopes(graph):
        for holder in (scope, *scope.nodes):
            found.update((id(t), t) for t in (*holder.inputs, *holder.outputs) if t.name)
    return list(found.values())


def name_uniquely(graph: gs.Graph) -> None:
    """Rename the later of any namesakes, and name the nodes that have no name."""
    for things in (list(nodes.every(graph)), tensors(graph)):
        names, seen = Names(thing.name for thing in things), set()
        for thing in things:
            if not thing.name or thing.name in seen:
                thing.name = names.fresh(thing.name or thing.op)
            seen.add(thing.name)


def reads(node: gs.Node) -> list[gs.Tensor]:
    """A node's inputs, and what its subgraphs take from outer scopes."""
    found = [tensor for tensor in node.inputs if tensor.name]
    for body in node.subgraphs():
        own = {id(t) for t in body.inputs} | {id(t) for inner in body.nodes for t in inner.outputs}
        used = [t for inner in body.nodes for t in reads(inner)] + body.outputs
        found += [tensor for tensor in used if id(tensor) not in own]
    return found


def upstream(tensor: gs.Tensor, stop: Callable[[gs.Tensor], bool]) -> list[gs.Tensor]:
    """Where a tensor's value comes from: the nearest tensors that `stop` takes, or that no node makes."""
    found, seen, pending = [], set(), [tensor]
    while pending:
        if (tensor := pending.pop()).name in seen:
            continue
        seen.add(tensor.name)
        if stop(tensor) or not tensor.inputs:
            found.append(tensor)
        else:
            pending += reads(tensor.inputs[0])
    return found


def detach(node: gs.Node) -> None:
    for inner in (node, *(n for body in node.subgraphs(recursive=True) for n in body.nodes)):
        inner.inputs.clear()
        inner.outputs.clear()


def tidy(graph: gs.Graph) -> None:
    """Drop the nodes that no output needs, and sort the rest, moving as few as possible."""
    for body in graph.subgraphs():
        tidy(body)
    local = {id(node) for node in graph.nodes}

    def makers(wanted: Sequence[gs.Tensor]) -> list[gs.Node]:
        return [node for tensor in wanted for node in tensor.inputs if id(node) in local]

    needs = {id(node): makers(reads(node)) for node in graph.nodes}
    live = {id(node) for node in _after_needs(makers(graph.outputs), needs)}
    for node in graph.nodes:
        if id(node) not in live:
            detach(node)
    graph.nodes = list(_after_needs([node for node in graph.nodes if id(node) in live], needs))


def _after_needs(roots: list[gs.Node], needs: dict[int, list[gs.Node]]) -> Iterator[gs.Node]:
    done: dict[int, bool] = {}
    stack = [(node, False) for node in reversed(roots)]
    while stack:
        node, ready = stack.pop()
        if ready:
            done[id(node)] = True
            yield node
        elif id(node) not in done:
            done[id(node)] = False
            stack += [(node, True), *((need, False) for need in needs[id(node)])]
        elif not done[id(node)]:
            raise StepError(f"the graph has a cycle: {nodes.describe(node)} depends on its own output")


def check_connected(graph: gs.Graph) -> None:
    """Raise if the graph uses a tensor that nothing provides."""
    provided = {id(t) for t in graph.inputs} | {id(t) for node in graph.nodes for t in node.outputs}
    uses = [(f"node {node.name!r} ({node.op}) reads", t) for node in graph.nodes for t in reads(node)]
    for user, tensor in uses + [("the graph returns", t) for t in graph.outputs]:
        if id(tensor) not in provided and not isinstance(tensor, gs.Constant):
            raise StepError(f"{user} {tensor.name!r}, which is no input, weight or node's output")


def clone(body: gs.Graph, names: Names, bound: dict[int, gs.Tensor]) -> gs.Graph:
    """A copy of a subgraph under new names. `bound` maps tensors, by id, to those that take their place."""

    def define(tensor: gs.Tensor) -> gs.Tensor:
        if id(tensor) not in bound:
            name = tensor.name and names.fresh(tensor.name)
            bound[id(tensor)] = gs.Variable(name, tensor.dtype, tensor.shape, tensor.type)
        return bound[id(tensor)]

    def copied(attribute: Any) -> Any:
        return clone(attribute, names, bound) if isinstance(attribute, gs.Graph) else attribute

    inputs, made = [define(tensor) for tensor in body.inputs], []
    for node in body.nodes:
        attrs = {key: copied(attribute) for key, attribute in node.attrs.items()}
        ends = [bound.get(id(t), t) for t in node.inputs], [define(t) for t in node.outputs]
        made.append(gs.Node(node.op, names.fresh(node.name), attrs, *ends, node.domain))
    return gs.Graph(made, inputs, [bound.get(id(t), t) for t in body.outputs], body.name, opset=body.opset)
