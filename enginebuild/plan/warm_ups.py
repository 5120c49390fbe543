"""The warm-ups of the steps that load a PyTorch model: the work that they begin with, and can share.

A warm-up may only move forward what the step would do anyway, and never past the user's code. That code may set a
variable that a library reads as it is imported, or bring a module of its own under a library's name.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable
from typing import TYPE_CHECKING

from enginebuild.spec.resolved import code_files

if TYPE_CHECKING:
    from enginebuild.core.messages import WarmUp
    from enginebuild.plan.sources.base import Origin, SourceLocation
    from enginebuild.spec.resolved import Model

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


def shared_files(models: Iterable[Model]) -> set[str]:
    """The files that have the factories of several models."""
    counts = Counter(file for model in models for file in code_files(model.source.get("factory")))
    return {file for file, count in counts.items() if count > 1}


class WarmUps:
    """Those of one model. `declared` has its `deps` and `env`, and `shared` is the spec's `shared_files`."""

    def __init__(self, source: SourceLocation, declared: tuple[str, ...], shared: Container[str]) -> None:
        self._source = source
        self._declared = declared
        self._shared = shared

    def for_export(self, origin: Origin, is_checked: bool) -> list[WarmUp]:
        """`is_checked` says whether a reference may need the same model."""
        if self._runs_user_code():
            return [*self._libraries(), self._model(origin)] if is_checked else self._libraries()
        if self._source.model.export.get("exporter") == "torchscript":
            return self._libraries()
        return [*self._libraries(), _EXPORTER]

    def for_reference(self, origin: Origin) -> list[WarmUp]:
        return [*self._libraries(), self._model(origin) if self._runs_user_code() else _REFERENCE]

    def _runs_user_code(self) -> bool:
        """Whether loading the model may run code of the user's.

        If so, the model's steps share one load of it. If not, they share their imports with other models' steps.
        """
        return not self._source.library_modules or self._source.model.wrap is not None

    def _libraries(self) -> list[WarmUp]:
        if self._source.library_modules:
            return [_TORCH, {"imports": self._source.library_modules, "traced": True}]
        for file in code_files(self._source.model.source.get("factory")):
            if file in self._shared:  # otherwise its warm process would take memory, and serve no other model
                function = "enginebuild.pytorch.loading:warm_up_libraries"
                return [_TORCH, {"function": function, "params": file, "traced": True, "reads": [f"code:{file}"]}]
        return [_TORCH]

    def _model(self, origin: Origin) -> WarmUp:
        return {
            "function": "enginebuild.pytorch.loading:warm_up",
            "params": origin.torch,
            "traced": True,
            "owner": [self._source.model.name, {name: result.files for name, result in origin.inputs.items()}],
            "reads": origin.reads + self._declared,
        }
