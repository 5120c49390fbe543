"""From a YAML file to a resolved Spec.

Importing pydantic takes longer than a whole build with nothing to do, so a valid spec is cached, and this
module imports the validator only on a miss.
"""

import json
import os
import re
from pathlib import Path
from typing import Any

from enginebuild import __version__
from enginebuild.errors import UsageError
from enginebuild.spec.resolved import Spec
from enginebuild.store import digests, stamps
from enginebuild.store.database import Database

NAMES = ("engines.yaml", "engines.yml")


def find(given: str | os.PathLike[str] | None = None) -> Path:
    """The spec's absolute path, from a file, a folder, or nothing."""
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
    """Raises UsageError, with every problem at once."""
    name, validator = f"spec/{path}", _validator()
    try:
        known = cache and cache.get(name)
        if known and known["validator"] == validator and _is_current(known, path.parent):
            return Spec.from_json(path, known)
        from enginebuild.spec import matrix

        value = matrix.resolve(path)
    except OSError as error:
        raise UsageError(f"can't read {error.filename}: {error.strerror}") from None
    if cache and not re.search(r'://[^"]*[@?]', json.dumps(value)):  # such a URL may hold a password
        cache.set(name, {**value, "validator": validator})
    return Spec.from_json(path, value)


def matches(root: Path, pattern: str) -> list[str]:
    """The files that a path, a folder or a glob stands for, sorted, in the form that the spec has for paths."""
    if (root / pattern).is_file():
        return [pattern]
    import glob

    wide = f"{glob.escape(pattern)}/**" if (root / pattern).is_dir() else pattern
    found = (name.replace(os.sep, "/") for name in glob.iglob(wide, root_dir=root, recursive=True))
    return sorted(name for name in found if "__pycache__" not in name and not os.path.isdir(root / name))


def _validator() -> str:
    """Changes whenever the same text could resolve differently."""
    sources = sorted(entry.path for entry in os.scandir(os.path.dirname(__file__)) if entry.name.endswith(".py"))
    return digests.of_json([__version__, os.path.expanduser("~"), [stamps.of(source) for source in sources]])


def _is_current(known: dict[str, Any], root: Path) -> bool:
    if any(matches(root, pattern) != found for pattern, found in known["globs"].items()):
        return False
    return all(digests.of_file(root / file) == digest for file, digest in known["digests"].items())
