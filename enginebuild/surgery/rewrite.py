"""What rewrites and rules are.

A `Rewrite` is what the user sees: a name, a summary, and when it may run. A `Rule` does a rewrite for some operators:
it has a test on one node, and a function that writes the nodes to take that node's place.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import onnx_graphsurgeon as gs

from enginebuild.graphs import nodes
from enginebuild.surgery.writer import NodeWriter

Condition = Callable[[gs.Node], bool]
"""Whether a rule applies to a node. The node's inputs are typed and folded by then."""

Apply = Callable[[gs.Node, NodeWriter], gs.Tensor | Sequence[gs.Tensor | None]]
"""Writes the nodes that replace a node, and returns a tensor for each of its outputs (None for an unused one).

The new nodes are rewritten in their turn, so a rule must not match its own result.
"""


@dataclass(frozen=True)
class Rewrite:
    """One kind of change to a graph, as it is reported to the user and allowed in the spec."""

    name: str
    """What reports and `graph.allow` call it. Rewrites of one family may share a name."""
    summary: str
    when: Literal["always", "refused", "wrong", "allowed"] = "always"
    """`refused`: only after a builder's refusal, as other builders need none, or after an engine was wrong on a GPU.
    `wrong`: only after the latter. `allowed`: only under `graph.allow`.
    """
    problem: str = ""
    """For `allowed`: what is wrong with a node that matches."""
    otherwise: Literal["fail", "warn", "try"] = "try"
    """For `allowed`: what prepare does with a match that is not allowed. `try` leaves the node to the builder."""
    guesses: bool = False
    """Whether the rewrite changes what the graph computes. If so, the checks compare against the changed graph."""
    opset: int = 1
    """The lowest opset that has the operators that it writes."""

    def rule(
        self,
        *ops: str,
        where: Condition = lambda node: True,
        late: bool = False,
        before_opset: int | None = None,
        refused_as: Sequence[str] = (),
        only_if_named: bool = False,
    ) -> Callable[[Apply], "Rule"]:
        """A decorator that makes a function into a `Rule` of this rewrite. `Rule` explains the arguments."""

        def decorate(apply: Apply) -> Rule:
            return Rule(self, frozenset(ops), where, apply, late, before_opset, frozenset(refused_as), only_if_named)

        return decorate

    def advice(self, others: Iterable[str] = ()) -> str:
        """What to do about a match that is not allowed. `others` are the other rewrites that the graph needs."""
        names = ", ".join(sorted({self.name, *others}))
        return f"A rewrite can help: {self.summary}. Add to the model:\n  graph: {{allow: [{names}]}}"


@dataclass(frozen=True)
class Rule:
    """Which nodes a rewrite applies to, and how to replace them."""

    rewrite: Rewrite
    ops: frozenset[str]
    """The operators, as `nodes.kind` names them. If there are none, the rule is for every operator."""
    where: Condition
    apply: Apply
    late: bool
    """Whether to wait until the other rules are done, and the nodes that they made useless are gone."""
    before_opset: int | None
    """The first opset at which the rule is not needed; None if every opset needs it."""
    refused_as: frozenset[str]
    """The operators whose refusal calls for the rule, if those are not its own."""
    only_if_named: bool
    """Whether the rule is so slow that it is only for the nodes that a refusal names, once fp32 has not helped."""

    def matches(self, node: gs.Node, opset: int) -> bool:
        """Whether the rule applies to the node. No rule applies to a node with an input of unknown type."""
        if self.before_opset is not None and opset >= self.before_opset:
            return False
        if opset < self.rewrite.opset:
            return False
        if self.ops and nodes.kind(node) not in self.ops:
            return False
        if any(tensor.dtype is None for tensor in nodes.present(node.inputs)):
            return False
        return self.where(node)


def matches(graph: gs.Graph, rules: Sequence[Rule]) -> Iterator[tuple[gs.Node, Rewrite]]:
    """Each node that one of the rules would rewrite, with the first such rule's rewrite. Nothing is rewritten."""
    for node in nodes.every(graph):
        for rule in rules:
            if rule.matches(node, graph.opset):
                yield node, rule.rewrite
                break


def any_match(graph: gs.Graph, rules: Sequence[Rule]) -> bool:
    """Whether one of the rules would rewrite any node."""
    return next(matches(graph, rules), None) is not None
