"""From a YAML file to a resolved Spec.

    reader.py       YAML, with the file and line of every value
    schema.py       each key on its own; with sources.py, data.py, accuracy.py, dimensions.py, settings.py, values.py
    documents.py    the main file, and the files that it includes
    matrix.py       merges defaults, targets and models (layers.py) into JSON (merged.py)
    rules.py        keys read together; with data_rules.py
    problems.py     collects every mistake, and words it
    resolved.py     what the rest of the package gets
    patterns.py     the files that a path or a glob stands for
    sizes.py        from profiles to the sizes at which a model is exported and checked

Importing pydantic takes longer than a whole build with nothing to do. So a valid spec's JSON is cached, and this
module imports the modules that validate only on a miss.
"""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from enginebuild import __version__, common
from enginebuild.errors import UsageError
from enginebuild.spec.patterns import matches
from enginebuild.spec.resolved import Spec
from enginebuild.store import digests, stamps
from enginebuild.store.database import Database

if TYPE_CHECKING:
    from enginebuild.spec.merged import SpecJson

NAMES = ("engines.yaml", "engines.yml")

_CODE_FOLDERS = (os.path.dirname(__file__), os.path.dirname(common.__file__))
"""The code that decides what a spec resolves to. common/ has the tables of precisions and GPUs, for example."""


def find(given: str | os.PathLike[str] | None = None) -> Path:
    """The spec's absolute path, from a file, a folder, or nothing for the current folder."""
    place = Path(given or ".").expanduser()
    if place.is_dir():
        found = [place / name for name in NAMES if (place / name).is_file()]
        if len(found) > 1:
            raise UsageError(f"both {' and '.join(map(str, found))} exist: remove one, or choose with -f")
        if not found:
            raise UsageError(f"no {NAMES[0]} in {place.resolve()}: name one with -f, or run `enginebuild init`")
        place = found[0]
    if not place.is_file():
        raise UsageError(f"the spec {place} does not exist")
    return place.parent.resolve() / place.name


def load(path: Path, cache: Database | None = None) -> Spec:
    """The spec at `path`. If it is not valid, raises UsageError with every problem at once."""
    cache_key = f"spec/{path}"
    validator = _validator()
    try:
        cached = cache.get(cache_key) if cache else None
        if cached and cached["validator"] == validator and _files_are_unchanged(cached, path.parent):
            return Spec.from_json(path, cached)
        from enginebuild.spec import matrix

        merged = matrix.resolve(path)
    except OSError as error:
        raise UsageError(f"can't read {error.filename}: {error.strerror}") from None
    if cache and not _may_hold_password(merged):
        cache.set(cache_key, {**merged, "validator": validator})
    return Spec.from_json(path, merged)


def _validator() -> str:
    """A digest that changes whenever the same text could resolve differently: with our code, or with `~`."""
    code = sorted(entry.path for folder in _CODE_FOLDERS for entry in os.scandir(folder) if entry.name.endswith(".py"))
    return digests.of_json([__version__, os.path.expanduser("~"), [stamps.of(file) for file in code]])


def _files_are_unchanged(cached: SpecJson, root: Path) -> bool:
    if any(matches(root, pattern) != files for pattern, files in cached["globs"].items()):
        return False
    return all(digests.of_bytes((root / file).read_bytes()) == digest for file, digest in cached["digests"].items())


def _may_hold_password(merged: SpecJson) -> bool:
    """Whether the spec has a URL with a user or a query. Such a spec is kept out of the cache."""
    return re.search(r'://[^"]*[@?]', json.dumps(merged)) is not None
