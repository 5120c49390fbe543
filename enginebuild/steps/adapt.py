"""Change a graph for one builder, which refused some of its nodes, made a wrong engine of it, or can't turn TF32 off.

If there is nothing to try, the step writes no file.
"""

import dataclasses

import onnx_graphsurgeon as gs

from enginebuild.common import words
from enginebuild.common.contracts import AdaptFacts, AdaptParams, RefusedNodes
from enginebuild.common.filenames import MODEL
from enginebuild.core.job import Job
from enginebuild.graphs import files, nodes, typing
from enginebuild.precision import layers, opsets
from enginebuild.surgery import definitions, inference, products, source, structure, widening
from enginebuild.surgery.families import RULES
from enginebuild.surgery.rewrite import Rule, any_match
from enginebuild.surgery.sweep import Sweep


def run(job: Job[AdaptParams]) -> AdaptFacts:
    graph = source.load(job.inputs["model"] / MODEL, MODEL)
    signature = typing.signature(graph)
    output_shapes = [tensor.shape for tensor in graph.outputs]
    inference.forget(graph)
    if job.params.get("after_miss"):
        rules = [rule for rule in RULES if rule.rewrite.when in ("refused", "wrong") and not rule.only_if_named]
        sweep = Sweep(graph).run(rules)
        widened: list[str] = []
    else:
        sweep, widened = _after_refusal(graph, job.params["refused"], not job.params.get("without_widening"))
    graph = sweep.graph
    if job.params.get("without_tf32"):
        _split_products(job, sweep)

    facts: AdaptFacts = {"inputs": signature["inputs"], "outputs": signature["outputs"], "rewrites": sweep.report()}
    if widened:
        facts["kept"] = widened
        if not nodes.is_quantised(graph):  # widening leaves quantised weights as they are
            facts["share"] = _share_in_16_bits(graph)
    if sweep.applied:
        for tensor, shape in zip(graph.outputs, output_shapes, strict=True):
            tensor.shape = shape
        files.write(graph, job.out / MODEL)
    return facts


def _split_products(job: Job[AdaptParams], sweep: Sweep) -> None:
    """Split the fp32 products. The other rewrites come first, as they write some."""
    is_after_refusal = bool(job.params["refused"]["operators"])
    if is_after_refusal and not sweep.applied:
        return  # it would not cure the refusal
    rules = products.rules()
    if any_match(sweep.graph, rules):
        sweep.run(rules)
    if not is_after_refusal and (whole := products.left_whole(sweep.graph)):
        job.warn(
            f"`tf32: false` does not reach {words.few([repr(node.name) for node in whole])}: TensorRT-RTX ignores "
            "that option, and the products inside a recurrent layer can't be split. Use `builder: tensorrt` for those"
        )


def _after_refusal(graph: gs.Graph, refused: RefusedNodes, may_widen: bool) -> tuple[Sweep, list[str]]:
    """Use the first remedy that applies, as it may be all that is needed. Also returns the nodes now kept in fp32."""
    candidates = _rules_for(set(refused["operators"]))
    rules = [rule for rule in candidates if not rule.only_if_named]
    sweep = Sweep(graph).run(rules)
    if sweep.applied:
        return sweep, []

    if may_widen and (widened := widening.candidates(graph, refused["nodes"])):
        return sweep.run([widening.rule(set(widened))]), widened

    if needs_opset := [rule for rule in rules if _lacks_only_opset(graph, rule)]:
        rewrite = max((rule.rewrite for rule in needs_opset), key=lambda each: each.opset)
        raised = opsets.raised_to(graph, rewrite.opset, f"the rewrite `{rewrite.name}`")
        structure.name_uniquely(raised)
        return Sweep(raised).run(rules), []

    named = [name for name in refused["nodes"] if name not in sweep.faults]
    last_rules = [_for_nodes(rule, named) for rule in candidates if rule.only_if_named]
    return sweep.run([*last_rules, definitions.last_resort(graph, named)]), []


def _rules_for(operators: set[str]) -> list[Rule]:
    """The rules that wait for a refusal, each narrowed to the operators that were refused.

    They go by operator, and not by node, since a parser may stop at the first node that it can't import.
    """
    rules = []
    for rule in RULES:
        ops = frozenset(op for op in rule.ops if op.rpartition(".")[2] in operators)  # a parser omits the domain
        if rule.refused_as:
            ops = rule.ops if rule.refused_as & operators else frozenset()
        if rule.rewrite.when == "refused" and ops:
            rules.append(dataclasses.replace(rule, ops=ops))
    return rules


def _for_nodes(rule: Rule, names: list[str]) -> Rule:
    return dataclasses.replace(rule, where=lambda node: node.name in names and rule.where(node))


def _lacks_only_opset(graph: gs.Graph, rule: Rule) -> bool:
    needed = rule.rewrite.opset
    return graph.opset < needed and any(rule.matches(node, needed) for node in nodes.every(graph))


def _share_in_16_bits(graph: gs.Graph) -> float:
    all_layers = list(layers.find(graph))
    return layers.share(all_layers, {layer.name for layer in all_layers if layer.precision in ("fp16", "bf16")})
