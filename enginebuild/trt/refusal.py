"""What TensorRT said when it would not build a graph, kept as data so that diagnosis/ can find the nodes at fault."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from enginebuild.common.contracts import RefusedNodes
from enginebuild.errors import StepError
from enginebuild.trt.runtime.library import Log

_NO_DRIVER = ("CUDA driver version is insufficient", "no CUDA-capable device")
"""TensorRT's words for a machine with no GPU."""

_OPERATOR_FAULTS = {
    "Attention": "Attention operation was not supported by a dedicated kernel",
    "Constant": r"Quantized constant \(.*\) is only allowed before|unsupported datatype .* when importing initializer",
    "TensorScatter": "kVCacheUpdateLayer",
    "TopK": r"(?:ITopKLayer .+?: |self-consistent\. )((.+?)(?:_\d+)?): K exceeds the maximum",
}
"""Refusals in which the parser names no operator, but which are as sure to happen again.

Each group may be a node's name: some versions add a number to it.
"""


class ParserError(NamedTuple):
    """One error of TensorRT's ONNX parser. `node` and `operator` may be empty."""

    node: str
    operator: str
    description: str

    def __str__(self) -> str:
        if self.node or self.operator:
            return f"parser, at {self.node} [{self.operator}]: {self.description}"
        return self.description


@dataclass(frozen=True)
class Complaints:
    """All that TensorRT said against a graph, in its own words."""

    parser_errors: list[ParserError] = field(default_factory=list)
    log: list[str] = field(default_factory=list)
    """The logger's errors and warnings, apart from those about the driver."""
    driver_errors: list[str] = field(default_factory=list)
    """The logger's errors that say there is no GPU. Empty if there is any other error."""

    @classmethod
    def of(cls, log: Log, parser_errors: list[ParserError]) -> "Complaints":
        """Without a GPU, RTX follows a real error with one about the driver. That would mislead, so it is dropped."""
        errors = list(dict.fromkeys(log.errors))
        driver_errors = [text for text in errors if any(words in text for words in _NO_DRIVER)]
        other_lines = [text for text in log.complaints if text not in driver_errors]
        if parser_errors or errors != driver_errors:
            return cls(parser_errors, other_lines)
        return cls(parser_errors, other_lines, driver_errors)

    @property
    def whole_log(self) -> list[str]:
        return self.log + self.driver_errors

    def refused_nodes(self) -> RefusedNodes:
        """The nodes and operators that the parser named. If it named none, those that `_OPERATOR_FAULTS` tell of."""
        names = {error.node for error in self.parser_errors if error.node}
        operators = {error.operator for error in self.parser_errors if error.operator}
        if not operators:
            for operator, pattern in _OPERATOR_FAULTS.items():
                if match := re.search(pattern, "\n".join(self.log)):
                    operators.add(operator)
                    names.update(match.groups())
        return {"nodes": sorted(names), "operators": sorted(operators)}


class Refusal(StepError):
    """TensorRT will not make a sound engine of this graph. The message is `summary`, then TensorRT's own words."""

    def __init__(self, summary: str, complaints: Complaints) -> None:
        self.complaints = complaints
        lines = [summary]
        lines += [str(error) for error in complaints.parser_errors]
        lines += complaints.log
        lines += [f"(this may be only because there is no GPU) {text}" for text in complaints.driver_errors]
        super().__init__("\n  ".join(lines))
