"""Observations: questions about the world outside a step, whose answers decide if its result still holds.

    file:PATH          a file's digest, or "absent" or "folder". A SQLite database's includes its log: see databases.py
    bytes:PATH         the same without the log, for code that reads such a database as a plain file
    code:PATH          the digest of a Python file's syntax tree
    module:a/b.py      the same, for the file that the interpreter's own path gives
    where:a/b.py       where in the spec's folder that file is, as the paths that it works out follow from that
    installed:a/b.py   that file's plain digest, since a library's modules are too long to parse
    list:PATH          the names in a folder
    link:PATH          the digest of what a symbolic link says
    imports:PATH:a,b   which of these modules a folder offers (no PATH: the interpreter's path)
    package:NAME       an installed distribution's version
    env:NAME           the digest of an environment variable
    environment:       every variable's name and digest, for code that goes through them all
    root:              the digest of the path of the spec's folder, for code that spells that path out: in a copy
                       of the project, such code still reads the original

Paths are relative to the spec. One outside its folder may have been written as an absolute path, or worked out
from `__file__`, and no trace can tell which. It is kept as "RELATIVE | ABSOLUTE", and both must agree.
"""

import contextlib
import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from enginebuild.core.discovery import databases
from enginebuild.core.toolchain import Python
from enginebuild.store import digests, stamps, threads

if TYPE_CHECKING:
    from enginebuild.store.local import Store

# The answers for a file that has no digest.
ABSENT = "absent"
FOLDER = "folder"
UNREADABLE = "unreadable"

EITHER = " | "
"""Separates the relative and the absolute spelling of a path."""

_SHELL_VARIABLES = ("_", "PWD", "OLDPWD", "SHLVL")

_listdir = os.listdir  # in a worker, the user's code may replace os.listdir


class Observer:
    """Answers observations in the parent, and remembers each answer for the rest of the build."""

    def __init__(self, root: Path, store: "Store", unlisted: Collection[str]) -> None:
        self.root = str(root)
        self.unlisted = unlisted
        """The paths that we write ourselves, which are left out of a folder's listing."""
        self._store = store
        self._answers: dict[tuple[str, Python], str] = {}

    def value(self, observation: str, python: Python) -> str:
        """The remembered answer, if there is one."""
        answer = self._answers.get((observation, python))
        return self.refresh(observation, python) if answer is None else answer

    def refresh(self, observation: str, python: Python) -> str:
        """The answer right now, which is remembered from here on."""
        answer = self.look(observation, python)
        self._answers[observation, python] = answer
        return answer

    def prefetch(self, paths: Iterable[str]) -> None:
        """Hash the large files among `paths` in parallel, rather than one by one as steps ask for them."""
        file_digests = self._store.digests
        distinct = dict.fromkeys(os.path.join(self.root, path) for path in paths)
        with contextlib.suppress(OSError):  # the step that needs the file will report this
            threads.each(file_digests.of, [path for path in distinct if file_digests.is_slow(path)])

    def holds(self, trace: dict[str, str], python: Python) -> bool:
        """Whether every observation of a trace still has the answer that it had."""
        return all(self.value(observation, python) == value for observation, value in trace.items())

    def forget(self) -> None:
        self._answers = {}

    def look(self, observation: str, python: Python) -> str:
        """The answer right now, which is not remembered."""
        kind, _, subject = observation.partition(":")
        if kind == "package":
            return python.fingerprint(subject)
        if kind == "env":
            return text_digest(os.environ[subject]) if subject in os.environ else ABSENT
        if kind == "environment":
            return " ".join(f"{name}={text_digest(value)[:16]}" for name, value in environment().items())
        if kind == "root":
            return text_digest(self.root)
        if kind == "where":
            return self._look_where(subject, python)
        if kind == "imports":
            return self._look_at_imports(subject, python)
        # A path with two spellings may have two answers.
        answers = {self._look_at_path(kind, path) for path in self.paths(observation, python)} - {ABSENT}
        return ",".join(sorted(answers)) if answers else ABSENT

    def paths(self, observation: str, python: Python) -> list[str]:
        """The files or folders that an observation is about."""
        kind, _, subject = observation.partition(":")
        if kind in ("file", "bytes", "code", "list", "link"):
            return self._resolve(subject)
        if kind in ("module", "installed"):
            found = python.locate(subject)
            return [found] if found else []
        return []

    def _resolve(self, subject: str) -> list[str]:
        """The absolute path for each spelling in a PATH, without repeats."""
        paths = []
        for spelling in subject.split(EITHER):
            expanded = os.path.expanduser(spelling) if spelling.startswith("~/") else spelling
            path = os.path.join(self.root, expanded)
            if path not in paths:
                paths.append(path)
        return paths

    def _look_where(self, module_file: str, python: Python) -> str:
        found = python.locate(module_file)
        if found and Path(found).is_relative_to(self.root):
            return os.path.relpath(found, self.root)
        return "elsewhere"

    def _look_at_imports(self, subject: str, python: Python) -> str:
        spelt_folder, _, modules = subject.rpartition(":")
        folders = self._resolve(spelt_folder) if spelt_folder else python.path
        found: set[str] = set()
        for folder in folders:
            found.update(importable(folder, modules.split(",")))
        return ",".join(sorted(found))

    def _look_at_path(self, kind: str, path: str) -> str:
        try:
            if kind == "list":
                return listing_digest(path, self.unlisted)
            if kind == "link":
                return text_digest(os.readlink(path)) if os.path.islink(path) else ABSENT
            if os.path.isdir(path):
                return FOLDER
            if not os.path.isfile(path):
                return ABSENT
            if kind == "file" and databases.pending_log(path):
                return self._cached_database_digest(path)
            digest = self._store.digests.of(path)
            if digest is None:
                return ABSENT
            if kind in ("code", "module"):
                return self._cached_tree_digest(path, digest)
            return digest
        except (OSError, ValueError):
            return UNREADABLE

    def _cached_database_digest(self, path: str) -> str:
        state = databases.state(path)
        known = self._store.database.get(f"checkpointed/{path}")
        if known and known["state"] == state:
            return str(known["digest"])
        with self._store.scratch() as folder:
            digest = databases.digest(path, folder)
        if stamps.HAS_CHANGE_TIME and databases.state(path) == state:
            self._store.database.set(f"checkpointed/{path}", {"state": state, "digest": digest})
        return digest

    def _cached_tree_digest(self, path: str, file_digest: str) -> str:
        if known := self._store.database.get(f"tree/{file_digest}"):
            return str(known)
        source = Path(path).read_bytes()
        tree = tree_digest(source)
        # The file may have changed since `file_digest` was taken, so the bytes that were parsed are hashed again.
        self._store.database.set(f"tree/{digests.of_bytes(source)}", tree)
        return tree


def tree_digest(source: bytes) -> str:
    """The digest of Python source's syntax tree, or of its bytes if it can't be parsed.

    It is the same for any comments and layout, and under any version of Python that can parse the source.
    """
    import ast

    def as_json(node: Any) -> Any:
        if isinstance(node, ast.Constant):
            return ascii(node.value)
        if isinstance(node, ast.AST):
            # Empty fields are left out, since newer versions of Python add some.
            fields = {name: as_json(value) for name, value in ast.iter_fields(node) if value not in (None, [])}
            return [type(node).__name__, fields]
        if isinstance(node, list):
            return [as_json(item) for item in node]
        return node

    try:
        return digests.of_json(as_json(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError):
        return digests.of_bytes(source)


def listed_names(folder: str, unlisted: Collection[str]) -> set[str] | None:
    """The names in a folder, but for what Python, SQLite and we write there. None if there is no such folder."""
    try:
        names = _listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return None
    paths = {name: os.path.join(folder, name) for name in names if name != "__pycache__"}
    return {name for name, path in paths.items() if path not in unlisted and not databases.is_companion(path)}


def listing_digest(folder: str, unlisted: Collection[str]) -> str:
    """The answer to a `list` observation."""
    names = listed_names(os.path.normpath(folder), unlisted)
    return ABSENT if names is None else digests.of_json(sorted(names))


def importable(folder: str, modules: Collection[str]) -> list[str]:
    """What in `folder` an import of one of `modules` could take: `a.py`, `a/__init__.py`, or a namespace `a/`."""
    wanted = set(modules)
    found = []
    for entry in _names_or_nothing(folder):
        stem, dot, _ = entry.partition(".")
        if stem not in wanted:
            continue
        if entry.endswith((".py", ".so", ".pyd")):
            found.append(entry)
        elif not dot:
            inside = _names_or_nothing(os.path.join(folder, entry))
            if "__init__.py" in inside:
                found.append(f"{entry}/__init__.py")
            elif any(name.endswith(".py") for name in inside):
                found.append(f"{entry}/")
    return found


def _names_or_nothing(folder: str) -> list[str]:
    try:
        return _listdir(folder)
    except (OSError, ValueError):
        return []


def environment() -> dict[str, str]:
    """The environment variables, sorted, without those that a shell changes by itself."""
    return {name: value for name, value in sorted(os.environ.items()) if name not in _SHELL_VARIABLES}


def text_digest(text: str) -> str:
    return digests.of_bytes(text.encode(errors="surrogateescape"))
