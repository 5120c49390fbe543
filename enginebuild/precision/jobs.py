"""What the convert and mend steps share: read a job's graph and settings, and write its converted graph."""

from collections.abc import Callable
from fnmatch import fnmatchcase

import onnx_graphsurgeon as gs

from enginebuild.common import words
from enginebuild.common.contracts import ConvertParams, GraphFacts
from enginebuild.common.filenames import MODEL
from enginebuild.common.precisions import PRECISIONS, Precision
from enginebuild.core.job import Job
from enginebuild.errors import StepError
from enginebuild.graphs import files, nodes, typing
from enginebuild.precision import elements, kernels, layers, opsets, quantise, ranges
from enginebuild.precision.conversion import MIN_SHARE, Conversion, apply
from enginebuild.precision.formats import FORMATS


def load(job: Job[ConvertParams]) -> tuple[gs.Graph, Conversion]:
    """The job's graph, normalised and at an opset that suits the precision, and the conversion that the spec wants."""
    precision = PRECISIONS[job.params["precision"]]
    settings = job.params["convert"]
    graph = files.read(job.inputs["model"] / MODEL)
    already_quantised = precision.quantises_weights and nodes.is_quantised(graph)
    fp16_layers = job.params.get("fp16_layers", False) and not already_quantised
    if not already_quantised:
        graph = opsets.raised(graph, precision)
    if fp16_layers:
        try:
            graph = opsets.raised(graph, precision._replace(opset=opsets.FP16_QDQ))
        except StepError as error:
            job.warn(f"the quantised layers are typed fp32, which is slower. To be typed fp16, {error}")
            fp16_layers = False
    typing.normalise(graph)
    conversion = Conversion(
        precision=precision,
        float_element=_float_element(graph, precision, fp16_layers),
        ranges=ranges.read(job.inputs.get("ranges")),
        io=settings.get("io", {}),
        keep_fp32=_matching_nodes(graph, settings.get("keep_fp32", []), job.warn),
        placement=settings.get("placement", "nvidia"),
        fp16_layers=fp16_layers,
    )
    return graph, conversion


def _float_element(graph: gs.Graph, precision: Precision, fp16_layers: bool) -> int:
    """The type between the layers.

    In the form for TensorRT-RTX it is fp32 if the graph is mostly convolutions, which fuse from one Q node to the next.
    """
    if fp16_layers or precision.rtx_float_type is None:
        return elements.BY_NAME[precision.float_type]
    return elements.FP32 if layers.are_mostly_convolutions(graph) else elements.BY_NAME[precision.rtx_float_type]


def _matching_nodes(graph: gs.Graph, patterns: list[str], warn: Callable[[str], None]) -> frozenset[str]:
    """The names of the nodes that `keep_fp32` selects. A pattern is an operator type, a node's name, or a glob."""
    all_nodes = [node for _, node in nodes.walk(graph)]
    selected: set[str] = set()
    for pattern in patterns:
        matches = {
            node.name for node in all_nodes if pattern in (node.op, node.name) or fnmatchcase(node.name, pattern)
        }
        if not matches:
            example = all_nodes[len(all_nodes) // 2].name
            warn(
                f"convert.keep_fp32: {pattern!r} is no operator type of this graph, and matches no node. "
                f"Its nodes have names such as {example!r}"
            )
        selected |= matches
    return frozenset(selected)


def convert_and_write(graph: gs.Graph, conversion: Conversion, job: Job[ConvertParams]) -> GraphFacts:
    """Convert a normalised graph in place, and write it into the job's output folder."""
    name = conversion.precision.name
    if conversion.quantises:
        if nodes.is_quantised(graph):
            _require_same_precision(graph, name)
        else:
            _require_share(graph, conversion)
    kept = apply(graph, conversion)

    all_layers = list(layers.find(graph))
    lowered = {layer.name for layer in all_layers if layer.precision == name}
    share = layers.share(all_layers, lowered) if conversion.lowers else 1.0
    if conversion.quantises:
        unquantised = [layer.name for layer in all_layers if layer.name not in lowered]
        kept = list(dict.fromkeys([*unquantised, *kept]))
    # A float conversion leaves the source's own quantised layers alone, so a low share is no surprise then.
    low_share_expected = not conversion.quantises and nodes.is_quantised(graph)
    if share < MIN_SHARE and not low_share_expected:
        job.warn(f"only {share:.0%} of the weights are in {name}; {_why_so_few(all_layers, conversion)}")

    files.write(graph, job.out / MODEL)
    signature = typing.signature(graph)
    facts: GraphFacts = {"inputs": signature["inputs"], "outputs": signature["outputs"], "kept": kept, "share": share}
    if conversion.fp16_layers:
        facts["fp16_layers"] = True
    return facts


def _why_so_few(all_layers: list[layers.Layer], conversion: Conversion) -> str:
    if conversion.quantises and not conversion.form.has_every_convolution:
        lacking = [layer.name for layer in all_layers if kernels.lacks_fp8_kernel(layer)]
        if lacking:
            return (
                f"TensorRT has no {conversion.precision.name} kernel for {words.few(lacking)}. A convolution needs "
                "over 16 channels, one group and a window of at most 32 elements, and can't be transposed. Try int8"
            )
    return "the rest need more, or are kept"


def _require_same_precision(graph: gs.Graph, name: str) -> None:
    """Refuse to pass off a graph's own Q/DQ nodes as another quantised precision."""
    own = sorted({layer.precision for layer in layers.find(graph) if layer.precision in FORMATS})
    if own and name not in own:
        raise StepError(
            f"the graph has its own {' and '.join(own)} Q/DQ nodes, whose scales are kept, so it "
            f"can't be {name}: ask for {own[0]}, or start from the float model"
        )


def _require_share(graph: gs.Graph, conversion: Conversion) -> None:
    """Refuse a quantised precision that most of the weights can't have.

    Layers in `keep_fp32` don't count against the precision, as they are the user's choice.
    """
    name = conversion.precision.name
    all_layers = list(layers.find(graph))
    if not all_layers:
        raise StepError(f"nothing here can be {name}: the graph has no Conv, Gemm or MatMul with a weight. Use fp16")
    possible = set()
    obstacles = []
    for layer in all_layers:
        obstacle = quantise.obstacle(layer, conversion.precision, conversion.ranges)
        if obstacle is None:
            possible.add(layer.name)
        else:
            obstacles.append(f"{layer.name}: {obstacle}")
    share = layers.share(all_layers, possible)
    if share < MIN_SHARE:
        listed = words.lines(obstacles, 20, "  ")
        raise StepError(f"only {share:.0%} of the weights can be {name}, so use another precision:\n{listed}")
