"""What a report says, whatever its format."""

from typing import NamedTuple, TypedDict

from enginebuild.commands import status
from enginebuild.commands.make import LAST_BUILD, Make
from enginebuild.commands.session import Session
from enginebuild.outputs import artifact, figures, speed
from enginebuild.outputs.formats import ManifestEntry
from enginebuild.store import files

COLUMNS = ["artifact", "status", "size", "accuracy", "latency", "note"]
FIGURE_COLUMNS = ["artifact", "figure", "measured on", "device"]


class Row(NamedTuple):
    """One artifact, under COLUMNS."""

    path: str
    status: str
    size: str
    accuracy: str
    latency: str
    note: str


class FigureRow(NamedTuple):
    """One metric of one output of an artifact, under FIGURE_COLUMNS."""

    path: str
    figure: str
    samples: str
    device: str


class StepRun(NamedTuple):
    """A step that ran in the last build."""

    id: str
    status: str
    reasons: list[str]
    started: float
    seconds: float


class Contents(NamedTuple):
    """How a spec's artifacts and steps stand, and what the last build did."""

    title: str
    artifacts: list[status.Standing]
    """Some may have left the spec, and so have a model, a precision or a target that it lacks."""
    figures: list[FigureRow]
    caveats: list[str]
    nodes: list[status.Node]
    runs: list[StepRun]
    """From the last build that ran any step, in the order in which they started."""
    failures: dict[str, str]
    """The error of each step that failed in that build, and is not fresh now."""

    @property
    def searches(self) -> list[ManifestEntry]:
        """The entries of the engines of `best`."""
        entries = (each.entry for each in self.artifacts if each.entry and each.name.kind == "engine")
        return [entry for entry in entries if "chosen" in entry]


class _StoredStep(TypedDict):
    """The fields of a step in LAST_BUILD that a report uses."""

    id: str
    status: str
    reasons: list[str]
    error: str | None
    started: float | None
    seconds: float


def gather(session: Session) -> Contents:
    """`session` must have the option `dry_run`."""
    make = Make(session)
    artifacts = status.artifacts(make)
    nodes = status.nodes(make)
    not_fresh = {node.name.id for node in nodes if node.status != "fresh"}
    runs = []
    failures = {}
    for step in _last_build(session):
        if step["started"]:
            runs.append(StepRun(step["id"], step["status"], step["reasons"], step["started"], step["seconds"]))
        if step["error"] and step["id"] in not_fresh:
            failures[step["id"]] = step["error"]
    runs.sort(key=lambda run: run.started)
    title = f"{session.spec.root.name}/{session.spec.path.name}"
    caveats = artifact.caveats(artifact.Artifact.from_entry(each.entry) for each in artifacts if each.entry)
    for each in artifacts:
        if each.entry and (warning := speed.no_faster_than_fp16(each.entry, session.folder.entries)):
            caveats.append(f"{each.name.goal}: {warning}")
    return Contents(title, artifacts, _figure_rows(artifacts), caveats, nodes, runs, failures)


def _figure_rows(artifacts: list[status.Standing]) -> list[FigureRow]:
    rows = []
    for path, wording in figures.describe_once({each.path: each.entry for each in artifacts if each.entry}).items():
        device = "GPU" if wording.on_gpu else "CPU"
        rows += [FigureRow(path, figure, wording.samples, device) for figure in wording.figures]
    return rows


def _last_build(session: Session) -> list[_StoredStep]:
    document = files.read_json(session.folder.private / LAST_BUILD, 1)
    return document["steps"] if document else []
