"""What can be told from TensorRT's messages alone, without the graph.

To explain one more of its messages, add a row to `_KNOWN_MESSAGES`. The first row that matches wins.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import onnx_graphsurgeon as gs

from enginebuild.surgery.findings import Finding

# Advice that several causes share.
NARROW_PROFILES = (
    "Narrow `profiles` to the sizes that the model takes. If sizes must be multiples, say so in `inputs`, "
    "as in `shape: [batch, 3, 32*h, 32*w]`. If the exporter recorded a size as a constant, export again "
    "with that dimension dynamic."
)
RUN_DIAGNOSE = "`enginebuild diagnose MODEL` shrinks the graph to the few nodes that fail, for a bug report."
REPLACE_OPERATOR = "Write it with other operators, in the model or in a `graph.surgery` function"

UNRECOGNISED = "TensorRT can't build this, for a reason that enginebuild does not recognise."

BAD_SIZE = "self-consistent|violate shape constraints"
"""A pattern for TensorRT's words when a graph can't run at some size of its profiles."""

_FAULT = re.compile("Error Code|ERROR|self-consistent")

_UNSUPPORTED_SENTENCE = re.compile(r'(?:: |&& ")([A-Z][^:"\n]* [^:"\n]*support[^:"\n]*)"?$', re.MULTILINE)
"""The sentence that ends an assertion such as `mode == "none": ScatterND with reduction is not supported.`"""


class _KnownMessage(NamedTuple):
    """One of TensorRT's messages, and what to tell the user of it."""

    pattern: str
    cause: str
    advice: str


_KNOWN_MESSAGES = [
    _KnownMessage(
        "[Aa]ntialias",
        "This builder can't resize with antialiasing.",
        "Fix the height and width, on both sides of this node, and it is rewritten as matrix products. "
        "Or resize with `antialias=False`.",
    ),
    _KnownMessage(
        "than 1 outputs",
        "This builder computes only the first output of this operator, and the graph uses another.",
        f"{REPLACE_OPERATOR}.",
    ),
    _KnownMessage(
        r"Quantized constant \(.*\) is only allowed",
        "TensorRT takes an int8 constant only as a quantised weight.",
        "Store it as int32, in the model or in a `graph.surgery` function.",
    ),
    _KnownMessage(
        "must be an initializer|is_weights|must be a constant|must be known at",
        "TensorRT needs one of this node's inputs when it builds, but the graph computes it at run time.",
        "Make it a constant: fix the dimension that it comes from in `profiles`, or the input under `graph.freeze`.",
    ),
    _KnownMessage(
        "but must have type|[Uu]nsupported (ONNX |input )?(data ?)?type|must (be of|have) (the )?same type|UINT8",
        "This builder does not take these types here.",
        "Cast to float32, int32 or int64 before this node, in the model or in a `graph.surgery` function.",
    ),
    _KnownMessage(
        "Dimensions with name .* must be equal",
        "Two dimensions have one name, which tells TensorRT that they are always equal.",
        "Give each a name of its own, as in `inputs: {past: {shape: [1, past, 8]}, new: {shape: [1, new, 8]}}`.",
    ),
    _KnownMessage(BAD_SIZE, "The graph can't run at every size of its profiles.", NARROW_PROFILES),
    _KnownMessage(
        "[Oo]ut ?[Oo]f ?[Mm]emory|insufficient (workspace|memory)|exceeds.* (memory|workspace)",
        "The builder ran out of memory.",
        "Lower the max sizes in `profiles`, free the GPU, or change the limit: `options: {workspace: 8GiB}`.",
    ),
    _KnownMessage(
        "volume exceeds|exceeds .*2\\^31|Tensor volume",
        "A tensor has more elements than TensorRT can address.",
        "Lower the max sizes in `profiles`.",
    ),
    _KnownMessage(
        "nbDims == 4.*addGridSample",
        "This builder samples grids in two dimensions only.",
        "TensorRT-RTX 1.7 takes three: upgrade the builder.",
    ),
    _KnownMessage(
        r"CHECK\(dtype == myelinTypeFloat",
        "This builder has no convolution for the graph's quantised type. TensorRT-RTX 1.4 lacks int8 ones.",
        "Upgrade to TensorRT-RTX 1.7, use `builder: tensorrt`, or build from the float model in fp16.",
    ),
    _KnownMessage(
        "cannot be quantized by",
        "This builder takes an int8 tensor only as quantised values, for a DequantizeLinear to read.",
        "Upgrade to TensorRT-RTX 1.7, or make that tensor int32.",
    ),
    _KnownMessage(
        "check_turing_op_compatibility",
        "TensorRT-RTX has no kernel for this on Turing (sm75), which lacks fp32 matrix products among others.",
        "Build that target in fp16, as in `targets: {turing: {precisions: [fp16]}}`, with no `convert.keep_fp32`.",
    ),
    _KnownMessage(
        "Strided & Dilated Deconv",
        "This builder can't run a ConvTranspose that has both strides and dilations.",
        "Use a larger kernel with zeros in the gaps, and no dilation.",
    ),
    _KnownMessage(
        "Could not find any implementation|No matching rules found",
        "The builder has no kernel for this, at this precision, on this GPU.",
        f"Try another precision, `convert.keep_fp32` for these nodes, or a larger `options.workspace`. {RUN_DIAGNOSE}",
    ),
    _KnownMessage(
        "transformationMode ==",
        "This builder can't resize with this `coordinate_transformation_mode`.",
        "Fix the sizes on both sides of this node, and any `roi`, and it is rewritten as matrix products.",
    ),
    _KnownMessage(
        "MyelinCheckException",
        "TensorRT took the graph, and then a check inside its compiler failed. That is a fault of TensorRT.",
        f"Try another version of the builder, or write the nodes at fault in another way. {RUN_DIAGNOSE}",
    ),
]


def interpret(message: str, node: gs.Node | None = None) -> Finding:
    """The cause and the advice for one of TensorRT's messages. `node` is the node that it is about, if any."""
    for known in _KNOWN_MESSAGES:
        if re.search(known.pattern, message):
            return Finding(node, known.cause, known.advice)
    if sentence := _UNSUPPORTED_SENTENCE.search(message):
        return Finding(node, sentence[1], f"{REPLACE_OPERATOR}. {RUN_DIAGNOSE}")
    return Finding(node, UNRECOGNISED, RUN_DIAGNOSE)


def fault_lines(log: Sequence[str]) -> list[str]:
    """The lines of TensorRT's log that tell of a fault."""
    return [line for line in log if _FAULT.search(line)]
