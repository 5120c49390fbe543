"""Wrap any way of calling a model as one module, from a list of tensors to a tuple of tensors."""

import functools
import inspect
import itertools
from collections.abc import Callable
from inspect import Parameter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from enginebuild.accuracy import cases
from enginebuild.common import faults
from enginebuild.common.contracts import TorchModel
from enginebuild.errors import StepError
from enginebuild.pytorch import devices, nesting, output_names

Outputs = dict[str, torch.Tensor]

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_NAMED = (*_POSITIONAL, Parameter.KEYWORD_ONLY)


class Flat(torch.nn.Module):  # type: ignore[misc]
    """The user's model with flat inputs and outputs: what the exporters trace and the reference step runs.

    Call `bind` first. The names `model` and `tensors` get into the exported ONNX, so renaming either would rebuild
    every user's engines.
    """

    def __init__(self, module: torch.nn.Module, description: TorchModel) -> None:
        super().__init__()
        self.model = module
        self.training = False
        self.watcher: Callable[[Callable[[], Outputs]], Outputs] | None = None
        """If it is set, it is given each call of the model to make."""
        self._method = description["call"].get("method")
        self._constants = description["call"].get("kwargs", {})
        self._wanted_outputs = description["outputs"]
        self._names: list[str] = []
        self._layout: nesting.Layout = "flat"
        self._other_layouts: list[nesting.Layout] = []
        """What else the dots in the names may mean. It is empty once the model has run."""
        self._arguments: list[str | None] = []
        """For each input or container of inputs, the argument that it is passed as. None stands for one of *args."""
        self._by_position: list[Parameter] = []
        """The callee's first parameters, which are passed by position."""

    @property
    def device(self) -> torch.device:
        return next((parameter.device for parameter in self.parameters()), torch.device("cpu"))

    def bind(self, names: list[str]) -> None:
        """Decide which argument each input is: the one of the same name if there is one, else the next free one."""
        named = [each.name for each in _parameters(self._callee()) if each.kind in _NAMED]
        self._names = names
        suitable: list[nesting.Layout] = []
        errors = []
        for layout in nesting.layouts(names, named):
            try:
                self._bind_as(layout)
                suitable.append(layout)
            except StepError as error:
                errors.append(error)
        if not suitable:
            raise errors[0]
        self._bind_as(suitable[0])
        self._other_layouts = suitable[1:]

    def _bind_as(self, layout: nesting.Layout) -> None:
        parameters = _parameters(self._callee())
        positional = [parameter for parameter in parameters if parameter.kind in _POSITIONAL]
        self._layout = layout
        self._arguments = self._match_arguments(list(nesting.gather(dict.fromkeys(self._names), layout)), parameters)
        for parameter in positional:
            is_given = parameter.name in self._arguments or parameter.name in self._constants
            if parameter.default is Parameter.empty and not is_given:
                fix = "add it to `inputs`, or to `call.kwargs`"
                raise StepError(f"the model needs the argument {parameter.name!r}: {fix}")
        if None in self._arguments:
            self._by_position = positional  # all that come before *args
        else:
            # Forward hooks see only positional arguments, so every input that can be passed by position is.
            self._by_position = list(itertools.takewhile(lambda each: each.name in self._arguments, positional))

    def omitted_arguments(self) -> set[str]:
        """The named arguments that the model takes, and that are neither bound to an input nor constant."""
        taken = {parameter.name for parameter in _parameters(self._callee()) if parameter.kind in _NAMED}
        return taken - set(self._arguments) - set(self._constants)

    def forward(self, tensors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return tuple(self.named_outputs(tensors).values())

    def named_outputs(self, tensors: list[torch.Tensor]) -> Outputs:
        """Call the model on one tensor for each bound input."""
        if torch.compiler.is_dynamo_compiling() or self.watcher is None:
            return self._call(tensors)
        return self.watcher(lambda: self._call(tensors))

    def _call(self, tensors: list[torch.Tensor]) -> Outputs:
        keywords = dict(self._constants)
        star_args = []
        gathered = nesting.gather(dict(zip(self._names, tensors, strict=True)), self._layout)
        for argument, value in zip(self._arguments, gathered.values(), strict=True):
            if argument is None:
                star_args.append(value)
            elif isinstance(value, dict) and isinstance(keywords.get(argument), dict):
                keywords[argument] = keywords[argument] | value
            else:
                keywords[argument] = value
        args = [keywords.pop(parameter.name, parameter.default) for parameter in self._by_position]
        returned = self._callee()(*args, *star_args, **keywords)
        return output_names.name_tensors(returned, self._wanted_outputs)

    def run(self, arrays: list[NDArray[Any]]) -> cases.Arrays:
        """Like `named_outputs`, from and to numpy's arrays."""
        if not self._other_layouts:
            return devices.with_cpu_fallback(lambda: self._run(arrays))
        layouts = [self._layout, *self._other_layouts]
        errors = []
        for layout in layouts:
            self._bind_as(layout)
            try:
                outputs = devices.with_cpu_fallback(lambda: self._run(arrays))
            except Exception as error:  # the model may refuse a list, a dict or a tensor in any way
                faults.raise_if_machine_fault(error)
                errors.append(error)
            else:
                self._other_layouts = []
                return outputs
        self._bind_as(layouts[0])
        raise errors[0]

    def tensors(self, arrays: list[NDArray[Any]]) -> list[torch.Tensor]:
        """Copies of the arrays, where the model is. The model may edit its inputs."""
        return [to_tensor(array.copy()).to(self.device) for array in arrays]

    def _run(self, arrays: list[NDArray[Any]]) -> cases.Arrays:
        with torch.no_grad():
            outputs = self.named_outputs(self.tensors(arrays))
        return {name: to_array(tensor) for name, tensor in outputs.items()}

    def _match_arguments(self, names: list[str], parameters: list[Parameter]) -> list[str | None]:
        kinds = {parameter.kind for parameter in parameters}
        positional = [parameter.name for parameter in parameters if parameter.kind in _POSITIONAL]
        keyword_only = [parameter.name for parameter in parameters if parameter.kind == Parameter.KEYWORD_ONLY]
        free = [name for name in positional if name not in names and name not in self._constants]
        arguments = []
        for name in names:
            argument: str | None
            if name in positional or name in keyword_only:
                argument = name
            elif free:
                argument = free.pop(0)
            elif Parameter.VAR_POSITIONAL in kinds:
                argument = None
            elif Parameter.VAR_KEYWORD in kinds:
                argument = name
            else:
                takes = ", ".join(parameter.name for parameter in parameters)
                raise StepError(f"the model has no argument for the input {name!r}: it takes {takes}")
            arguments.append(argument)
            print(f"the input {name} is passed as {argument or 'one of *args'}")
        return arguments

    def _callee(self) -> Any:
        """The model, or the method or submodule that `call.method` names."""
        if not self._method:
            return self.model
        try:
            return functools.reduce(getattr, self._method.split("."), self.model)
        except AttributeError as error:
            submodules = ", ".join(name for name, _ in self.model.named_children())
            raise StepError(f"`call.method`: {error}. Its submodules are {submodules or 'none'}") from None


def _parameters(callee: Any) -> list[Parameter]:
    function = callee.forward if isinstance(callee, torch.nn.Module) else callee
    if schema := getattr(function, "schema", None):  # TorchScript, whose first argument is `self`
        return [Parameter(each.name, Parameter.POSITIONAL_OR_KEYWORD, default=None) for each in schema.arguments[1:]]
    return list(inspect.signature(function).parameters.values())


def to_tensor(array: NDArray[Any]) -> torch.Tensor:
    """torch.from_numpy, for bfloat16 too."""
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(array)


def to_array(tensor: torch.Tensor) -> NDArray[Any]:
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.float().numpy(), cases.dtype("bfloat16"))
    return np.array(tensor.numpy())
