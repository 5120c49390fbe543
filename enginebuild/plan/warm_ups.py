"""The warm-ups of the steps that load a PyTorch model: the work that they begin with, and can share.

A warm-up may only move forward what the step would do anyway, and never past the user's code. That code may set a
variable that a library reads as it is imported, or bring a module of its own under a library's name.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from enginebuild.core.messages import WarmUp
    from enginebuild.plan.sources.base import Origin, SourceLocation

_TORCH: WarmUp = {"imports": ["torch", "enginebuild.pytorch"], "traced": False}
_REFERENCE: WarmUp = {"imports": ["enginebuild.steps.reference"], "traced": False}
_EXPORTER: WarmUp = {
    "imports": [
        "enginebuild.pytorch.translations",
        "onnxscript.function_libs.torch_lib.ops",
        "torch.onnx._internal.exporter._compat",
        "torch._functorch.partitioners",
    ],
    "traced": True,
}
"""What torch's dynamo exporter imports when it is first called."""


def for_export(source: SourceLocation, origin: Origin, declared: tuple[str, ...], is_checked: bool) -> list[WarmUp]:
    """`declared` has the model's `deps` and `env`. `is_checked` says whether a reference may need the same model."""
    if _runs_user_code(source):
        return [*_libraries(source), _model(source, origin, declared)] if is_checked else _libraries(source)
    if source.model.export.get("exporter") == "torchscript":
        return _libraries(source)
    return [*_libraries(source), _EXPORTER]


def for_reference(source: SourceLocation, origin: Origin, declared: tuple[str, ...]) -> list[WarmUp]:
    return [*_libraries(source), _model(source, origin, declared) if _runs_user_code(source) else _REFERENCE]


def _runs_user_code(source: SourceLocation) -> bool:
    """Whether loading the model may run code of the user's.

    If so, the model's steps share one load of it. If not, they share their imports with other models' steps.
    """
    return not source.library_modules or source.model.wrap is not None


def _libraries(source: SourceLocation) -> list[WarmUp]:
    if not source.library_modules:
        return [_TORCH]
    return [_TORCH, {"imports": source.library_modules, "traced": True}]


def _model(source: SourceLocation, origin: Origin, declared: tuple[str, ...]) -> WarmUp:
    return {
        "function": "enginebuild.pytorch.loading:warm_up",
        "params": origin.torch,
        "traced": True,
        "owner": [source.model.name, {name: result.files for name, result in origin.inputs.items()}],
        "reads": origin.reads + declared,
    }
