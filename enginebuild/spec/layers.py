"""Sections laid over each other, each key remembering which one it came from."""

from dataclasses import dataclass
from typing import Any

from enginebuild.spec import schema
from enginebuild.spec.documents import Placed
from enginebuild.spec.problems import Problems

_SOURCES = ("torch", "huggingface", "onnx")
_UNSET = schema.Model()


@dataclass(frozen=True)
class Layers:
    placed: list[Placed[Any]]
    """The last one wins."""
    problems: Problems

    def __getitem__(self, key: str) -> Any:
        value = self.origin(key).value
        return getattr(value if key in value.model_fields_set else _UNSET, key)

    def origin(self, key: str) -> Placed[Any]:
        """The layer that sets `key`; if none does, the one where it should be written."""
        setting = [layer for layer in self.placed if key in layer.value.model_fields_set]
        return (setting or [layer for layer in self.placed if isinstance(layer.value, schema.Model)])[-1]

    def complain(self, key: str, message: str, *deeper: Any) -> None:
        self.origin(key).complain(self.problems, message, key, *deeper)

    def source(self) -> str | None:
        """Which key is the model's source. A later layer's replaces an earlier one's."""
        for layer in reversed(self.placed):
            named = [key for key in _SOURCES if key in layer.value.model_fields_set]
            if len(named) > 1:
                layer.complain(self.problems, f"a model has one source: remove {' or '.join(named)}", named[-1])
                return None
            if named:
                return named[0]
        self.placed[-1].complain(self.problems, "add a source: `torch`, `huggingface` or `onnx`")
        return None
