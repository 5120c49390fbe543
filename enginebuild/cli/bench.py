"""`enginebuild bench`."""

from __future__ import annotations

import argparse
import math
from typing import TYPE_CHECKING

from enginebuild.cli import flags, layer_table, specs, summary, summary_table, text
from enginebuild.cli.answers import Answer
from enginebuild.commands import bench
from enginebuild.commands.session import Options
from enginebuild.outputs import artifact, figures

if TYPE_CHECKING:
    from enginebuild.outputs.formats import ManifestEntry

_COLUMNS = ["engine", "profile", "median ms", "p99 ms", "runs/s", "speed", "size", "GPU memory"]


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_goals(parser, several=True)
    flags.add_remote(parser)
    flags.add_json(parser)
    flag = parser.add_argument
    flag("--seconds", type=_seconds, default=1.0, help="how long to time each profile (default: 1)")
    flag("--specialise", action="store_true", help="time the kernels that RTX compiles for one exact shape")
    flag("--layers", action="store_true", help="also show where the time goes, layer by layer")
    flag("--skip-unavailable", action="store_true", help="skip engines that this machine can't build")


def run(args: argparse.Namespace) -> int:
    return specs.for_each(args, flags.options(args)._replace(keep_going=True), _bench)


def _bench(args: argparse.Namespace, file: str | None, options: Options) -> Answer:
    with flags.open_session(file, options) as session:
        benchmark = bench.run(session, args.seconds, args.specialise, args.layers)
    lines = [_table(benchmark.rows)] if benchmark.rows else []
    lines += [f"{artifact.name_of(entry).goal}: {_accuracy(entry)}" for entry in benchmark.entries]
    lines += summary.caveats([artifact.Artifact.from_entry(entry) for entry in benchmark.entries])
    lines += [layer_table.render(each) for each in benchmark.layers]
    lines += [f"not timed: {path}: {why}" for path, why in benchmark.skipped.items()]
    text.say("\n".join(lines), error=args.json)
    document = {"version": 1, "ok": benchmark.ok, "results": benchmark.rows, "skipped": benchmark.skipped}
    if args.layers:
        document["layers"] = benchmark.layers
    return Answer(0 if benchmark.ok else 1, document)


def _table(rows: list[bench.Row]) -> str:
    """Each row's speed is relative to the first precision of the same model, target and profile."""
    baselines: dict[tuple[str, str, str], float] = {}
    cells = []
    for row in rows:
        baseline_ms = baselines.setdefault((row["model"], row["target"], row["profile"]), row["median_ms"])
        cells.append(_cells(row, baseline_ms))
    gpus = dict.fromkeys(row["gpu"] for row in rows)
    return f"{text.table(_COLUMNS, cells)}\non {'; '.join(gpus)}"


def _cells(row: bench.Row, baseline_ms: float) -> list[str]:
    sizes = " ".join(f"{name}={size}" for name, size in row["sizes"].items())
    return [
        f"{row['model']}:{row['precision']}:{row['target']}",
        f"{row['profile']} {sizes}" if sizes else "-",
        f"{row['median_ms']:.3f}",
        f"{row['p99_ms']:.3f}",
        f"{row['per_second']:,.0f}",
        f"{baseline_ms / row['median_ms']:.2f}x" if row["median_ms"] else "-",
        text.size(row["size"]),
        text.size(row["memory"]),
    ]


def _accuracy(entry: ManifestEntry) -> str:
    """Only the engine's own figure belongs beside its speed, and never that of its graph."""
    return figures.describe(entry).headline if entry["verified"] else summary_table.where_measured(entry)


def _seconds(given: str) -> float:
    try:
        seconds = float(given)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise argparse.ArgumentTypeError(f"{given!r} is not a number of seconds above 0")
    return seconds
