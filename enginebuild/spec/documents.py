"""Read a spec file and those that it includes, and validate each key on its own."""

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import ValidationError

from enginebuild.errors import UsageError
from enginebuild.spec import matches, reader, schema
from enginebuild.spec.problems import Problems

T = TypeVar("T")

MAX_FILES = 1000


@dataclass(frozen=True)
class Placed(Generic[T]):
    """A validated section, and where it stands."""

    value: T
    file: str
    document: Any
    keys: tuple[str, ...]

    def complain(self, problems: Problems, message: str, *keys: Any) -> None:
        problems.add(self.file, self.document, (*self.keys, *keys), message)


@dataclass
class Documents:
    root: Path
    problems: Problems
    main: Placed[schema.Document] | None = None
    models: dict[str, Placed[schema.Model]] = field(default_factory=dict)
    targets: dict[str, Placed[schema.Target]] = field(default_factory=dict)
    invalid: set[tuple[Any, ...]] = field(default_factory=set)
    """The models, targets and defaults that were set aside, so that the rest can still be checked."""
    digests: dict[str, str] = field(default_factory=dict)
    globs: dict[str, list[str]] = field(default_factory=dict)

    def read(self, file: str) -> None:
        if len(self.digests) >= MAX_FILES:
            raise UsageError(f"{self.problems.shown(file)}: a spec may include {MAX_FILES:,} files")
        with (self.root / file).open("rb") as stream:
            data = stream.read(reader.MAX_BYTES + 1)
        self.digests[file] = hashlib.sha256(data).hexdigest()
        try:
            document = reader.read(data, file)
        except UsageError as error:
            raise UsageError(str(error).replace(f"{file}:", f"{self.problems.shown(file)}:")) from None
        value = self._validate(file, document, schema.Included if self.main else schema.Document)
        self.main = self.main or Placed(value, file, document, ())
        self._register(self.models, Placed(value.models, file, document, ("models",)))
        self._register(self.targets, Placed(value.targets, file, document, ("targets",)))
        for pattern in value.include:
            self.globs[pattern] = matches(self.root, pattern)
            if not self.globs[pattern]:
                self.problems.add(file, document, ["include"], f"no file matches {pattern}")
            for included in self.globs[pattern]:
                if not any(os.path.samefile(self.root / included, self.root / seen) for seen in self.digests):
                    self.read(included)

    def _validate(self, file: str, document: Any, kind: type[schema.Included]) -> Any:
        try:
            return kind.model_validate(document)
        except ValidationError as error:
            self.problems.add_invalid(file, document, kind, error)
            spots = {e["loc"][: 2 if e["loc"][:1] in (("models",), ("targets",)) else 1] for e in error.errors()}
        self.invalid |= spots
        if () in spots:
            return kind()
        rest = {key: value for key, value in document.items() if (key,) not in spots}
        for group in {"models", "targets"} & {key for key, value in rest.items() if value}:
            rest[group] = {name: value for name, value in rest[group].items() if (group, name) not in spots}
        return kind.model_validate(rest)

    def _register(self, known: dict[str, Placed[T]], group: Placed[dict[str, T]]) -> None:
        folded = {name.lower(): name for name in known}
        for name, value in group.value.items():
            if twin := folded.get(name.lower()):
                same = "is already defined in" if twin == name else f"would share a file name with {twin!r}, in"
                group.complain(self.problems, f"{same} {self.problems.shown(known[twin].file)}: rename one", name)
            else:
                folded[name.lower()] = name
                known[name] = Placed(value, group.file, group.document, (*group.keys, name))
