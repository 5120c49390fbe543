"""Watch what a step reads, from inside its worker, and report it as observations (see observe.py).

Python's audit events show files opened and folders listed, but not `stat`, links, the environment, or what native
code opens; those are watched by wrapping the functions. A file that is only looked for counts as read, since
native code may open it next. Each observation comes with a witness (see messages.py), the state in which the step met
it, by which the parent notices an edit made while the step ran.
"""

import contextlib
import functools
import os
import pathlib
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from enginebuild.common import faults
from enginebuild.core.discovery import databases, observe
from enginebuild.core.discovery.imports import Imports
from enginebuild.core.discovery.places import Places
from enginebuild.core.messages import Witnesses
from enginebuild.store import stamps

_NATIVE_READERS = {
    "safetensors._safetensors_rust": {"safe_open": 0},
    "cv2": {"imread": 0},
    "h5py": {"File.__init__": 1},
    "sentencepiece": {"SentencePieceProcessor.LoadFromFile": 1},
    "onnxruntime": {"InferenceSession.__init__": 1},
    "torch": {"from_file": 0, "UntypedStorage.from_file": 0},
}
"""By module, the functions that open a file in native code, each with the position of the path among its arguments."""

_EDITED = "edited"
"""A witness's value that no observation has, so that the parent rejects the result."""

_WRITE_FLAGS = os.O_WRONLY | os.O_TRUNC | os.O_EXCL | os.O_CREAT
_FREQUENT_EVENTS = frozenset({"builtins.id", "object.__getattr__", "sys._getframe"})
"""Audit events of no interest, which torch raises millions of times as it traces."""
_MAX_TEXT_BYTES = 1 << 20
"""A larger file is not searched for the path of the spec's folder."""


class Tracer:
    """What one step has read and written. The hooks at the end of this module call its `on_` methods."""

    def __init__(self, places: Places, scratch: pathlib.Path) -> None:
        self.places = places
        self.fault: faults.MachineFault | None = None
        """What kept the tracer from noting a read, if anything did."""
        self.scratch = scratch
        self.imports = Imports(places, _unwatched)
        self.read_whole_environment = False
        self._variables: set[str] = set()
        self._files: dict[str, stamps.Stamp | None] = {}
        """Each file that was opened or looked for, with its stamp at the first time; None if it was missing."""
        self._opened: set[str] = set()
        self._databases: dict[str, str] = {}
        """Each SQLite database that was opened, with its digest at the first time."""
        self._folders: set[str] = set()
        """The folders that were looked for, and found."""
        self._listings: dict[str, set[str] | None] = {}
        """Each folder that was listed, with its names at the first time."""
        self._links: dict[str, str] = {}
        """Each symbolic link that was read, with what it said."""
        self._written: set[str] = set()
        """The paths that the step itself wrote, made or removed."""
        self._created_folders: tuple[str, ...] = ()
        """The folders that the step itself made, each with a separator at its end."""

    @contextlib.contextmanager
    def watching(self, imports: bool) -> Iterator[None]:
        """Watch files and variables. Watching `imports` too can't be undone, so the worker must serve no other step."""
        global _active
        _install_hooks()
        if imports:
            self.imports.install(_wrap_native_readers)
        _active = self
        try:
            yield
        finally:
            _active = None

    # While the step runs. A `name` is whatever the watched function was given: a path, a descriptor or a file object.

    def on_read(self, name: object) -> None:
        if path := self._input_path(name):
            self._opened.add(path)
            self._note(path)

    def on_stat(self, name: object) -> None:
        if path := self._input_path(name):
            self._note(path)

    def on_database(self, name: object) -> None:
        path = self._input_path(databases.file_of(name))
        if path is None or path in self._databases:
            return
        self._note(path)
        if databases.ignores_log(name):
            self._opened.add(path)
        elif os.path.isfile(path):
            self._databases[path] = _EDITED  # stays if it changes too fast to be read
            self._databases[path] = databases.digest(path, self.scratch)

    def on_database_write(self, name: object) -> None:
        self.on_write(databases.file_of(name))

    def on_list(self, name: object) -> None:
        path = self._input_path("." if name is None else name)
        if path is not None and path not in self._listings and not self._is_in_created_folder(path):
            self._listings[path] = observe.listed_names(path, self.places.unlisted)

    def on_readlink(self, name: object) -> None:
        path = self._input_path(name)
        if path and os.path.islink(path):
            self._links.setdefault(path, os.readlink(path))

    def on_write(self, name: object) -> None:
        if path := self.places.absolute(name):
            self._written.add(path)

    def on_mkdir(self, name: object) -> None:
        path = self.places.absolute(name)
        if path and not os.path.exists(path):
            self._written.add(path)
            self._created_folders += (path + os.sep,)

    def on_variable(self, variable: str) -> None:
        if not self.read_whole_environment and self.places.called_by_project():
            self._variables.add(variable)

    def on_every_variable(self, _environ: object) -> None:
        if self.places.called_by_project():
            self.read_whole_environment = True

    def _input_path(self, name: object) -> str | None:
        """The absolute path that `name` stands for, if reading it makes it an input."""
        path = self.places.absolute(name)
        if path is None or self._is_own_output(path) or not self.places.is_input(path):
            return None
        if databases.is_companion(path):
            return None
        return path

    def _is_own_output(self, path: str) -> bool:
        """Whether the step wrote this itself, so that reading it back tells nothing.

        What the step unpacks into a new folder of the project is an exception: the next run will find it there.
        """
        if self._is_in_created_folder(path):
            return not self.places.is_inside(path)
        return path in self._written

    def _is_in_created_folder(self, path: str) -> bool:
        return path.startswith(self._created_folders)

    def _note(self, path: str) -> None:
        if path in self._files:
            return
        if os.path.isdir(path):
            if not self.places.holds_root(path):  # the spec's folder and those above it always exist
                self._folders.add(path)
        elif not os.path.exists(path) or stat.S_ISREG(os.stat(path).st_mode):  # not a pipe or a device
            self._files[path] = stamps.settled(path)

    # After the step.

    def observations(self, params_json: str) -> Witnesses:
        """Every input that the step was seen to read, with its witness."""
        if self.fault:
            raise self.fault
        found = self.imports.observations()
        found |= self._file_observations()
        found |= self._listing_observations()
        for path, target in self._links.items():
            found[f"link:{self.places.spell(path)}"] = {"value": observe.text_digest(target)}
        for variable in self._variables:
            found[f"env:{variable}"] = {}
        if self.read_whole_environment:
            found["environment:"] = {}
        if self._may_spell_out_root(params_json):
            found["root:"] = {}
        return found

    def _file_observations(self) -> Witnesses:
        found: Witnesses = {}
        for path, stamp in self._files.items():
            kind = "code" if path.endswith(".py") and path not in self._opened else "file"
            observation = f"{kind}:{self.places.spell(path)}"
            if self._is_in_created_folder(path):
                if os.path.exists(path):  # unpacked, say, and so found there by the next run
                    found[observation] = {}
            elif path in self._written:  # the step changed it after reading it, which is no edit by anyone else
                found[observation] = {}
            elif path in self._databases:  # a checkpoint changes its stamp, and is no edit
                found[observation] = {"value": self._databases[path]}
            else:
                found[observation] = {"stamp": (path, stamp)}
                if path in self._opened and databases.pending_log(path):
                    found[f"bytes:{self.places.spell(path)}"] = {}
        for path in self._folders:
            if not self._is_in_created_folder(path):
                found[f"file:{self.places.spell(path)}"] = {}
        return found

    def _listing_observations(self) -> Witnesses:
        found: Witnesses = {}
        for folder, before in self._listings.items():
            after = observe.listed_names(folder, self.places.unlisted)
            added_or_removed = (before or set()) ^ (after or set())
            if all(os.path.join(folder, name) in self._written for name in added_or_removed):
                value = observe.listing_digest(folder, self.places.unlisted)
            else:
                value = _EDITED  # by someone else
            found[f"list:{self.places.spell(folder)}"] = {"value": value}
        return found

    def _may_spell_out_root(self, params_json: str) -> bool:
        """Whether a path into the spec's folder may have been spelt out, rather than worked out from `__file__`."""
        if not self.imports.sources:
            return False
        texts = [params_json, *self._links.values()]
        texts.extend(os.environ.get(variable, "") for variable in self._variables)
        if self.read_whole_environment:
            texts.extend(observe.environment().values())
        for path in (*self.imports.sources, *self._opened):
            # A binary file is skipped: it holds such a path only as a note of where it was made.
            with contextlib.suppress(OSError, UnicodeError):
                if os.path.isfile(path) and os.path.getsize(path) <= _MAX_TEXT_BYTES:
                    texts.append(pathlib.Path(path).read_text("utf-8"))
        return any(self.places.root_is_named_in(text) for text in texts)


# The hooks. They can't be removed, so they are installed once a process, and report to whichever tracer is active.

_Handler = Callable[[Tracer, Any], None]
"""One of Tracer's `on_` methods."""

_active: Tracer | None = None
_this_thread = threading.local()


@contextlib.contextmanager
def _unwatched() -> Iterator[None]:
    """Ignore what this thread reads meanwhile, since the tracer looks at files too."""
    before = getattr(_this_thread, "unwatched", False)
    _this_thread.unwatched = True
    try:
        yield
    finally:
        _this_thread.unwatched = before


def _report(handler: _Handler, subject: object) -> None:
    tracer = _active
    if tracer is None or tracer.places.is_plainly_ignored(subject) or getattr(_this_thread, "unwatched", False):
        return
    with _unwatched():
        try:
            handler(tracer, subject)
        except (OSError, ValueError) as error:  # a bad path, which the watched function will report
            tracer.fault = tracer.fault or faults.find(error)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event in _FREQUENT_EVENTS:
        return
    if event == "open":
        name, _mode, flags = args[:3]
        if flags & _WRITE_FLAGS:
            _report(Tracer.on_write, name)
        elif flags & os.O_RDWR:
            _report(Tracer.on_read, name)
            _report(Tracer.on_write, name)
        else:
            _report(Tracer.on_read, name)
    elif event in ("os.listdir", "os.scandir"):
        _report(Tracer.on_list, args[0])
    elif event == "os.mkdir":
        _report(Tracer.on_mkdir, args[0])
    elif event in ("os.rename", "os.symlink", "os.link"):
        _report(Tracer.on_write, args[1])
    elif event == "os.remove":
        _report(Tracer.on_write, args[0])
    elif event == "sqlite3.connect":
        _report(Tracer.on_database, args[0])
    elif event == "ctypes.dlopen" and os.sep in str(args[0]):
        _report(Tracer.on_read, args[0])


def _wrap(owner: object, name: str, handler: _Handler, position: int = 0) -> None:
    """Replace a function of a module or class with one that first reports its argument at `position`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if _active is not None and kwargs.get("dir_fd") is None:
            if position < len(args):
                _report(handler, args[position])
            else:
                _report(handler, kwargs.get("path") or kwargs.get("filename"))
        return original(*args, **kwargs)

    setattr(owner, name, wrapper)


@functools.cache
def _install_hooks() -> None:
    sys.addaudithook(_audit)
    for name, handler in {"stat": Tracer.on_stat, "access": Tracer.on_stat, "readlink": Tracer.on_readlink}.items():
        original = getattr(os, name)
        _wrap(os, name, handler)
        # Libraries such as shutil look a function up in these sets, to learn which arguments it takes.
        for supports in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks, os.supports_effective_ids):
            if original in supports:
                supports.add(getattr(os, name))
    # These bypass os.stat on Windows, and under some versions of Python.
    for name in ("exists", "isfile", "isdir", "lexists"):
        _wrap(os.path, name, Tracer.on_stat)
    _wrap(pathlib.Path, "stat", Tracer.on_stat)
    _wrap(type(os.environ), "__getitem__", Tracer.on_variable, position=1)
    _wrap(type(os.environ), "__iter__", Tracer.on_every_variable)


def _wrap_sqlite_connect(module: Any) -> None:
    """Watch each new connection. Its audit event comes too early for that."""
    original = module.connect
    on_attach = functools.partial(_report, Tracer.on_database)
    on_write = functools.partial(_report, Tracer.on_database_write)

    @functools.wraps(original)
    def connect(database: object, *args: Any, **kwargs: Any) -> Any:
        connection = original(database, *args, **kwargs)
        databases.watch(connection, database, on_attach, on_write)
        return connection

    module.connect = connect


def _wrap_native_readers(module: ModuleType) -> None:
    if module.__name__ in ("sqlite3", "sqlite3.dbapi2"):
        _wrap_sqlite_connect(module)
    for dotted_name, position in _NATIVE_READERS.get(module.__name__, {}).items():
        *classes, name = dotted_name.split(".")
        with contextlib.suppress(AttributeError, TypeError):  # this version lacks it, or its class can't be changed
            owner = functools.reduce(getattr, classes, module)
            _wrap(owner, name, Tracer.on_read, position)
