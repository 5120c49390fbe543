"""torch.onnx's two exporters. Each writes bytes that depend on the graph alone, and not on paths or line numbers."""

import ast
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch

from enginebuild.common import shapes
from enginebuild.common.filenames import MODEL
from enginebuild.errors import StepError
from enginebuild.pytorch import programs

if TYPE_CHECKING:
    from enginebuild.pytorch.kept import Keeper

Bounds = dict[str, list[int]]
"""The least and greatest size of each dimension that the model's code limits."""

_UNBOUNDED = 2**31


class UnusedInput(StepError):
    """The exported graph ignores an input. No other exporter would do better."""


@dataclass(frozen=True)
class Traceable:
    """A model with example inputs, ready for either exporter."""

    model: torch.nn.Module
    """It takes `tensors` as its one argument."""
    tensors: list[torch.Tensor]
    inputs: dict[str, list[shapes.Dim]]
    """The name and shape of each of `tensors`."""
    outputs: list[str]
    opset: int
    keeper: "Keeper | None" = None
    """What keeps the dynamo exporter's traced program for other weights, if anything does."""


def dynamo(traceable: Traceable, folder: Path) -> Bounds:
    """Export into `folder`. Every named dimension is left unbounded, so that no profile is in the step's key."""
    import onnx_ir

    from enginebuild.pytorch import shortcuts

    with shortcuts.applied():
        model, bounds = _through_keeper(traceable, traceable.keeper) if traceable.keeper else _trace(traceable)
    used = {value.name for value in model.graph.inputs if value.uses() or value.is_graph_output()}
    _check_inputs_are_used(traceable, used)
    _drop_metadata(model)
    _rename_clashing_values(model)
    onnx_ir.save(model, folder / MODEL, external_data="weights.data")
    return bounds


def _through_keeper(traceable: Traceable, keeper: "Keeper") -> tuple[Any, Bounds]:
    """As `_trace`, but from a kept program. If there is none, one is kept first."""
    program = keeper.find()
    optimise = torch.onnx.ONNXProgram.optimize

    def keep_or_optimise(exported: Any) -> None:
        nonlocal program
        program = keeper.keep(exported, _bounds(exported.exported_program, traceable))
        if program is None:
            optimise(exported)

    if program is None:
        # `optimize=False` can't serve: versions of torch differ in whether they name the inputs before or after that.
        with (
            mock.patch.object(torch.onnx.ONNXProgram, "optimize", keep_or_optimise),
            mock.patch.object(traceable.model, "watcher", keeper.watch_tracing),
        ):
            traced = _trace(traceable)
        if program is None:
            return traced
    exported = torch.onnx.ONNXProgram(program.model, None)
    exported.optimize()
    graph = exported.model.graph
    for values, names in ((graph.inputs, traceable.inputs), (graph.outputs, traceable.outputs)):
        for value, name in zip(values, names, strict=False):
            value.name = name
    return exported.model, program.bounds


def _trace(traceable: Traceable) -> tuple[Any, Bounds]:
    """torch's own export, as an onnx_ir model."""
    from torch.fx import config

    from enginebuild.pytorch import translations

    if hasattr(config, "do_not_emit_stack_traces"):  # stack traces take time, and would be dropped
        config.do_not_emit_stack_traces = True
    dynamic = [dict.fromkeys(_dynamic_axes(shape), torch.export.Dim.DYNAMIC) for shape in traceable.inputs.values()]
    dynamic_shapes = (dynamic,) if any(dynamic) else None
    exported = torch.onnx.export(
        traceable.model,
        (traceable.tensors,),
        dynamic_shapes=dynamic_shapes,
        input_names=list(traceable.inputs),
        output_names=traceable.outputs,
        opset_version=traceable.opset,
        dynamo=True,
        custom_translation_table=translations.TABLE,
        verbose=False,
    )
    if "Draft" in str(getattr(exported, "_capture_strategy", "")):
        # torch 2.8's last resort follows whichever branch the example takes. An ordinary export raises the cause.
        torch.export.export(traceable.model, (traceable.tensors,), dynamic_shapes=dynamic_shapes)
        raise StepError("torch could only make a draft of the graph, which may hold for its example alone")
    return exported.model, _bounds(exported.exported_program, traceable)


def torchscript(traceable: Traceable, folder: Path) -> Bounds:
    """Export into `folder`. This exporter finds no bounds."""
    from enginebuild.graphs import files

    dynamic_axes = {}
    for name, shape in traceable.inputs.items():
        dynamic_axes[name] = {axis: f"{name}_{axis}" for axis in _dynamic_axes(shape)}
    model = traceable.model
    for submodule in model.modules():
        if isinstance(submodule, torch.fx.GraphModule):
            submodule.validate_inputs = False  # in torch 2.8, an exported program's check of sizes can't be traced
    if any(isinstance(submodule, torch.jit.ScriptModule) for submodule in model.modules()):
        model = torch.jit.trace(model, (traceable.tensors,), check_trace=False)
    parts = folder / "parts"  # torch writes a large model as one file for each weight
    parts.mkdir(exist_ok=True)
    torch.onnx.export(
        model,
        (traceable.tensors,),
        str(parts / MODEL),
        input_names=list(traceable.inputs),
        output_names=traceable.outputs,
        dynamic_axes=dynamic_axes,
        opset_version=traceable.opset,
        dynamo=False,
    )
    graph = files.read(parts / MODEL)
    _check_inputs_are_used(traceable, {tensor.name for tensor in graph.inputs})
    files.write(graph, folder / MODEL)
    return {}


EXPORTERS: dict[str, Callable[[Traceable, Path], Bounds]] = {"dynamo": dynamo, "torchscript": torchscript}
"""By the name that `export.exporter` gives."""


def _dynamic_axes(shape: list[shapes.Dim]) -> list[int]:
    return [axis for axis, dim in enumerate(shape) if isinstance(dim, str)]


def _check_inputs_are_used(traceable: Traceable, used: set[str]) -> None:
    for name in traceable.inputs:
        if name not in used:
            raise UnusedInput(
                f"the exported graph does not use the input {name!r}. Remove it from `inputs`; or, if the model "
                "turns it into a Python number, keep it a tensor: its value would otherwise be baked in"
            )


def _drop_metadata(model: Any) -> None:
    """Drop an onnx_ir model's metadata, which holds paths, line numbers and class names.

    A node's module is worth keeping, so it goes into the node's name: `/encoder/conv/Conv_3`.
    """
    model.metadata_props.clear()
    numbers = itertools.count()
    for graph in (*model.graphs(), *model.functions.values()):
        graph.metadata_props.clear()
        initializers = getattr(graph, "initializers", {})  # a function has none
        for value in (*graph.inputs, *initializers.values()):
            value.metadata_props.clear()
        for node in graph:
            node.name = f"{_module_path(node)}/{node.op_type}_{next(numbers)}"
            node.metadata_props.clear()
            for value in node.outputs:
                value.metadata_props.clear()


def _module_path(node: Any) -> str:
    """`/encoder/conv` for a node whose scopes are `["", "model", "model.encoder.conv", "conv2d"]`."""
    scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
    if len(scopes) < 2:
        return ""
    _flat_attribute, *parts = scopes[-2].split(".")
    return "".join(f"/{part}" for part in parts)


def _rename_clashing_values(model: Any) -> None:
    """torch names values after operators, and does not notice when an output is called `embedding` or `sum` too."""
    inputs_and_outputs = {value.name: value for value in (*model.graph.inputs, *model.graph.outputs)}
    for graph in model.graphs():
        for node in graph:
            for value in node.outputs:
                if value.name in inputs_and_outputs and inputs_and_outputs[value.name] is not value:
                    value.name += "/inner"


def _bounds(program: torch.export.ExportedProgram, traceable: Traceable) -> Bounds:
    """The upper bounds that the model's code put on dimensions, by a branch or by the length of a table."""
    fakes = programs.placeholder_values(program)
    bounds: Bounds = {}
    for placeholder, shape in zip(program.graph_signature.user_inputs, traceable.inputs.values(), strict=False):
        traced_shape = getattr(fakes.get(placeholder), "shape", ())
        for dim, size in zip(shape, traced_shape, strict=False):
            if not isinstance(size, torch.SymInt):
                continue
            limits = program.range_constraints.get(size.node.expr)
            if limits is None or limits.upper >= _UNBOUNDED:
                continue
            factors = dict(shapes.terms(dim))
            constant = factors.pop("", 0)
            if len(factors) == 1:  # solve factor * name + constant <= upper
                name, factor = factors.popitem()
                bounds[name] = [0, (int(limits.upper) - constant) // factor]
    return bounds
