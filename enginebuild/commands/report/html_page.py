"""The report as one HTML page, with no script and nothing to fetch."""

from html import escape

from enginebuild.commands.report import colours, figures, search_plot
from enginebuild.commands.report.changes import CHANGE_COLUMNS, ChangeSummary
from enginebuild.commands.report.contents import COLUMNS, FIGURE_COLUMNS, Contents, FigureRow, Row
from enginebuild.outputs import speed
from enginebuild.outputs.formats import ManifestEntry

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2128; background: #fff; margin: 2rem auto; max-width: 72rem;
       padding: 0 1rem }
h1 { margin-bottom: 0 } h2 { margin-top: 2.2rem } h3 { margin: .4rem 0; font-size: 1rem } p { color: #57606a }
table { border-collapse: collapse; width: 100% } th { text-align: left }
td, th { padding: .25rem .7rem .25rem 0; border-bottom: 1px solid #e4e7eb; vertical-align: top }
.artifacts td:is(:nth-child(-n+3), :nth-child(5)) { white-space: nowrap }
pre { background: #f6f8fa; padding: .8rem; overflow-x: auto; white-space: pre-wrap }
svg { max-width: 100%; height: auto; font-size: 12px } .plots { display: flex; flex-wrap: wrap; gap: 1rem 2rem }
.tag { padding: .05rem .5rem; border-radius: .6rem }
"""


def render(contents: Contents, rows: list[Row], changes: ChangeSummary | None = None) -> str:
    body = "".join(_table_row(row) for row in rows)
    plots = "".join(f"<div><h3>{title}</h3>{plot}</div>" for title, plot in figures.plots(contents.artifacts).items())
    statuses = dict.fromkeys(node.status for node in contents.nodes)
    legend = " ".join(_tag(status) for status in statuses)
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{escape(contents.title)}</title><style>{_STYLE}</style>
<h1>{escape(contents.title)}</h1>
<h2>Artifacts</h2><table class="artifacts">{_header(COLUMNS)}{body}</table>
{_failures(contents.failures)}
{_changes(changes) if changes else ""}
{_caveats(contents.caveats)}
{_accuracy(contents.figures)}
{"".join(map(_search, contents.searches))}
<h2>Engines by precision and target</h2><div class="plots">{plots}</div>
<h2>Steps</h2><p>{legend}</p>{figures.graph(contents.nodes)}
<h2>The last build</h2>{figures.timeline(contents.runs)}
</html>
"""


def _header(columns: list[str]) -> str:
    return "<tr>" + "".join(f"<th>{column}</th>" for column in columns) + "</tr>"


def _table_row(row: Row) -> str:
    cells = [escape(row.path), _tag(row.status)]
    cells += [escape(cell) for cell in (row.size, row.accuracy, row.latency, row.note)]
    return "<tr>" + "".join(f"<td>{cell}" for cell in cells)


def _changes(changes: ChangeSummary) -> str:
    parts = [f"<h2>Change from the last lock</h2><p>{escape(changes.headline)}.</p>"]
    if changes.alerts:
        parts.append("<ul>" + "".join(f"<li><strong>{escape(alert)}</strong>" for alert in changes.alerts) + "</ul>")
    if changes.rows:
        rows = ("".join(f"<td>{'<br>'.join(map(escape, cell))}" for cell in row.cells) for row in changes.rows)
        parts.append(f"<table>{_header(CHANGE_COLUMNS)}{''.join(f'<tr>{row}' for row in rows)}</table>")
    parts += [f"<p>Note: {escape(note)}.</p>" for note in changes.notes]
    return "".join(parts)


def _caveats(caveats: list[str]) -> str:
    if not caveats:
        return ""
    return "<h2>Caveats</h2><ul>" + "".join(f"<li>{escape(caveat)}" for caveat in caveats) + "</ul>"


def _accuracy(rows: list[FigureRow]) -> str:
    if not rows:
        return ""
    body = "".join("<tr>" + "".join(f"<td>{escape(cell)}" for cell in row) for row in rows)
    return f"<h2>Accuracy</h2><table>{_header(FIGURE_COLUMNS)}{body}</table>"


def _search(entry: ManifestEntry) -> str:
    rows = "".join("<tr>" + "".join(f"<td>{escape(cell)}" for cell in speed.tried_row(each)) for each in entry["tried"])
    return (
        f"<h2>{escape(speed.tried_heading(entry))}</h2><table>{_header(speed.TRIED_COLUMNS)}{rows}</table>"
        f"<h3>Each variant's error against latency</h3>{search_plot.plot(entry['tried'])}"
    )


def _failures(failures: dict[str, str]) -> str:
    if not failures:
        return ""
    sections = [f"<h3>{escape(step_id)}</h3><pre>{escape(error)}</pre>" for step_id, error in failures.items()]
    return "<h2>Failures</h2>" + "".join(sections)


def _tag(status: str) -> str:
    return f'<span class="tag" style="background:{colours.OF_STATUS[status]}">{status}</span>'
