"""Find where a model's Python code reads a tensor while TorchScript traces it.

The tracer records only operations on tensors. What Python reads from one, as in `if x.max() > 10` or `x.item()`, stays
as it was for the example, and random inputs may never show that. torch's own warning can't serve: it is the same for
every `assert x.shape[1] == 3`, and `range(x)` gets none. So each read is followed back through the traced graph.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from enginebuild.pytorch import lines

Origin = Literal["value", "count", "size"]
"""What a read depends on.

value: the values of an input.
count: how many elements those values select, as in `len(x[x > 0])`.
size:  only sizes and constants.
"""

_CONVERSIONS = {"__bool__", "__int__", "__float__", "__index__", "__complex__", "item", "tolist", "is_nonzero"}
_CONVERSIONS |= {"numpy", "__array__", "__dlpack__", "equal", "allclose", "__contains__"}
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}
"""They copy the numbers out of a list of tensors."""
_LENGTHS = {"__len__", "unbind"}
"""They read the length of an axis. A `for` over a tensor calls `unbind`."""

_SIZES = {"size", "numel", "dim", "_shape_as_tensor"}
_FILLS = {"zeros_like", "ones_like", "empty_like", "full_like", "new_zeros", "new_ones", "new_empty", "new_full"}
"""The values of their first operand don't matter."""
_IMITATIONS = {"type_as", "expand_as", "view_as", "reshape_as", "to"}
"""Only the values of their first operand matter."""
_SELECTIONS = {"nonzero", "nonzero_numpy", "argwhere", "masked_select", "nms", "bincount", "_unique2", "unique_dim"}
_SELECTIONS |= {"unique_consecutive"}
_SCATTERS = {"index_put", "index_add", "index_copy", "index_fill", "scatter", "scatter_add", "masked_scatter"}
"""They have the shape of their first operand."""
_VIEWS = {"select", "slice", "narrow", "view", "reshape", "permute", "transpose", "squeeze", "unsqueeze", "flatten"}


@dataclass(frozen=True)
class Read:
    """One time that the model's code took something out of a tensor."""

    stack: lines.Stack
    origin: Origin
    result: object
    """The number or truth value that Python got, if it was one."""

    def is_like(self, other: "Read") -> bool:
        return (self.stack[0], self.result) == (other.stack[0], other.result)


def find(export: Callable[[torch.nn.Module], object], model: torch.nn.Module) -> list[Read]:
    """The reads that may change the outputs, in order. `export` traces a module, and is stopped once it has."""
    watched = _Watched(model)
    with contextlib.suppress(_Traced):
        export(watched)
    reporting = {line for line in {read.stack[0] for read in watched.reads} if line.only_reports()}
    return [read for read in watched.reads if read.stack[0] not in reporting]


class _Traced(BaseException):
    """Stops an export at the end of its trace."""


@dataclass(frozen=True)
class _Note:
    """A read whose origin is not yet known. Values of the graph are given by their numbers."""

    stack: lines.Stack
    values: list[int]
    result: object = None
    is_length: bool = False
    constant: Any = None
    """The constant that `.data` put into the graph. It matters only if the graph uses it."""


class _Watched(torch.nn.Module):  # type: ignore[misc]
    """Runs a model under the tracer, and keeps its reads."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model
        self.training = False
        self.reads: list[Read] = []

    def forward(self, tensors: list[torch.Tensor]) -> None:
        flow = _Flow({_number(tensor) for tensor in tensors})
        with _Noting() as noting:
            returned = {_number(tensor) for tensor in self.model(tensors)}
        for node in _nodes(torch._C._get_tracing_state().graph()):
            flow.follow(node)
        for note in noting.notes:
            if note.constant is None or note.constant.unique() in returned or _uses_values(note.constant):
                self.reads.append(Read(note.stack, flow.origin(note), note.result))
        raise _Traced


class _Noting(TorchFunctionMode):  # type: ignore[misc]
    """Notes each read, other than those with which torch's own modules check their arguments."""

    def __init__(self) -> None:
        super().__init__()
        self.notes: list[_Note] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        is_data = name == "__get__" and getattr(func.__self__, "__name__", "") == "data"
        if name in _CONSTRUCTORS:
            operands = pytree.tree_leaves([each for each in args if isinstance(each, list | tuple)])
        elif name in _CONVERSIONS or name in _LENGTHS or is_data:
            operands = args
        else:
            return result
        values = [_number(each) for each in operands if isinstance(each, torch.Tensor)]
        if values and (stack := _callers()):
            shown = len(result) if name == "unbind" else result
            constant = torch._C._get_value_trace(result) if is_data else None
            number = shown if isinstance(shown, int | float) else None
            self.notes.append(_Note(stack, values, number, name in _LENGTHS, constant))
        return result


def _callers() -> lines.Stack:
    """The stack from the code that called a tensor's method. It is empty if that code is torch's."""
    stack = lines.of_frame(sys._getframe(2))
    while stack[0].is_torch and stack[0].file.endswith(("overrides.py", "_tensor.py")):
        stack = stack[1:]
    return () if stack[0].is_torch else stack


def _number(tensor: torch.Tensor) -> int:
    return int(torch._C._get_value_trace(tensor.detach() if tensor.requires_grad else tensor).unique())


def _nodes(block: Any) -> Iterator[Any]:
    """The tracer puts what each submodule does in a block of its own."""
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _operator(node: Any) -> str:
    return str(node.kind().partition("::")[2])


def _uses_values(value: Any) -> bool:
    return any(_operator(use.user) not in _SIZES | _FILLS for use in value.uses())


class _Flow:
    """Which values of a traced graph depend on the inputs, and how. It is given the nodes in order."""

    def __init__(self, inputs: set[int]) -> None:
        self._data = inputs
        """Those that depend on the inputs' values."""
        self._selected: set[int] = set()
        """Those whose shape does."""
        self._counts: set[int] = set()
        """Those that are computed from such a shape."""

    def origin(self, note: _Note) -> Origin:
        if note.is_length:
            return "size" if self._selected.isdisjoint(note.values) else "count"
        if not self._data.isdisjoint(note.values):
            return "value"
        return "size" if self._counts.isdisjoint(note.values) else "count"

    def follow(self, node: Any) -> None:
        operator = _operator(node)
        operands = [value.unique() for value in node.inputs()]
        results = [value.unique() for value in node.outputs()]
        if operator in _SIZES:
            if operands[0] in self._selected:
                self._counts.update(results)
            return
        if operator in _IMITATIONS:
            operands = operands[:1]
        has_data = not self._data.isdisjoint(operands[1:] if operator in _FILLS else operands)
        if has_data or operator.startswith("rand"):
            self._data.update(results)
        if has_data and operator.endswith("_"):
            self._mark_viewed(node.inputsAt(0))
        if not self._counts.isdisjoint(operands):
            self._counts.update(results)
        shaping = operands[:1] if operator.rstrip("_") in _SCATTERS else operands
        if (has_data and self._selects(node)) or not self._selected.isdisjoint(shaping):
            self._selected.update(results)

    def _mark_viewed(self, value: Any) -> None:
        """Data that is written into a view is in the tensor behind it too."""
        self._data.add(value.unique())
        if _operator(value.node()) in _VIEWS:
            self._mark_viewed(value.node().inputsAt(0))

    def _selects(self, node: Any) -> bool:
        operator = _operator(node)
        if operator == "index":
            indexes = node.inputsAt(1).node().inputs()
            return any(each.unique() in self._data and each.type().scalarType() == "Bool" for each in indexes)
        return operator in _SELECTIONS or (operator == "where" and node.inputsSize() == 1)
