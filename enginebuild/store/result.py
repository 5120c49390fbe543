"""What a step made, and under which discovered inputs."""

import re
from typing import Any, NamedTuple

from enginebuild.store.digests import is_digest


class Result(NamedTuple):
    files: dict[str, str] = {}
    """Each file's name and digest."""
    facts: dict[str, Any] = {}
    trace: dict[str, str] = {}
    """The inputs that the step discovered, with their values. The result holds while they all do."""
    warnings: list[str] = []
    seconds: float = 0.0

    def to_json(self) -> dict[str, Any]:
        return self._asdict()

    @classmethod
    def from_untrusted(cls, value: Any) -> "Result":
        """Read what another machine wrote. Raises ValueError unless it is well formed and names no path."""
        kinds: dict[str, Any] = {"files": dict, "facts": dict, "trace": dict, "warnings": list, "seconds": (int, float)}
        if not isinstance(value, dict) or not all(isinstance(value.get(k), kind) for k, kind in kinds.items()):
            raise ValueError("not a result")
        result = cls(**{name: value[name] for name in kinds})
        if not all(is_plain_name(name) and is_digest(digest) for name, digest in result.files.items()):
            raise ValueError("a file has a bad name or digest")
        if not all(isinstance(text, str) for text in (*result.trace.values(), *result.warnings)):
            raise ValueError("a trace or a warning is not text")
        return result


def is_plain_name(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*", name, re.ASCII) is not None
