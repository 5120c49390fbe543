"""Decide, for the tracer, whether a path is the project's, an installed package's, or the system's.

Libraries read all sorts of things about the machine, which must stay out of a key. So a path counts as an
input if it is near the spec or a declared input, or if the project's own code asked for it.

This module depends on where it is: the frames of enginebuild.core are the tracer's own, and are never a caller.
"""

import os
import re
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Iterable, Iterator
from types import FrameType

import enginebuild
from enginebuild.core.discovery import observe
from enginebuild.core.toolchain import Python

_OUR_FOLDER = os.path.dirname(os.path.abspath(enginebuild.__file__))
_SYSTEM_FOLDERS = ["/proc", "/sys", "/dev", "/run", "/usr/lib", "/usr/bin", "/etc/ssl"]

_SOURCE_READERS = {"linecache", "tokenize", "inspect", "traceback", "importlib"}
"""Packages that open source files to show or inspect them."""
_MODULE_LOADERS = {"importlib._bootstrap", "importlib._bootstrap_external", "zipimport"}
_FILE_WRAPPERS = {"os", "genericpath", "posixpath", "ntpath", "pathlib", "pathlib._local"}
"""Modules that stand between code and the file that it reads."""
_ENVIRON_WRAPPERS = {"os", "posixpath", "ntpath", "collections.abc", "_collections_abc", "contextlib"}
_LOOKUP_WRAPPERS = _ENVIRON_WRAPPERS | _MODULE_LOADERS | {"importlib", "importlib.util"}
"""Modules that stand between code and the variable that it reads, or the module that it imports."""


class Places:
    """Sorts the paths that one step touches. The arguments are described in messages.TracedPlaces.

    "The project" is all code that is not installed. The root is the spec's folder, which is the working folder.
    """

    def __init__(self, python: Python, declared: list[str], ignored: list[str], unlisted: list[str]) -> None:
        self.python = python
        self.unlisted = unlisted
        self.root = os.getcwd()

        site_folders = {os.path.dirname(metadata) for _, metadata in python.packages.values()}
        self.sites = _prefixes(folder for folder in site_folders if not self.holds_root(folder))
        """The folders that distributions are installed in, such as site-packages."""
        standard_library = [sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib")]
        self._installed = (*self.sites, *_prefixes([_OUR_FOLDER, *standard_library]))

        caches = [folder for folder in (*ignored, sys.pycache_prefix) if folder]
        torch_compiler_caches = os.path.join(tempfile.gettempdir(), "torchinductor_")  # then the user's name
        self._ignored = (*self._installed, *_prefixes(caches), torch_compiler_caches)

        self._near = self._near_folders(declared)
        self._system = _prefixes([*_SYSTEM_FOLDERS, os.path.dirname(sys.executable)])
        self._reached_from_root: set[str] = set()
        """The paths that the step named by way of the root, as in `../data`. They move with the project."""
        self._nearness: dict[str, bool] = {}
        """For each path seen so far, whether it is under the root or in the folder of a declared file."""

    def redeclare(self, declared: list[str]) -> bool:
        """Switch to another step's declared files. False if that could change which earlier reads were inputs."""
        self._near = self._near_folders(declared)
        return all(_is_under(path, self._near) == was_near for path, was_near in self._nearness.items())

    def absolute(self, name: object) -> str | None:
        """The path that a function was given; None for a descriptor or a file object."""
        if not isinstance(name, str | bytes | os.PathLike):
            return None
        given = os.fsdecode(name)
        path = os.path.abspath(given)
        if ".." in given and os.path.realpath(given) != os.path.realpath(path):
            return os.path.realpath(given)  # `link/..` is not where the link is
        if os.path.join(os.getcwd(), given).startswith(self.root + os.sep):
            self._reached_from_root.add(path)
        return path

    def spell(self, path: str) -> str:
        """An absolute path as an observation names it (see observe.py)."""
        absolute = _with_tilde(path)
        try:
            relative = os.path.relpath(path, self.root).replace(os.sep, "/")
        except ValueError:  # on another drive
            return absolute
        if self.is_inside(path) or path in self._reached_from_root:
            return relative
        return relative + observe.EITHER + absolute

    def is_inside(self, path: str) -> bool:
        """Whether `path` is the root, or under it."""
        return _is_under(path, self.root + os.sep)

    def holds_root(self, folder: str) -> bool:
        """Whether `folder` is the root, or above it."""
        return _is_under(self.root, os.path.join(folder, ""))

    def root_is_named_in(self, text: str) -> bool:
        spellings = {self.root, self.root.replace(os.sep, "/"), _with_tilde(self.root)}
        return any(re.search(rf"{re.escape(spelling)}(?![\w-])", text) for spelling in spellings)

    def is_installed(self, path: str) -> bool:
        """Whether `path` is a distribution's, the standard library's, or enginebuild's."""
        return _is_under(path, self._installed)

    def is_plainly_ignored(self, name: object) -> bool:
        """A quick first test: libraries look at their own files tens of thousands of times."""
        return isinstance(name, str) and name.startswith(self._ignored) and ".." not in name

    def is_input(self, path: str) -> bool:
        """Whether reading `path`, from the present call stack, makes it an input."""
        is_made_up = os.path.basename(path).startswith("<")  # such as "<string>", the file of generated code
        if _is_under(path, self._ignored) or "__pycache__" in path or is_made_up:
            return False
        is_near = self._nearness[path] = _is_under(path, self._near)
        if not is_near and path.startswith(self._system):
            return False

        # Source files are tracked by their syntax trees, in imports.py. So here they count only if the project's
        # own code reads them as data.
        is_source = path.endswith(".py")
        callers = list(_callers())
        reader = next((module for module, _ in callers if module not in _FILE_WRAPPERS), "")
        if reader in _MODULE_LOADERS:  # an archive, a .pyc with no source, or pkgutil's data
            return os.path.isfile(path) and not is_source
        if reader.partition(".")[0] in _SOURCE_READERS and "resources" not in reader:
            return False
        for module, file in callers:
            if self._is_project_code(file):
                return True
            if module.startswith(("importlib._bootstrap", "importlib.metadata")):
                # A library is being imported, or is searching the path. Whoever called it did not ask for this read.
                return is_near and os.path.isfile(path) and not is_source
        return is_near and not is_source

    def called_by_project(self) -> bool:
        """Whether it is the project's code, and not a library's, that is reading a variable or importing a module."""
        for module, file in _callers():
            if module not in _LOOKUP_WRAPPERS:
                return self._is_project_code(file)
        return False

    def _near_folders(self, declared: list[str]) -> tuple[str, ...]:
        return _prefixes([self.root, *(os.path.dirname(path) for path in declared)])

    def _is_project_code(self, file: str) -> bool:
        return not file.startswith("<") and not self.is_installed(os.path.abspath(file))


def _prefixes(folders: Iterable[str]) -> tuple[str, ...]:
    """Each folder with a separator at its end, for `startswith`: as it is, and with its links resolved."""
    prefixes = set()
    for folder in folders:
        prefixes.add(os.path.join(os.path.abspath(folder), ""))
        prefixes.add(os.path.join(os.path.realpath(folder), ""))
    return tuple(prefixes)


def _is_under(path: str, prefixes: str | tuple[str, ...]) -> bool:
    """Whether `path` is one of the folders, or under one."""
    return (path + os.sep).startswith(prefixes)


def _with_tilde(path: str) -> str:
    """An absolute path with forward slashes, and with `~` for the home folder."""
    home = os.path.expanduser("~") + os.sep
    if path.startswith(home):
        path = "~/" + path.removeprefix(home)
    return path.replace(os.sep, "/")


def _callers() -> Iterator[tuple[str, str]]:
    """The module and file of each frame, innermost first, but for the tracer's own.

    Another thread works for whoever is waiting in the main one, so the main thread's frames follow.
    """
    # Holding our own frame would be a cycle, which keeps every caller's locals alive until the next collection.
    # torch.export then loses track of tensors from functions such as `full_like`, and fails.
    stacks = [sys._getframe(1)]
    main_thread = threading.main_thread().ident
    if main_thread and main_thread != threading.get_ident():
        stacks.append(sys._current_frames()[main_thread])
    for innermost in stacks:
        frame: FrameType | None = innermost
        while frame is not None:
            module = str(frame.f_globals.get("__name__"))
            if not module.startswith("enginebuild.core."):
                yield module, frame.f_code.co_filename
            frame = frame.f_back
