"""The report as Markdown, for a CI summary; and `diff`'s comment for a pull request."""

import re
from collections.abc import Iterable, Sequence
from html import escape

from enginebuild.commands.report.changes import CHANGE_COLUMNS, ChangeSummary
from enginebuild.commands.report.contents import COLUMNS, FIGURE_COLUMNS, Contents, Row
from enginebuild.outputs import speed

_LONGEST_COMMENT = 60_000
"""GitHub refuses a comment of more than 65,536 characters."""


def render(contents: Contents, rows: list[Row], changes: ChangeSummary | None = None) -> str:
    lines = [f"## {_literal(contents.title)}", "", *_table(COLUMNS, rows)]
    if contents.runs:
        slowest = max(contents.runs, key=lambda run: run.seconds)
        count = f"The last build ran {len(contents.runs)} steps."
        lines += ["", f"{count} The slowest, `{slowest.id}`, took {slowest.seconds:.1f} s."]
    if changes:
        lines += ["", "### Change from the last lock", "", f"{_literal(changes.headline)}.", *_changes(changes)]
    if contents.caveats:
        lines += ["", "### Caveats", "", *(f"- {_literal(caveat)}" for caveat in contents.caveats)]
    if contents.figures:
        lines += ["", "### Accuracy", "", *_table(FIGURE_COLUMNS, contents.figures)]
    for entry in contents.searches:
        table = _table(speed.TRIED_COLUMNS, [speed.tried_row(each) for each in entry["tried"]])
        lines += ["", f"### {_literal(speed.tried_heading(entry))}", "", *table]
    for step_id, error in contents.failures.items():
        lines += ["", f"### `{step_id}` failed", "", _code_block(error)]
    return "\n".join(lines) + "\n"


def comment(changes: ChangeSummary) -> str:
    """For a pull request. What matters most comes first, and what does not fit is cut from the end."""
    whole = "\n".join([f"### {_literal(changes.headline)}", *_changes(changes)])
    if len(whole) <= _LONGEST_COMMENT:
        return whole
    start = whole[:_LONGEST_COMMENT].rpartition("\n")[0]
    return f"{start}\n\nThe rest does not fit in a comment: `enginebuild diff` prints all."


def _changes(changes: ChangeSummary) -> list[str]:
    lines = []
    for title, sentences in (("Past the limits", changes.breaches), ("Look at these", changes.alerts)):
        if sentences:
            lines += ["", f"> **{title}**", ">", *(f"> - {_literal(each)}" for each in sentences)]
    if changes.rows:
        lines += ["", *_table(CHANGE_COLUMNS, [])]
        lines += [_table_row("<br>".join(map(_literal, cell)) for cell in row.cells) for row in changes.rows]
    if changes.notes:
        lines += ["", *(f"- Note: {_literal(note)}" for note in changes.notes)]
    return lines


def _table(columns: list[str], rows: Sequence[Sequence[str]]) -> list[str]:
    lines = [_table_row(columns), _table_row("---" for _ in columns)]
    for row in rows:
        lines.append(_table_row(_literal(cell) for cell in row))
    return lines


def _table_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _code_block(text: str) -> str:
    """The fence is longer than any run of backticks in the text, so that the text can't end the block."""
    longest_run = max((len(run) for run in re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}text\n{text}\n{fence}"


def _literal(text: str) -> str:
    """`text` on one line, with nothing that Markdown or HTML would take for markup."""
    one_line = " ".join(text.split())
    escaped = escape(one_line, quote=False).replace(" -&gt; ", " -> ")
    return re.sub(r"([\\`*_\[\]|~!#])", r"\\\1", escaped)
