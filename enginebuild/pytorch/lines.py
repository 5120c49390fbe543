"""Find the line of the model's code that did something, for a message."""

import ast
import itertools
import linecache
import re
import sysconfig
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import torch

import enginebuild
from enginebuild.common import usercode

_TORCH = Path(torch.__file__).parent
_OURS = Path(enginebuild.__file__).parent
_INSTALLED = r".*(?:site|dist)-packages[/\\]"
_TOOLS = ("onnxscript", "onnx_ir", "sympy", "numpy")
_REPORTING = r"print|warn\w*|_?(log|logger|logging)\.\w+|.*\._?(log|logger)\.\w+|warnings\.warn"
"""The functions that only show what they are given."""


@dataclass(frozen=True)
class Line:
    """One line of Python source."""

    file: str
    number: int
    function: str

    def __str__(self) -> str:
        return f"{self._short_file}:{self.number}, in {self.function}: `{self._text}`"

    @property
    def is_users(self) -> bool:
        return not usercode.is_library(self.file)

    @property
    def is_torch(self) -> bool:
        return Path(self.file).is_relative_to(_TORCH)

    @property
    def is_models(self) -> bool:
        """Whether it is the user's, or in a library of models, as opposed to Python, torch, an exporter or us."""
        if self.is_torch or self.file.startswith(("<", str(_OURS))):
            return False
        if re.match(_INSTALLED, self.file):
            return not self._short_file.startswith(_TOOLS)
        return not self.file.startswith(sysconfig.get_path("stdlib"))

    def only_reports(self) -> bool:
        """Whether its statement can do nothing but print or raise, so that a graph is right without it."""
        try:
            tree = ast.parse("".join(linecache.getlines(self.file)))
        except SyntaxError:
            return False
        statements = [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]
        around = [node for node in statements if node.lineno <= self.number <= (node.end_lineno or 0)]
        last_start = max((node.lineno for node in around), default=0)
        # ast.walk gives outer statements first, so this is the `if` of an `if` and its body on one line.
        innermost = next((node for node in around if node.lineno == last_start), None)
        return innermost is not None and _only_reports(innermost)

    @property
    def _text(self) -> str:
        return linecache.getline(self.file, self.number).strip()

    @property
    def _short_file(self) -> str:
        path = Path(re.sub(_INSTALLED, "", self.file))
        return (path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path).as_posix()


Stack = tuple[Line, ...]
"""Innermost first."""


def of_frame(frame: FrameType | None) -> Stack:
    return _lines(traceback.walk_stack(frame))


def of_error(error: BaseException) -> Stack:
    return _lines(reversed(list(traceback.walk_tb(error.__traceback__))))


def describe(stack: Stack) -> list[str]:
    """The user's innermost line, and then the line of a library of models that it led to. Either may be missing."""
    lines = [line for line in stack if line.is_models]
    users = next((line for line in lines if line.is_users), None)
    if users is None:
        return [str(line) for line in lines[:1]]
    if users is lines[0]:
        return [str(users)]
    return [str(users), f"which leads to {lines[0]}"]


def _lines(frames: Iterable[tuple[FrameType, int]]) -> Stack:
    """`frames` come innermost first. Whatever started the step is left out."""
    stack = [Line(frame.f_code.co_filename, number, frame.f_code.co_name) for frame, number in frames]
    return tuple(itertools.takewhile(lambda line: not Path(line.file).is_relative_to(_OURS / "steps"), stack))


def _only_reports(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.If):
        return all(map(_only_reports, statement.body + statement.orelse))
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        return re.fullmatch(_REPORTING, ast.unparse(statement.value.func), re.IGNORECASE) is not None
    return isinstance(statement, ast.Assert | ast.Raise | ast.Pass)
