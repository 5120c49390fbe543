"""Watch, for the tracer, what a step imports and what it tries to import.

The project's modules are compiled from source each time: a .pyc is trusted on size and mtime alone, and
would hide an edit. Installed ones are known by their distribution's version.
"""

import contextlib
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from importlib.machinery import ExtensionFileLoader, SourceFileLoader
from types import ModuleType
from typing import Any

from enginebuild.core.discovery import observe
from enginebuild.core.discovery.places import Places
from enginebuild.core.messages import Witness, Witnesses
from enginebuild.store import stamps

_IMPORTED_AT_START = frozenset(sys.modules)
"""What .pth files brought in says nothing about a step."""


class Imports:
    """Collects the observations about one step's modules. It is also a finder on sys.meta_path, which finds nothing.

    `unwatched` gives a context in which the tracer ignores what this class itself reads.
    """

    def __init__(self, places: Places, unwatched: Callable[[], AbstractContextManager[None]]) -> None:
        self._places = places
        self._unwatched = unwatched
        self._is_watching = False
        self.sources: list[str] = []
        """The files of the project's modules that were run."""
        self._code: Witnesses = {}
        """The `module`, `code` and `installed` observations."""
        self._searched: dict[str, dict[str, list[str]]] = {}
        """By folder and then by module, what the folder offered when an import first looked for the module there."""
        self._top_level_names: set[str] = set()
        """The top-level modules that were looked for, whether or not they were found."""
        self._candidate_files: dict[str, list[str]] = {}
        """For each module that the project's own code imports, the project's files that would provide it."""
        self._found_in_root: dict[str, str] = {}
        """For each top-level package that the interpreter's own path finds in the spec's folder, one of its files."""

    def install(self, on_import: Callable[[ModuleType], None]) -> None:
        """Start watching, for the rest of this process. `on_import` is given each module once it has run."""
        if self._is_watching:
            return
        self._is_watching = True
        original_get_code = SourceFileLoader.get_code

        def get_code(loader: Any, name: str) -> Any:
            path = os.path.abspath(loader.path)
            if self._places.is_installed(path):
                return original_get_code(loader, name)
            with self._unwatched():
                self._note_project_module(name, path)
                return loader.source_to_code(loader.get_data(path), loader.path)

        def announcing(original: Callable[[Any, ModuleType], None]) -> Callable[[Any, ModuleType], None]:
            def exec_module(loader: Any, module: ModuleType) -> None:
                original(loader, module)
                on_import(module)

            return exec_module

        SourceFileLoader.get_code = get_code  # type: ignore[assignment]
        for loader in (SourceFileLoader, ExtensionFileLoader):
            loader.exec_module = announcing(loader.exec_module)  # type: ignore[assignment]
        for module in list(sys.modules.values()):
            if isinstance(module, ModuleType):  # None marks a banned module, and Cython puts other objects there
                on_import(module)
        sys.meta_path.insert(0, self)

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Import meanwhile as if the step had not begun: from the interpreter's own path, and with no search noted."""
        path, finders = sys.path, sys.meta_path
        sys.path = list(self._places.python.path)
        sys.meta_path = [finder for finder in finders if finder is not self]
        before = list(sys.meta_path)
        try:
            yield
        finally:
            finders.extend(finder for finder in sys.meta_path if finder not in before)  # six adds one, for example
            sys.path, sys.meta_path = path, finders

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> None:
        """Note where a module is looked for, since a new file there would be taken instead.

        `path` is its package's folders, or None for a top-level module. The finders after this one do the finding.
        """
        stem = name.rpartition(".")[2]
        with self._unwatched():
            if path is None:
                self._top_level_names.add(name)
                added = self._added_folders()
                self._note_search(stem, added)
                every_folder = [*added, *self._places.python.path]
            else:
                every_folder = [os.path.abspath(folder) for folder in path]
                self._note_search(stem, [folder for folder in every_folder if self._places.is_inside(folder)])
            if self._places.called_by_project():
                self._candidate_files[name] = self._project_files_for(stem, every_folder)

    def uses(self, name: str) -> None:
        """Track an installed module by its content, as people patch model code in place.

        Our own modules never count: a step's revision stands for them, so that an upgrade builds nothing.
        """
        if _is_ours(name):
            return
        file = getattr(sys.modules.get(name), "__file__", None)
        if file and file.endswith(".py") and file.startswith(self._places.sites):
            self._code.setdefault(f"installed:{_module_file(name, file)}", {"stamp": (file, stamps.of(file))})

    def observations(self) -> Witnesses:
        """All that was seen. Call it once the step has ended."""
        if not self._is_watching:
            return {}
        found = self._failed_imports()
        found |= self._libraries()  # this may add to self._code
        found |= self._code
        for module_file in self._found_in_root.values():
            found[f"where:{module_file}"] = {}
        found |= self._searches()
        return found

    # While the step runs.

    def _added_folders(self) -> list[str]:
        """The folders that the step put on sys.path, beyond the interpreter's own."""
        added = Counter(os.path.abspath(str(entry)) for entry in sys.path) - Counter(self._places.python.path)
        return [folder for folder in added if os.path.isdir(folder)]

    def _note_search(self, stem: str, folders: list[str]) -> None:
        for folder in folders:
            if not self._places.is_installed(folder):
                self._searched.setdefault(folder, {}).setdefault(stem, observe.importable(folder, [stem]))

    def _project_files_for(self, stem: str, folders: list[str]) -> list[str]:
        """The files, in those of `folders` that are the project's, that would provide a module."""
        files = []
        for folder in folders:
            if os.path.isdir(folder) and not self._places.is_installed(folder):
                files.append(os.path.join(folder, f"{stem}.py"))
                files.append(os.path.join(folder, stem, "__init__.py"))
        return files

    def _note_project_module(self, name: str, path: str) -> None:
        """Observe a module as `module` if the interpreter's own path leads to it, and as `code` if the step's does."""
        witness: Witness = {"stamp": (path, stamps.settled(path))}
        self.sources.append(path)
        module_file = _module_file(name, path)
        on_interpreter_path = self._places.python.locate(module_file) == path
        if on_interpreter_path:
            self._code[f"module:{module_file}"] = witness
            if self._places.is_inside(path):
                self._found_in_root.setdefault(name.partition(".")[0], module_file)
        if not on_interpreter_path or self._is_in_added_folder(module_file, path):
            self._code[f"code:{self._places.spell(path)}"] = witness

    def _is_in_added_folder(self, module_file: str, path: str) -> bool:
        return any(os.path.join(folder, *module_file.split("/")) == path for folder in self._added_folders())

    # After the step.

    def _failed_imports(self) -> Witnesses:
        """The files whose appearance would make one of the project's failed imports succeed.

        `_searches` covers these too, but differs between machines, so a lock file can hold only these.
        """
        found: Witnesses = {}
        for name, files in self._candidate_files.items():
            if name not in sys.modules:
                for file in files:
                    found[f"code:{self._places.spell(file)}"] = {}
        return found

    def _searches(self) -> Witnesses:
        """The `imports` observations: one for each folder searched, and one for the modules that were not found."""
        found: Witnesses = {}
        for folder, offers in self._searched.items():
            modules = ",".join(sorted(offers))
            entries = sorted(entry for offered in offers.values() for entry in offered)
            found[f"imports:{self._places.spell(folder)}:{modules}"] = {"value": ",".join(entries)}
        missing = sorted(name for name in self._top_level_names if name not in sys.modules and name.isidentifier())
        if missing:
            found[f"imports::{','.join(missing)}"] = {}
        return found

    def _libraries(self) -> Witnesses:
        """The distributions whose modules were imported, and the project's own extension modules.

        An installed module that belongs to no distribution has no version, so it is tracked by its content.
        """
        owners = self._distributions_by_top_level_name()
        found: Witnesses = {}
        for name, module in list(sys.modules.items()):
            file = getattr(module, "__dict__", {}).get("__file__")  # getattr could make a lazy module load
            if not isinstance(file, str) or name in _IMPORTED_AT_START or _is_ours(name):
                continue
            if file.startswith(self._places.sites):
                site = next(site for site in self._places.sites if file.startswith(site))
                top_level_name = file.removeprefix(site).split(os.sep)[0].partition(".")[0]
                if top_level_name in owners:
                    for distribution in owners[top_level_name]:
                        found[f"package:{distribution}"] = {}
                else:
                    self.uses(name)
            elif file.endswith((".so", ".pyd")) and not self._places.is_installed(file):
                found[f"file:{self._places.spell(file)}"] = {}
        return found

    def _distributions_by_top_level_name(self) -> dict[str, set[str]]:
        """The distributions that have files under each top-level name. A namespace package has several."""
        owners: dict[str, set[str]] = {}
        for distribution, (_, metadata_folder) in self._places.python.packages.items():
            for name in _top_level_names(metadata_folder):
                owners.setdefault(name, set()).add(distribution)
        return owners


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == "enginebuild"


def _top_level_names(metadata_folder: str) -> set[str]:
    """The first part of each path that a distribution says it installed, without any suffix."""
    names: set[str] = set()
    for listing in ("RECORD", "top_level.txt"):
        path = os.path.join(metadata_folder, listing)
        if os.path.isfile(path):
            with open(path, encoding="utf-8", errors="replace") as lines:
                names.update(line.partition("/")[0].partition(".")[0].strip() for line in lines)
    return names


def _module_file(name: str, path: str) -> str:
    """A module's file from the top of its package, such as `a/b.py` or `a/b/__init__.py` for `a.b`."""
    stem = name.replace(".", "/")
    return f"{stem}/__init__.py" if os.path.basename(path) == "__init__.py" else f"{stem}.py"
