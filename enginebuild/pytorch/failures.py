"""Say why no attempt at an export worked: the line of the model's code, the cause, and the next step."""

import contextlib
import re
import sys
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from enginebuild.pytorch import lines
from enginebuild.pytorch.tracing import Baked
from enginebuild.pytorch.trial import Trial

Cause = Literal["value", "count", "size", "operator", "complex", "other"]
"""The first three are as in reads.py. Then come an operator with no translation, the same on complex numbers,
and anything else.
"""

_ADVICE: dict[Cause, str] = {
    "value": (
        "Python reads a tensor's values here, so a graph would keep the example's branch or number for every input.\n"
        "Keep it a tensor: drop `.item()`, `float()` or `.numpy()`, and write a branch as "
        "`torch.where(condition, a, b)`, or as `torch.cond` if only one side may run."
    ),
    "count": (
        "Python reads a size that depends on the data here, so a graph would keep the example's for every input.\n"
        "Compute all elements and choose with `torch.where`, or take a fixed number of them with `topk`."
    ),
    "size": (
        "The code fixes a dimension that the spec leaves dynamic, as `int()`, `len()` and a loop over a size do.\n"
        "Give that dimension one number in `profiles`, or use the size as `x.shape` gives it."
    ),
    "operator": (
        "torch can't export its operator {operator} to ONNX.\n"
        "Write it with other operators, in the model or in a `wrap`, or leave that part out with `call.method`."
    ),
    "complex": (
        "The code makes complex numbers, and torch can't export all that it then does with them.\n"
        "Keep the real and imaginary parts as two tensors, in the model or in a `wrap`."
    ),
    "other": (
        "The model runs in PyTorch, but the exporter fails with {message}\n"
        "Write that part in another way, in the model or in a `wrap`, or leave it out with `call.method`."
    ),
}

_WORDS: dict[Cause, str] = {
    "value": r"data-dependent|\.numpy\(\) is not supported",
    "size": r"speciali[sz]ed|static shape",
}
_OPERATOR = r"No ONNX function found for <OpOverload\(op='([\w.]+)'|[Oo]perator '?(\w+::\w+)'? (?:to ONNX|is not)"
_TERMINAL_COLOUR = r"\x1b\[[0-9;]*m"
_ABOUT_LOGS = r"TORCH_LOGS|TORCHDYNAMO_|tlparse|draft_export|docs\.google\.com|For more (debugging|information)"


@dataclass(frozen=True)
class Failure:
    """What one attempt came to."""

    exporter: str
    cause: Cause
    stack: lines.Stack
    message: str = ""
    operator: str = ""
    is_adjusted: bool = False
    is_traced: bool = False
    """Whether we found it in a trace, as opposed to reading it from an exporter's words."""


def of(exporter: str, error: BaseException) -> Failure:
    if isinstance(error, Baked):
        return Failure(exporter, error.origin, error.stack, is_traced=True)
    chain = [error]
    while chain[-1].__cause__:
        chain.append(chain[-1].__cause__)
    stacks = (lines.of_error(link) for link in reversed(chain))
    stack = next((each for each in stacks if lines.describe(each)), ())
    text = re.sub(_TERMINAL_COLOUR, "", f"{type(chain[-1]).__name__}: {chain[-1]}").strip()
    if "complex-valued input" in text:
        return Failure(exporter, "complex", stack)
    if match := re.search(_OPERATOR, text):
        return Failure(exporter, "operator", stack, operator=(match[1] or match[2]).replace("::", "."))
    cause: Cause = next((cause for cause, words in _WORDS.items() if re.search(words, text)), "other")
    first_paragraph = text.split("\n\n")[0].splitlines()
    message = "\n".join(line for line in first_paragraph if not re.search(_ABOUT_LOGS, line))
    return Failure(exporter, cause, stack, message[:600])


def explain(every: list[Failure], trial: Trial) -> list[str]:
    """The lines of the message."""
    failure = _most_telling(every)
    if failure.cause in ("operator", "complex") and not lines.describe(failure.stack):
        failure = replace(failure, stack=_first_call(failure.operator, trial))
    advice = _ADVICE[failure.cause].format(operator=failure.operator, message=failure.message)
    return [*lines.describe(failure.stack), advice]


def _most_telling(every: list[Failure]) -> Failure:
    """The first exporter's failure once adjusted, unless a trace shows the very line that stops it."""
    own = [failure for failure in every if failure.exporter == every[0].exporter]
    lead = next((failure for failure in own if failure.is_adjusted), own[0])
    for failure in every:
        is_about_data = failure.cause != "size" and (lead.cause == "value" or not lines.describe(lead.stack))
        if failure.is_traced and failure.stack and (is_about_data or failure.cause == lead.cause):
            return failure
    return lead


def _first_call(operator: str, trial: Trial) -> lines.Stack:
    trial.reset()
    with _Finding(operator) as finding, contextlib.suppress(Exception):  # the message is worth more than its line
        trial.run(trial.sizes)
    stack: lines.Stack = finding.stack
    return stack


class _Finding(TorchDispatchMode):  # type: ignore[misc]
    """Notes where an operator such as `aten.linalg_eig` is first called. With none, the first complex result."""

    def __init__(self, operator: str) -> None:
        super().__init__()
        self._operator = operator
        self.stack: lines.Stack = ()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_complex = isinstance(result, torch.Tensor) and result.is_complex()
        is_sought = str(func.overloadpacket) == self._operator if self._operator else is_complex
        if is_sought and not self.stack:
            self.stack = lines.of_frame(sys._getframe())
        return result
