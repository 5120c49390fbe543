"""Read YAML, keeping the file and line of every value.

YAML guesses types, so a model called `no` becomes False and revision 1.10 becomes 1.1. Here every scalar
stays the text that was typed, and the schema decides what it means.
"""

import codecs
import posixpath
import re
from typing import Any, NamedTuple

import yaml

from enginebuild.errors import UsageError

MAX_BYTES = 8 << 20
MAX_VALUES = 1_000_000
MAX_CHARACTERS = 64_000_000
MAX_DEPTH = 64

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_STANDARD_TAGS = "tag:yaml.org,2002:"
_MERGE_TAG = "tag:yaml.org,2002:merge"
_NULL_TAG = "tag:yaml.org,2002:null"


class Text(str):
    """A scalar or a key as it was typed, and where."""

    file: str
    """From the main spec's folder."""
    line: int
    quoted: bool

    @classmethod
    def at(cls, value: str, file: str, line: int, quoted: bool) -> "Text":
        text = cls(value)
        text.file = file
        text.line = line
        text.quoted = quoted
        return text

    @property
    def folder(self) -> str:
        return posixpath.dirname(self.file)

    def part(self, value: str) -> "Text":
        """A piece of this text, in the same place."""
        return Text.at(value, self.file, self.line, self.quoted)


def guess_types(value: Any) -> Any:
    """Plain JSON from a part of a document, for where no schema says what type a value has."""
    if isinstance(value, dict):
        return {str(key): guess_types(item) for key, item in value.items()}
    if isinstance(value, list):
        return [guess_types(item) for item in value]
    if isinstance(value, Text):
        return str(value) if value.quoted else guess_scalar(value)
    return value


def guess_scalar(text: str) -> bool | int | float | str:
    """A boolean or a number where `text` looks like one. Unlike in YAML, `no` and `on` stay text."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"[-+]?\d+(_\d+)*", text):
        return int(text)
    if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|[-+]?\.(inf|Inf)", text):
        return float(text.lower().replace(".inf", "inf"))
    return str(text)


def read(data: bytes, file: str, shown: str) -> Any:
    """The document in `data`, as dicts, lists, Text and None. Raises UsageError.

    `file` is its path from the main spec's folder, and `shown` is what messages call it.
    """
    if len(data) > MAX_BYTES:
        raise UsageError(f"{shown}: a spec file may have {MAX_BYTES >> 20} MiB; split it with `include`")
    text = _decode(data, shown)
    try:
        _check_depth(text, shown)
        root = yaml.compose(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line, cause = _explain_syntax_error(error, text)
        raise UsageError(f"{shown}:{line}: {cause}") from None
    except yaml.YAMLError as error:
        raise UsageError(f"{shown}: not a YAML text file: {str(error).splitlines()[0]}") from None
    if root is None:
        return None
    _expanded_size(root, 0, {}, shown)
    converter = _NodeConverter(file, shown)
    document = converter.convert(root)
    if converter.problems:
        raise UsageError("\n".join(dict.fromkeys(converter.problems)))
    return document


def _decode(data: bytes, shown: str) -> str:
    try:
        return data.decode(encoding(data))
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise UsageError(f"{shown}:{line}: this is not UTF-8 or UTF-16 text: save the file as UTF-8") from None


def encoding(data: bytes) -> str:
    """Python's name for the encoding of a spec file."""
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" in data[:2]:  # UTF-16 with no mark: one byte of an ASCII character is zero
        return "utf-16-be" if data[0] == 0 else "utf-16-le"
    return "utf-8-sig"


def _check_depth(text: str, shown: str) -> None:
    """libyaml composes by recursion in C, where too deep a document is a crash."""
    depth = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > MAX_DEPTH:
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise UsageError(f"{shown}:{line}: nested more than {MAX_DEPTH} deep")


class _Size(NamedTuple):
    """How large a node is once its aliases are expanded."""

    values: int
    characters: int
    levels: int
    """Below the node itself."""


def _expanded_size(node: yaml.Node, depth: int, known: dict[yaml.Node, _Size], shown: str) -> _Size:
    """Raises UsageError if it is too large. An alias is the very node that it names, so each node is measured once."""
    if isinstance(node, yaml.ScalarNode):
        return _Size(1, len(node.value), 0)
    where = f"{shown}:{node.start_mark.line + 1}"
    too_deep = f"{where}: aliases expand to over {MAX_DEPTH} levels"
    if depth > MAX_DEPTH:  # a node that holds itself ends here
        raise UsageError(too_deep)
    if node not in known:
        children = node.value
        key_characters = 0
        if isinstance(node, yaml.MappingNode):
            children = [value for _, value in node.value]
            key_characters = sum(len(key.value) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        sizes = [_expanded_size(child, depth + 1, known, shown) for child in children]
        known[node] = _Size(
            values=1 + sum(size.values for size in sizes),
            characters=key_characters + sum(size.characters for size in sizes),
            levels=max((size.levels + 1 for size in sizes), default=0),
        )
    size = known[node]
    if depth + size.levels > MAX_DEPTH:
        raise UsageError(too_deep)
    if size.values > MAX_VALUES or size.characters > MAX_CHARACTERS:
        raise UsageError(f"{where}: aliases expand to over {MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters")
    return size


def _explain_syntax_error(error: yaml.MarkedYAMLError, text: str) -> tuple[int, str]:
    """The number of the line at fault, and the cause. The usual slips get plainer words than the parser's."""
    marks = [mark for mark in (error.problem_mark, error.context_mark) if mark]
    number = marks[0].line + 1 if marks else 1
    lines = text.splitlines()
    line = lines[number - 1] if number <= len(lines) else ""
    cause = f"{error.problem} ({error.context})" if error.context else str(error.problem)

    indent = line.removesuffix(line.lstrip())
    if "\t" in indent:
        return number, "a tab indents this line, and YAML allows only spaces"
    if line.startswith("```"):
        return number, "this is Markdown's fence, pasted with the spec: remove it, and the one at the end"
    for earlier_number, earlier_line in enumerate(lines[:number], start=1):
        if "\xa0" in earlier_line:
            return earlier_number, "this line has a no-break space, as pasted text may: type a plain one"
    if "escape" in cause or "hexadecimal" in cause or "hexdecimal" in cause:  # the last is libyaml's spelling
        return number, "a backslash in double quotes starts an escape: use single quotes, or forward slashes"
    if re.search(r"[\s\[]\*[^\w]", line):
        return number, "a value that starts with * needs quotes"
    if len(marks) == 2 and marks[1].line != marks[0].line:
        return number, f"{cause}, which starts on line {marks[1].line + 1}"
    return number, cause


class _NodeConverter:
    """Turns PyYAML's nodes into dicts, lists, Text and None. It expands aliases and `<<`."""

    def __init__(self, file: str, shown: str) -> None:
        self._file = file
        self._shown = shown
        self.problems: list[str] = []

    def convert(self, node: yaml.Node) -> Any:
        if not node.tag.startswith(_STANDARD_TAGS) or "python/" in node.tag:
            self._complain(node, f"tags such as {node.tag} have no meaning in a spec")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node)
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item) for item in node.value]
        assert isinstance(node, yaml.ScalarNode)
        return None if node.tag == _NULL_TAG else self._text(node)

    def _text(self, node: yaml.ScalarNode) -> Text:
        return Text.at(node.value, self._file, node.start_mark.line + 1, quoted=bool(node.style))

    def _mapping(self, node: yaml.MappingNode) -> dict[Text, Any]:
        inherited: dict[Text, Any] = {}
        own: dict[Text, Any] = {}
        for key_node, value_node in node.value:
            value = self.convert(value_node)
            if key_node.tag == _MERGE_TAG:
                self._inherit(inherited, value, key_node)
                continue
            if not isinstance(key_node, yaml.ScalarNode):
                self._complain(key_node, "a key must be a word; quote one that has brackets or braces")
                continue
            key = self._text(key_node)
            if key in own:
                first = next(earlier for earlier in own if earlier == key)
                self._complain(key_node, f"duplicate key {key!r}, first on line {first.line}: remove one")
            else:
                own[key] = value
        return {**inherited, **own}

    def _inherit(self, inherited: dict[Text, Any], merged: Any, key_node: yaml.Node) -> None:
        """Add what `<<` names: a mapping, or a list of mappings of which the first wins."""
        mappings = merged if isinstance(merged, list) else [merged]
        for mapping in mappings:
            if not isinstance(mapping, dict):
                self._complain(key_node, "<< merges mappings, and this is not one")
                continue
            for key, value in mapping.items():
                inherited.setdefault(key, value)

    def _complain(self, node: yaml.Node, message: str) -> None:
        self.problems.append(f"{self._where(node)}: {message}")

    def _where(self, node: yaml.Node) -> str:
        return f"{self._shown}:{node.start_mark.line + 1}"
