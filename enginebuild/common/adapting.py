"""When to stop adapting a refused graph. `make` and `diagnose` must agree on that."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from enginebuild.common.contracts import AdaptFacts, AdaptParams, RefusedNodes

MAX_ROUNDS = 10
"""How often one graph is adapted. A parser may stop at its first bad node, so each kind of fault may take a round."""


def params(refused: RefusedNodes, without_widening: bool) -> AdaptParams:
    """Those of the adapt step after a refusal."""
    made: AdaptParams = {"refused": {"nodes": refused["nodes"], "operators": refused["operators"]}}
    if without_widening:
        made["without_widening"] = True
    return made


def widened_in_vain(before: RefusedNodes, adapted: AdaptFacts, after: RefusedNodes) -> bool:
    """Whether a node was refused again in fp32, so that its type was not the cause.

    The graph from `before` is then adapted without widening. If that fails, its refusal is the one to explain, as it
    shows the node as the user has it.
    """
    return any(name in before["nodes"] and name in after["nodes"] for name in adapted.get("kept", []))
