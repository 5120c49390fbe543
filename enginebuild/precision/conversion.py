"""A conversion, which is a precision with its exceptions, and `apply`, which writes one into a graph."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, replace

import numpy as np
import onnx_graphsurgeon as gs

from enginebuild.common.precisions import UNCONVERTED, Precision
from enginebuild.common.settings import Placement
from enginebuild.graphs import nodes
from enginebuild.precision import casts, elements, hazards, kernels, layers, placement, quantise
from enginebuild.precision.elements import FP32
from enginebuild.precision.formats import FORMATS, Format
from enginebuild.precision.layers import Layer
from enginebuild.precision.placement import Site
from enginebuild.precision.ranges import Range, Ranges

MIN_SHARE = 0.5
"""With less of its weights lowered than this, a model does not have the precision in its name."""


@dataclass(frozen=True)
class Conversion:
    """All that decides how a graph is converted. Mending tries copies with other `widened` and `unquantised` nodes."""

    precision: Precision
    float_element: int
    """The ONNX type of the floats. In a quantised graph, that is everything between the quantised layers."""
    ranges: Ranges
    io: Mapping[str, str]
    """Types for the graph's inputs and outputs, by glob."""
    keep_fp32: frozenset[str]
    """The nodes that the user wants left as they are: in fp32, and unquantised."""
    placement: Placement = "nvidia"
    fp16_layers: bool = False
    """Whether layers with quantised inputs are typed fp16, as NVIDIA has them. TensorRT-RTX overflows in those."""
    widened: frozenset[str] = frozenset()
    """Nodes whose floats must be fp32. They may still be quantised."""
    unquantised: frozenset[str] = frozenset()
    """Layers to leave in the float type."""

    @property
    def lowers(self) -> bool:
        """False for the precision that leaves every node as it is. Only `io` applies then."""
        return self.precision.name != UNCONVERTED

    @property
    def quantises(self) -> bool:
        return self.precision.quantises_weights

    @property
    def form(self) -> Format:
        """Only for a conversion that quantises."""
        form = FORMATS[self.precision.name]
        return replace(form, scale_dtype=np.float16, sums_in_fp32=False) if self.fp16_layers else form

    @property
    def follows_nvidia(self) -> bool:
        """Whether NVIDIA's placement applies. It is for formats with one scale for each activation."""
        return self.placement == "nvidia" and self.quantises and self.form.block_size is None


def layers_to_quantise(graph: gs.Graph, conversion: Conversion) -> list[Layer]:
    """The layers that `conversion` quantises. There are none in a graph that has Q/DQ nodes of its own."""
    if not conversion.quantises or nodes.is_quantised(graph):
        return []
    all_layers = list(layers.find(graph))
    chosen = [layer for layer in all_layers if not quantise.obstacle(layer, conversion.precision, conversion.ranges)]
    if not conversion.form.has_every_convolution:
        chosen = [layer for layer in chosen if not kernels.lacks_fp8_kernel(layer)]
    if conversion.follows_nvidia:
        wide = [layer for layer in chosen if not kernels.is_too_narrow(layer)]
        # A model of narrow layers still gets the precision that was asked for.
        if layers.share(all_layers, {layer.name for layer in wide}) >= MIN_SHARE:
            chosen = wide
    excluded = conversion.keep_fp32 | conversion.unquantised
    return [layer for layer in chosen if layer.name not in excluded]


def _sites_to_quantise(graph: gs.Graph, conversion: Conversion, quantised: Set[str]) -> list[Site]:
    """The sites beside the `quantised` layers. A smoothed tensor has no scale that suits any reader but its layers."""
    if not conversion.follows_nvidia:
        return []
    kept = conversion.keep_fp32 | conversion.widened
    return [
        site
        for site in placement.sites(graph, layers.find(graph))
        if site.beside & quantised
        and site.node.name not in kept
        and _has_plain_range(site.tensor.name, conversion)
        and (conversion.form.quantises_pooling or site.node.op not in placement.POOLS)
    ]


def _has_plain_range(name: str, conversion: Conversion) -> bool:
    return name in conversion.ranges and quantise.smoothing_of(conversion.ranges[name], conversion.form) is None


def _with_shared_scales(graph: gs.Graph, conversion: Conversion, tensors: list[gs.Tensor]) -> Ranges:
    """The conversion's ranges, in which those of `tensors` that need one scale have the widest among them."""
    ranges = dict(conversion.ranges)
    if conversion.follows_nvidia:
        names = {tensor.name for tensor in tensors if _has_plain_range(tensor.name, conversion)}
        for group in placement.scale_groups(graph, names):
            widest = Range(int8=max(ranges[name].int8 for name in group), fp8=max(ranges[name].fp8 for name in group))
            ranges |= dict.fromkeys(group, widest)
    return ranges


def apply(graph: gs.Graph, conversion: Conversion) -> list[str]:
    """Convert a normalised graph in place. Returns the names of the nodes that are left in fp32."""
    already_quantised = conversion.quantises and nodes.is_quantised(graph)
    kept = []
    if conversion.lowers and not already_quantised:
        kept = _lower(graph, conversion)
    casts.retype_io(graph, conversion.io)
    return kept


def _lower(graph: gs.Graph, conversion: Conversion) -> list[str]:
    """Quantise the layers and retype the floats. Returns the names of the nodes that are left in fp32."""
    element = conversion.float_element
    original_names = elements.float_nodes(graph)
    quantised = layers_to_quantise(graph, conversion)
    quantised_names = {layer.name for layer in quantised}
    sites = _sites_to_quantise(graph, conversion, quantised_names)
    in_chains = quantised_names | {site.node.name for site in sites}
    # The source's own Q/DQ nodes stay fp32, to keep their scales as trained.
    in_fp32 = {*conversion.keep_fp32, *conversion.widened, *_qdq_chains(graph)}

    if element != FP32:
        hazards.clamp_sentinels(graph, element, spared=in_fp32)
    if conversion.quantises:
        activations = [layer.activation for layer in quantised] + [site.tensor for site in sites]
        quantise.quantise(graph, quantised, sites, conversion.form, _with_shared_scales(graph, conversion, activations))
        if conversion.form.sums_in_fp32:
            in_fp32 |= in_chains
    in_fp32 |= hazards.unsafe(graph, element)
    in_fp32 = _with_qdq_chains(graph, in_fp32)
    if conversion.quantises and conversion.form.has_two_scales:  # its DQ nodes are fp32, and a Cast follows them
        in_fp32 |= {node.name for _, node in nodes.walk(graph) if node.op in nodes.QDQ}
    casts.retype(graph, {node.name: FP32 if node.name in in_fp32 else element for _, node in nodes.walk(graph)})

    kept = in_fp32 - in_chains
    return [name for name in original_names if name in kept]


def widen_layers(graph: gs.Graph) -> None:
    """Type the quantised layers of a converted, normalised graph fp32, in place.

    In a graph that is mostly convolutions every node is, as a Cast between two of them would split a fused kernel.
    """
    ends = {tensor.name for tensor in (*graph.inputs, *graph.outputs)}
    for _, node in nodes.walk(graph):
        for tensor in (*node.inputs, *node.outputs):
            if tensor.name.endswith("/fp32") and tensor.name not in ends:  # `retype` may want that name again
                tensor.name += "/earlier"
    names = elements.float_nodes(graph) if layers.are_mostly_convolutions(graph) else _qdq_chains(graph)
    casts.retype(graph, dict.fromkeys(names, FP32))


def _qdq_chains(graph: gs.Graph) -> set[str]:
    """The graph's Q/DQ nodes, and the nodes that they feed."""
    return _with_qdq_chains(graph, {node.name for _, node in nodes.walk(graph) if node.op in nodes.QDQ})


def _with_qdq_chains(graph: gs.Graph, names: Set[str]) -> set[str]:
    """`names`, and the rest of each Q -> DQ -> layer chain that one of those nodes is in.

    A chain must have one float type, as a Cast inside it stops TensorRT from fusing it.
    """
    links = []  # each is a Q or DQ node with its readers
    for _, node in nodes.walk(graph):
        if node.op in nodes.QDQ:
            readers = [reader.name for reader in node.outputs[0].outputs]
            links.append({node.name, *readers})
    included = set(names)
    while True:
        partly_included = [link for link in links if link & included and link - included]
        if not partly_included:
            return included
        included.update(*partly_included)
