"""Add results of sweep.py to results.jsonl, and write the tables of docs/architectures.md from that file.

    python benchmarks/architectures/table.py [FILE...]

Each FILE is a result in the sweep's folder, or holds what the sweep printed. The last result of an architecture wins.
causes.json has a sentence for each one that fails.
"""

import json
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
RESULTS = HERE / "results.jsonl"
PAGE = HERE.parent.parent / "docs/architectures.md"
MARK = "<!-- Written by benchmarks/architectures/table.py. -->\n"


def read(paths: list[Path]) -> dict[str, dict]:
    lines = [line for path in paths for line in path.read_text().splitlines() if line.startswith('{"library"')]
    return {result["name"]: result for result in map(json.loads, lines)}


def table(headings: list[str], rows: list[list[object]]) -> list[str]:
    return ["| " + " | ".join(map(str, row)) + " |" for row in (headings, ["---"] * len(headings), *rows)]


def tables(listed: dict, results: dict[str, dict], causes: dict[str, str]) -> list[str]:
    setups = list(dict.fromkeys(json.dumps(result["versions"]) for result in results.values()))
    totals = []
    failed = []
    built = []
    for library, names in listed["chosen"].items():
        ran = [results[name] for name in names if name in results]
        for result in ran:
            row = [f"`{result['name']}`", library, setups.index(json.dumps(result["versions"])) + 1]
            if "failed" in result:
                failed.append([*row, result["failed"], causes[result["name"]]])
            else:
                built.append(row + _figures(result))
        totals.append([library, len(names), len(ran), sum("failed" not in result for result in ran)])
    totals.append(["all", *(sum(row[column] for row in totals) for column in (1, 2, 3))])

    lines = ["", "## Totals", ""]
    lines += table(["library", "listed", "run", "published", "of those run"], [_with_share(row) for row in totals])
    lines += ["", "## Setups", ""]
    lines += table(["setup", "code", "libraries"], [_setup(number, each) for number, each in enumerate(setups, 1)])
    lines += ["", "## Not published", "", *table(["architecture", "library", "setup", "step", "cause"], failed)]
    if not_run := [name for names in listed["chosen"].values() for name in names if name not in results]:
        lines += ["", "## Not run", "", _names(not_run)]
    lines += ["", "## Published", ""]
    lines += table(["architecture", "library", "setup", "engines", "export", "error", "in fp16"], built)
    passed_over = [name for names in listed["passed over"].values() for name in names]
    return [*lines, "", "## Passed over", "", _names(passed_over), ""]


def _with_share(row: list) -> list[object]:
    return [*row, f"{row[3] / row[2]:.1%}" if row[2] else ""]


def _setup(number: int, text: str) -> list[object]:
    versions = {name: version for name, version in json.loads(text).items() if "-cu1" not in name}
    return [number, f"`{versions.pop('code')}`", ", ".join(f"{name} {version}" for name, version in versions.items())]


def _figures(result: dict) -> list[object]:
    engines = f"{result['engines']}, KV cache" if result["kv_cache"] else result["engines"]
    error = "unchecked" if result["unchecked"] else f"{result['error']:.2g}"
    return [engines, "; ".join(result["export"]) or "dynamo", error, f"{result['share']:.0%}"]


def _names(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def main() -> None:
    results = read([path for path in (RESULTS, *map(Path, sys.argv[1:])) if path.exists()])
    for result in results.values():
        if "failed" in result:
            result["error"] = result["error"][:400]
    RESULTS.write_text("".join(json.dumps(result) + "\n" for result in results.values()))
    listed = json.loads((HERE / "list.json").read_text())
    causes = json.loads((HERE / "causes.json").read_text())
    prose = PAGE.read_text().partition(MARK)[0]
    PAGE.write_text(prose + MARK + "\n".join(tables(listed, results, causes)))


if __name__ == "__main__":
    main()
