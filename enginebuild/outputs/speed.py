"""What the manifest shows of engines' speed, in words: which are no faster than fp16, and what `best` tried."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from enginebuild.common import gpu, words
from enginebuild.common.precisions import PRECISIONS
from enginebuild.outputs import artifact

if TYPE_CHECKING:
    from enginebuild.outputs.formats import ManifestEntry, Tried

TRIED_COLUMNS = ["variant", "latency", "error", "size", "verdict"]

_BASELINE = "fp16"


def no_faster_than_fp16(entry: ManifestEntry, entries: Mapping[str, ManifestEntry]) -> str | None:
    """The warning for a quantised engine that one GPU has timed, and found no faster than the current fp16 one."""
    precision = PRECISIONS.get(entry["precision"])
    if entry["kind"] != "engine" or not precision or not precision.quantises_weights:
        return None
    baseline = entries.get(artifact.engine_path(entry["model"], _BASELINE, str(entry["target"])))
    if not baseline or not (baseline["up_to_date"] and baseline["verified"] and entry["verified"]):
        return None
    ours = entry["verification"]
    theirs = baseline["verification"]
    if ours["gpu"] != theirs["gpu"]:
        return None
    figures = []
    for profile, latency in (ours["latency"] or {}).items():
        other = (theirs["latency"] or {}).get(profile)
        if other and latency["median_ms"] >= other["median_ms"]:
            where = f" in the profile {profile}" if len(ours["latency"]) > 1 else ""
            figures.append(f"{latency['median_ms']:.3g} ms against {other['median_ms']:.3g} ms{where}")
    if not figures:
        return None
    return (
        f"{precision.name} is no faster than {_BASELINE} on the {gpu.name_in(ours['gpu'])}: {'; '.join(figures)}. "
        f"`enginebuild bench --layers {artifact.name_of(entry).goal}` shows where the time goes, "
        "and `precisions: [best]` publishes whichever is faster"
    )


def tried_heading(entry: ManifestEntry) -> str:
    chosen = entry["chosen"]
    profiles = next((list(each["latency_ms"]) for each in entry["tried"] if "latency_ms" in each), [])
    heading = f"{artifact.name_of(entry).goal} is {chosen['name']}, timed on the {gpu.name_in(chosen['gpu'])}"
    return f"{heading} (profiles {' / '.join(profiles)})" if len(profiles) > 1 else heading


def tried_row(tried: Tried) -> list[str]:
    """Under TRIED_COLUMNS."""
    latencies = " / ".join(f"{ms:.3g}" for ms in tried.get("latency_ms", {}).values())
    error = f"{tried['error']:.2g}" if "error" in tried else "-"
    return [
        tried["name"],
        f"{latencies} ms" if latencies else "-",
        f"{error} on the CPU" if tried.get("error_on") == "CPU" else error,
        words.size(tried["size"]) if "size" in tried else "-",
        f"{tried['verdict']}: {tried['reason']}" if tried["reason"] else tried["verdict"],
    ]
