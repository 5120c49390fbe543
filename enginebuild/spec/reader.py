"""YAML with line numbers.

YAML guesses types, so a model called `no` becomes False and revision 1.10 becomes 1.1. Here every scalar
stays the text that was typed, and the schema decides what it means.
"""

import codecs
import posixpath
import re
from dataclasses import dataclass
from typing import Any

import yaml

from enginebuild.errors import UsageError

MAX_BYTES = 8 << 20
MAX_VALUES = 1_000_000
MAX_DEPTH = 64

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_MERGE, _NULL, _STANDARD = "tag:yaml.org,2002:merge", "tag:yaml.org,2002:null", "tag:yaml.org,2002:"


class Text(str):
    """A scalar or a key, and where it stands."""

    file: str
    line: int
    quoted: bool

    @classmethod
    def at(cls, value: str, file: str, line: int, quoted: bool = False) -> "Text":
        text = cls(value)
        text.file, text.line, text.quoted = file, line, quoted
        return text

    @property
    def folder(self) -> str:
        return posixpath.dirname(self.file)

    def part(self, value: str) -> "Text":
        return Text.at(value, self.file, self.line, self.quoted)


def resolved(value: Any) -> Any:
    """`value` with its unquoted scalars read as booleans and numbers where they look like them."""
    if isinstance(value, dict):
        return {str(key): resolved(item) for key, item in value.items()}
    if isinstance(value, list):
        return [resolved(item) for item in value]
    if not isinstance(value, Text):
        return value
    if not value.quoted:
        if value.lower() in ("true", "false"):
            return value.lower() == "true"
        if re.fullmatch(r"[-+]?\d+(_\d+)*", value):
            return int(value)
        if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|[-+]?\.(inf|Inf)", value):
            return float(value.lower().replace(".inf", "inf"))
    return str(value)


def read(data: bytes, file: str) -> Any:
    """The document in `data` as dicts, lists, Text and None. `file` is its path from the main spec's folder."""
    if len(data) > MAX_BYTES:
        raise UsageError(f"{file}: a spec file may have {MAX_BYTES >> 20} MiB; split it with `include`")
    text = _decode(data, file)
    try:
        _check_depth(text, file)
        node = yaml.compose(text, _Loader)
    except yaml.MarkedYAMLError as error:
        raise UsageError(_syntax_error(error, text, file)) from None
    except yaml.YAMLError as error:
        raise UsageError(f"{file}: not a YAML text file: {str(error).splitlines()[0]}") from None
    builder = _Builder(file, [])
    document = builder.build(node, 0) if node else None
    if builder.problems:
        raise UsageError("\n".join(dict.fromkeys(builder.problems)))
    return document


def _decode(data: bytes, file: str) -> str:
    encoding = "utf-8-sig"
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise UsageError(f"{file}:{line}: this is not UTF-8 or UTF-16 text: save the file as UTF-8") from None


def _check_depth(text: str, file: str) -> None:
    """libyaml composes by recursion in C, where too deep a document is a crash."""
    depth = 0
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise UsageError(f"{file}:{line}: nested more than {MAX_DEPTH} deep")


def _syntax_error(error: yaml.MarkedYAMLError, text: str, file: str) -> str:
    marks = [mark for mark in (error.problem_mark, error.context_mark) if mark]
    number = marks[0].line if marks else 0
    lines = [*text.splitlines(), *[""] * (number + 1)]
    line = lines[number]
    cause = f"{error.problem} ({error.context})" if error.context else str(error.problem)
    if "\t" in line[: len(line) - len(line.lstrip())]:
        cause = "a tab indents this line, and YAML allows only spaces"
    elif line.startswith("```"):
        cause = "this is Markdown's fence, pasted with the spec: remove it, and the one at the end"
    elif (odd := next((i for i, each in enumerate(lines[: number + 1]) if "\xa0" in each), None)) is not None:
        number, cause = odd, "this line has a no-break space, as pasted text may: type a plain one"
    elif "escape" in cause or "hexadecimal" in cause or "hexdecimal" in cause:
        cause = "a backslash in double quotes starts an escape: use single quotes, or forward slashes"
    elif re.search(r"[\s\[]\*[^\w]", line):
        cause = "a value that starts with * needs quotes"
    elif len(marks) == 2 and marks[1].line != number:
        cause += f", which starts on line {marks[1].line + 1}"
    return f"{file}:{number + 1}: {cause}"


@dataclass
class _Builder:
    file: str
    problems: list[str]
    count: int = 0

    def build(self, node: yaml.Node, depth: int) -> Any:
        where = f"{self.file}:{node.start_mark.line + 1}"
        self.count += 1
        if self.count > MAX_VALUES or depth > MAX_DEPTH:
            raise UsageError(f"{where}: aliases expand to over {MAX_VALUES:,} values or {MAX_DEPTH} levels")
        if not node.tag.startswith(_STANDARD) or "python/" in node.tag:
            self.problems.append(f"{where}: tags such as {node.tag} have no meaning in a spec")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, depth + 1) for item in node.value]
        return None if node.tag == _NULL else self._text(node)

    def _text(self, node: Any) -> Text:
        return Text.at(node.value, self.file, node.start_mark.line + 1, quoted=bool(node.style))

    def _mapping(self, node: yaml.MappingNode, depth: int) -> dict[Text, Any]:
        inherited: dict[Text, Any] = {}
        own: dict[Text, Any] = {}
        for key_node, value_node in node.value:
            where = f"{self.file}:{key_node.start_mark.line + 1}"
            value = self.build(value_node, depth)
            if key_node.tag == _MERGE:
                for source in value if isinstance(value, list) else [value]:
                    if isinstance(source, dict):
                        inherited.update({k: v for k, v in source.items() if k not in inherited})
                    else:
                        self.problems.append(f"{where}: << merges mappings, and this is not one")
            elif not isinstance(key_node, yaml.ScalarNode):
                self.problems.append(f"{where}: a key must be a word; quote one that has brackets or braces")
            elif (key := self._text(key_node)) in own:
                first = next(k for k in own if k == key)
                self.problems.append(f"{where}: duplicate key {key!r}, first on line {first.line}: remove one")
            else:
                own[key] = value
        return {**inherited, **own}
