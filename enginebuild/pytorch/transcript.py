"""Note all that Python learns from tensors, from the moment that a model gets its weights.

The values of the weights can change what Python does only through what torch's functions give back: the number of
`.item()`, the truth of an `if`, the shape of `nonzero`, an exception. So two runs of the same code with equal
transcripts took the same path, and differ only in what their tensors hold.

No list of harmless functions is needed, since every result is noted. A result that can't be noted in full, such as an
array that shares a tensor's memory, makes the transcript incomplete. It then proves nothing.
"""

import contextlib
import hashlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import overrides

from enginebuild.common import faults

Value = TypeVar("Value")

PLAIN_TYPES = frozenset(
    {type(None), bool, int, float, complex, str, bytes, type(...), type(NotImplemented)}
    | {torch.Size, torch.dtype, torch.device, torch.layout, torch.memory_format}
)
"""The types whose `repr` says all about a value."""

REAL_TENSORS = (torch.Tensor, torch.nn.Parameter)
"""The exact types of tensors that have values, and no code of their own."""

_SIDE_DOORS = ("data_ptr", "const_data_ptr", "apply_", "map_", "map2_")
"""They give Python the values in another way than by returning them."""

_Observer = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
"""It is given a function of torch's with its arguments, and calls it."""


class Gap(Exception):
    """The weights may have a way into the graph that is not watched. The message says which."""


class Transcript:
    """A digest of the calls of torch's functions that were watched, with their results."""

    def __init__(self) -> None:
        self.gap: str | None = None
        """Why it is incomplete, if it is. Nothing is watched from then on."""
        self._hash = hashlib.sha256()

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()

    def give_up(self, reason: str) -> None:
        self.gap = self.gap or reason

    @contextlib.contextmanager
    def giving_up_on_errors(self) -> Iterator[None]:
        """For code that looks at the user's objects. Whatever those are, it must not fail the export."""
        try:
            yield
        except Exception as error:
            faults.raise_if_machine_fault(error)
            self.give_up(str(error) if isinstance(error, Gap) else repr(error))

    def admit(self, module: torch.nn.Module) -> None:
        """Give up on a module that would compute in another way if it were watched."""
        if any(isinstance(each, torch.nn.MultiheadAttention) for each in module.modules()):
            self.give_up("torch's MultiheadAttention leaves its fast path when it is watched")

    def note_checkpoint(self, state: Mapping[str, Any]) -> None:
        """Note all of a state dict but the values of its tensors."""
        with self.giving_up_on_errors():
            self._note([(name, _describe(value, name)) for name, value in state.items()])

    def watch(self, action: Callable[[], Value]) -> Value:
        """Call `action`, and note its calls of torch's functions."""
        self._note("watch")
        return self.observe(action, self._call)

    def observe(self, action: Callable[[], Value], observer: _Observer) -> Value:
        """Call `action`, and have `observer` make its calls of torch's functions."""
        if self.gap:
            return action()
        compiled = _compiled_frames()
        try:
            with _entered(_Observing(self, observer)):
                return action()
        finally:
            if compiled != _compiled_frames():
                self.give_up("torch.compile runs some of the model's code")

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            self._note(error)
            raise
        with self.giving_up_on_errors():
            if name in _SIDE_DOORS:
                raise Gap(f"the model's code calls `{name}`")
            arguments = [each for each in (*args, *kwargs.values()) if type(each) in PLAIN_TYPES]
            self._note((name, arguments, _describe(result, name)))
        return result

    def _note(self, value: object) -> None:
        self._hash.update(f"{value!a}\n".encode())


def _describe(value: Any, origin: str) -> object:
    """All that Python can tell of a value without another call of torch's. `origin` says what gave it."""
    if type(value) in PLAIN_TYPES:
        return value
    if is_ordinary(value):
        return layout(value)
    if isinstance(value, list | tuple):
        return [_describe(each, origin) for each in value]
    if type(value) is dict:
        return [_describe(each, origin) for each in value.items()]
    raise Gap(f"the model's code gets an object of type {type(value).__name__} from `{origin}`")


def is_ordinary(value: Any) -> bool:
    """Whether this is a dense tensor, of which `layout` says all but the values."""
    return type(value) in REAL_TENSORS and value.layout == torch.strided and not (value.is_nested or value.is_quantized)


def layout(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.storage_offset()


class _Observing(overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, transcript: Transcript, observer: _Observer) -> None:
        super().__init__()
        self._transcript = transcript
        self._observer = observer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            if torch.jit.is_tracing():  # it notes the line of each call, and fails if two traces differ in that
                self._transcript.give_up("the model's code calls `torch.jit.trace`")
            if not self._transcript.gap:
                return self._observer(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def _entered(mode: _Observing) -> Iterator[None]:
    """As `with mode`, which would end the wrong mode if the model's code entered one for good."""
    overrides._push_mode(mode)
    try:
        yield
    finally:
        later = []
        while mode in overrides._get_current_function_mode_stack():
            later.append(overrides._pop_mode())
        for each in reversed(later[:-1]):
            overrides._push_mode(each)


def _compiled_frames() -> object:
    """How many functions dynamo has compiled. Where torch does not say, no two answers are equal."""
    module = sys.modules.get("torch._dynamo.convert_frame")
    return getattr(module, "FRAME_COUNTER", object()) if module else 0
