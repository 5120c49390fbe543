"""When to adapt a graph, and when to stop. `make` and `diagnose` must agree on that."""

from __future__ import annotations

from typing import TYPE_CHECKING

from enginebuild.common.builders import RTX

if TYPE_CHECKING:
    from enginebuild.common.contracts import AdaptFacts, AdaptParams, RefusedNodes
    from enginebuild.common.settings import BuilderOptions

MAX_ROUNDS = 10
"""How often one graph is adapted. A parser may stop at its first bad node, so each kind of fault may take a round."""


def must_split_products(builder: str, options: BuilderOptions) -> bool:
    """Whether `tf32: false` has to be carried out in the graph. RTX takes the flag, and rounds to TF32 all the same."""
    return builder == RTX and options.get("tf32") is False


def splitting_params() -> AdaptParams:
    """Those of the adapt step that splits products, once the parser takes the graph."""
    return {"refused": {"nodes": [], "operators": []}, "without_tf32": True}


def params(refused: RefusedNodes, without_widening: bool, without_tf32: bool) -> AdaptParams:
    """Those of the adapt step after a refusal."""
    made: AdaptParams = {"refused": {"nodes": refused["nodes"], "operators": refused["operators"]}}
    if without_widening:
        made["without_widening"] = True
    if without_tf32:
        made["without_tf32"] = True
    return made


def widened_in_vain(before: RefusedNodes, adapted: AdaptFacts, after: RefusedNodes) -> bool:
    """Whether a node was refused again in fp32, so that its type was not the cause.

    The graph from `before` is then adapted without widening. If that fails, its refusal is the one to explain, as it
    shows the node as the user has it.
    """
    return any(name in before["nodes"] and name in after["nodes"] for name in adapted.get("kept", []))
