"""Load what a spec names as `file.py:name` or `package.module:name`. For workers only."""

import functools
import importlib
import importlib.util
import re
import sys
import sysconfig
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

import enginebuild
from enginebuild.errors import StepError


def load(reference: str) -> Any:
    """The object that `reference` names. A file may import its neighbours, as a script can."""
    where, _, name = reference.rpartition(":")
    sys.path.insert(0, str(Path.cwd()))
    try:
        module = _import_file(Path(where)) if where.endswith(".py") else importlib.import_module(where)
    except (SyntaxError, ValueError) as error:
        if "null bytes" not in str(error) or own_traceback(error):  # Python's message names no file
            raise
        raise StepError(f"{where} has null bytes, as a file in UTF-16 does: save it as UTF-8") from error
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        defined = ", ".join(_defined_names(module)) or "nothing"
        raise StepError(f"{where} has no {name!r}; it defines {defined}") from None


def own_traceback(error: BaseException) -> str:
    """The frames of a traceback that are in the user's code; empty if there are none. The step's log has all frames."""
    frames = list(traceback.extract_tb(error.__traceback__))
    if isinstance(error, SyntaxError) and error.filename:  # a file that does not compile has no frame
        frames.append(traceback.FrameSummary(error.filename, error.lineno, "<module>"))
    frames = [frame for frame in frames if not is_library(frame.filename)]
    if not frames:
        return ""
    return "Traceback (your own code's frames):\n" + "".join(traceback.format_list(frames)).rstrip()


def _defined_names(module: ModuleType) -> list[str]:
    """The functions and classes that a module defines, as opposed to imports."""
    return [name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]


def is_library(filename: str) -> bool:
    """Whether a frame's file is ours, Python's, an installed package's, or no file at all, such as `<string>`."""
    prefixes = (str(Path(enginebuild.__file__).parent), sysconfig.get_path("stdlib"), "<")
    return filename.startswith(prefixes) or re.search("(site|dist)-packages", filename) is not None


def _import_file(path: Path) -> ModuleType:
    """Import by dotted name if possible: the file's relative imports then work, and other files share its classes."""
    path = path.absolute()
    if not path.is_file():
        raise StepError(f"{path} does not exist")
    sys.path[:0] = dict.fromkeys([str(path.parent), str(import_root(path))])
    if name := module_name(path):
        return importlib.import_module(name)
    unused_name = f"_{len(sys.modules)}_{path.stem}"
    spec = importlib.util.spec_from_file_location(unused_name, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return module


def module_name(path: Path) -> str | None:
    """The name under which an import finds this file, if there is one. Its folders must be on sys.path."""
    dotted_name = ".".join(path.relative_to(import_root(path)).with_suffix("").parts)
    return next((name for name in (dotted_name, path.stem) if _finds(name, path)), None)


def import_root(path: Path) -> Path:
    """The folder that a file's dotted name starts from: the one above its top package, or else the spec's."""
    root = path.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    if root == path.parent and path.is_relative_to(Path.cwd()):
        return Path.cwd()
    return root


def _finds(name: str, path: Path) -> bool:
    """Whether importing `name` gives `path`, rather than a namesake such as an installed package.

    find_spec imports a name's parent packages, so each parent is checked first: no namesake's code is run.
    """
    parts = name.split(".")
    for depth in range(1, len(parts) + 1):
        try:
            spec = importlib.util.find_spec(".".join(parts[:depth]))
        except ValueError:
            return False
        if spec is None:
            return False
        if depth == len(parts):
            return spec.origin == str(path)
        package_folder = path.parents[len(parts) - depth - 1]
        if str(package_folder) not in (spec.submodule_search_locations or ()):
            return False
    return False
