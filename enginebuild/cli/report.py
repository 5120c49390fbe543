"""`enginebuild report`."""

import argparse
from pathlib import Path

from enginebuild.cli import diff_summary, flags, summary_table, text
from enginebuild.commands.report import changes, contents, html_page, markdown, saving
from enginebuild.commands.status import Standing
from enginebuild.outputs import figures
from enginebuild.outputs.artifact import median_ms

_STDOUT = ("-", "/dev/stdout")
"""Opening /dev/stdout would empty a file that the shell is appending to."""


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_scope(parser)
    flag = parser.add_argument
    flag("-o", "--output", metavar="FILE", help="default: report.html in the output folder; for Markdown, stdout")
    flag("--format", choices=["html", "markdown"], help="default: markdown for a FILE that ends in .md, else html")
    flag("--markdown", dest="format", action="store_const", const="markdown", help="short for --format markdown")


def run(args: argparse.Namespace) -> int:
    is_markdown = args.format == "markdown" if args.format else str(args.output).endswith(".md")
    with flags.open_session(args.file, flags.options(args)._replace(dry_run=True)) as session:
        found = contents.gather(session)
        rows = [_row(standing) for standing in found.artifacts]
        comparison = changes.since_last_lock(session, {standing.name for standing in found.artifacts})
        summary = diff_summary.summarise(comparison) if comparison else None
        if is_markdown:
            page = text.printable(markdown.render(found, rows, summary))
            output = args.output or "-"
        else:
            page = saving.with_checksum(text.printable(html_page.render(found, rows, summary)))
            output = args.output or session.shown("report.html")
        if output in _STDOUT:
            print(page, end="")
        else:
            saving.save(session, page, Path(output))
            text.say(f"wrote {output}")
    return 0


def _row(standing: Standing) -> contents.Row:
    """The row that `status` prints, with the figure and the latency in columns."""
    row = summary_table.row(standing)
    accuracy = figures.describe(standing.entry).headline if standing.entry else ""
    milliseconds = median_ms(standing.entry) if standing.entry else None
    latency = f"{milliseconds:.3g} ms" if milliseconds else ""
    return contents.Row(row.path, row.status, row.size, accuracy, latency, row.note)
