"""Keep a graph well formed: unique names, no dead nodes, producers before consumers.

Graphsurgeon compares nodes and tensors by name, so names must be unique across all scopes before any edit.
Graphsurgeon's own sort is not used: it recurses once for each node, and reorders graphs that are already sorted.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import onnx_graphsurgeon as gs

from enginebuild.errors import StepError
from enginebuild.graphs import nodes


class UniqueNames:
    """Hands out names that no other node or tensor has."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._last_suffix: dict[str, int] = {}

    @classmethod
    def of(cls, graph: gs.Graph) -> "UniqueNames":
        """Names that avoid all those in the graph."""
        return cls(item.name for item in (*nodes.every(graph), *tensors(graph)))

    def fresh(self, stem: str) -> str:
        """The first of `stem`, `stem_1`, `stem_2`... that is free. It is then taken."""
        name = stem
        while name in self._taken:
            self._last_suffix[stem] = self._last_suffix.get(stem, 0) + 1
            name = f"{stem}_{self._last_suffix[stem]}"
        self._taken.add(name)
        return name


def tensors(graph: gs.Graph) -> list[gs.Tensor]:
    """Every tensor once, in subgraphs too. The graph's own inputs and outputs come first."""
    by_id: dict[int, gs.Tensor] = {}
    for scope in nodes.scopes(graph):
        for owner in (scope, *scope.nodes):
            for tensor in nodes.present([*owner.inputs, *owner.outputs]):
                by_id[id(tensor)] = tensor
    return list(by_id.values())


def name_uniquely(graph: gs.Graph) -> None:
    """Name the nodes that have no name, and rename each node or tensor that has the name of an earlier one."""
    for items in (list(nodes.every(graph)), tensors(graph)):
        names = UniqueNames(item.name for item in items)
        seen = set()
        for item in items:
            if not item.name:  # only a node can lack a name here
                item.name = names.fresh(item.op)
            elif item.name in seen:
                item.name = names.fresh(item.name)
            seen.add(item.name)


def reads(node: gs.Node) -> list[gs.Tensor]:
    """All the tensors that a node depends on: its inputs, and then what its subgraphs capture."""
    return nodes.present(node.inputs) + captured(node)


def captured(node: gs.Node) -> list[gs.Tensor]:
    """The tensors that a node's subgraphs use but don't define: constants, and tensors of outer scopes."""
    found = []
    for subgraph in node.subgraphs():
        defined = _defined_ids(subgraph)
        used = [tensor for inner in subgraph.nodes for tensor in reads(inner)]
        found += [tensor for tensor in (*used, *subgraph.outputs) if id(tensor) not in defined]
    return found


def _defined_ids(scope: gs.Graph) -> set[int]:
    """The ids of a scope's inputs, and of the outputs of its nodes."""
    ids = {id(tensor) for tensor in scope.inputs}
    for node in scope.nodes:
        ids.update(id(tensor) for tensor in node.outputs)
    return ids


def upstream(
    tensor: gs.Tensor, stop: Callable[[gs.Tensor], bool], sources: Callable[[gs.Node], list[gs.Tensor]] = reads
) -> list[gs.Tensor]:
    """Where a tensor's value comes from: the nearest tensors for which `stop` is true, or that no node makes.

    `sources` says which of the tensors that a node reads are followed.
    """
    found = []
    seen = set()
    pending = [tensor]
    while pending:
        current = pending.pop()
        if current.name in seen:
            continue
        seen.add(current.name)
        if stop(current) or not current.inputs:
            found.append(current)
        else:
            pending += sources(current.inputs[0])
    return found


def detach(node: gs.Node) -> None:
    """Disconnect a node, and the nodes of its subgraphs, from their tensors."""
    detached = [node]
    for subgraph in node.subgraphs(recursive=True):
        detached += subgraph.nodes
    for each in detached:
        each.inputs.clear()
        each.outputs.clear()


def tidy(graph: gs.Graph) -> None:
    """Drop the nodes that no output needs, and sort the rest, moving as few as possible."""
    for subgraph in graph.subgraphs():
        tidy(subgraph)
    local_ids = {id(node) for node in graph.nodes}

    def local_producers(wanted: Sequence[gs.Tensor]) -> list[gs.Node]:
        return [node for tensor in wanted for node in tensor.inputs if id(node) in local_ids]

    dependencies = {id(node): local_producers(reads(node)) for node in graph.nodes}
    live_ids = {id(node) for node in _in_dependency_order(local_producers(graph.outputs), dependencies)}
    live = []
    for node in graph.nodes:
        if id(node) in live_ids:
            live.append(node)
        else:
            detach(node)
    graph.nodes = list(_in_dependency_order(live, dependencies))


def _in_dependency_order(roots: list[gs.Node], dependencies: dict[int, list[gs.Node]]) -> Iterator[gs.Node]:
    """The roots and all that they depend on, each after its dependencies: a depth-first search without recursion."""
    entered = set()
    finished = set()
    stack = [(node, False) for node in reversed(roots)]
    while stack:
        node, dependencies_done = stack.pop()
        if dependencies_done:
            finished.add(id(node))
            yield node
        elif id(node) not in entered:
            entered.add(id(node))
            stack.append((node, True))
            stack += [(dependency, False) for dependency in dependencies[id(node)]]
        elif id(node) not in finished:
            raise StepError(f"the graph has a cycle: {nodes.describe(node)} depends on its own output")


def check_connected(graph: gs.Graph) -> None:
    """Raise if the graph uses a tensor that nothing provides."""
    defined = _defined_ids(graph)

    def check(used: Sequence[gs.Tensor], user: str) -> None:
        for tensor in used:
            if id(tensor) not in defined and not isinstance(tensor, gs.Constant):
                raise StepError(f"{user} {tensor.name!r}, which is no input, weight or node's output")

    for node in graph.nodes:
        check(reads(node), f"node {node.name!r} ({node.op}) reads")
    check(graph.outputs, "the graph returns")


def clone(subgraph: gs.Graph, names: UniqueNames, replacements: dict[int, gs.Tensor]) -> gs.Graph:
    """A copy of a subgraph under new names. It shares the constants, and the tensors of outer scopes.

    `replacements` maps tensors, by id, to those that take their place in the copy. Each new tensor is added to it.
    """

    def define(tensor: gs.Tensor) -> gs.Tensor:
        if id(tensor) not in replacements:
            name = names.fresh(tensor.name) if tensor.name else ""
            replacements[id(tensor)] = gs.Variable(name, tensor.dtype, tensor.shape, tensor.type)
        return replacements[id(tensor)]

    def look_up(tensor: gs.Tensor) -> gs.Tensor:
        return replacements.get(id(tensor), tensor)

    graph_inputs = [define(tensor) for tensor in subgraph.inputs]
    copies = []
    for node in subgraph.nodes:
        attrs = dict(node.attrs)
        for key, value in node.attrs.items():
            if isinstance(value, gs.Graph):
                attrs[key] = clone(value, names, replacements)
        inputs = [look_up(tensor) for tensor in node.inputs]
        outputs = [define(tensor) for tensor in node.outputs]
        copies.append(gs.Node(node.op, names.fresh(node.name), attrs, inputs, outputs, node.domain))
    graph_outputs = [look_up(tensor) for tensor in subgraph.outputs]
    return gs.Graph(copies, graph_inputs, graph_outputs, subgraph.name, opset=subgraph.opset)
