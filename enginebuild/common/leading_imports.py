"""Import the libraries that a file of the user's begins with, and run none of the file's own code.

Python would do just this first. So a process that has done it can be forked for each model of that file, and the
models share nothing that the file itself makes, such as a temporary folder.
"""

import ast
import importlib.util
import itertools
import sys
from pathlib import Path

from enginebuild.common import usercode


def run(file: str) -> None:
    """Do what `usercode.load` would do for `file`, up to the first statement that is no import of a library."""
    path = Path(file).absolute()
    root = usercode.import_root(path)
    packages = [folder for folder in path.parents if folder != root and folder.is_relative_to(root)]
    if any((package / "__init__.py").is_file() for package in packages):
        return  # that code runs before the file's
    try:
        tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return  # `usercode.load` will report it
    statements = tree.body if ast.get_docstring(tree) is None else tree.body[1:]

    folders = [*dict.fromkeys([str(path.parent), str(root)]), str(Path.cwd())]
    sys.path[:0] = folders
    try:
        if name := usercode.module_name(path):
            _import_as(name, path, statements)
    finally:
        for folder in folders:
            if folder in sys.path:
                sys.path.remove(folder)


def _import_as(name: str, path: Path, statements: list[ast.stmt]) -> None:
    """As in a real import, the file's module is there meanwhile, so a library that imports its name does not run it."""
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        for statement in itertools.takewhile(_imports_only_libraries, statements):
            exec(compile(ast.Module([statement], []), path, "exec"), vars(module))
    finally:
        del sys.modules[name]


def _imports_only_libraries(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Import):
        return all(_is_library(alias.name) for alias in statement.names)
    return isinstance(statement, ast.ImportFrom) and not statement.level and _is_library(statement.module or "")


def _is_library(name: str) -> bool:
    try:
        spec = importlib.util.find_spec(name.partition(".")[0])
    except ValueError:  # it is imported already, and does not say from where
        return False
    origin = spec.origin if spec else None
    return origin is not None and (origin in ("built-in", "frozen") or usercode.is_library(origin))
