import copy
import json
from pathlib import Path

import pytest

from enginebuild.cli import dispatch
from enginebuild.outputs.spec_values import digest_of
from tests.project import Run

OLD_LOCK = Path(__file__).with_name("91e2b92.lock")
"""Written by that release, for the project of `tests.diff.test_command.write_project`."""
GRAPH = "m/m.fp16.onnx"
ENGINE = "m/m.fp16.ada.engine"


class Draft:
    """A lock file of one graph and its engine, to edit by hand. What it says of a GPU is made up."""

    def __init__(self):
        self.document = json.loads(OLD_LOCK.read_text())
        self.document["artifacts"] = {path: self.document["artifacts"][path] for path in (GRAPH, ENGINE)}
        self.graph, self.engine = (record["manifest"] for record in self.records)
        self.set("tolerance", None)
        self.check(l2={"value": 0.01, "max": 0.02})

    @property
    def records(self):
        return list(self.document["artifacts"].values())

    def set(self, key, value):
        for record in self.records:
            record["spec"].pop(key, None)
            if value is not None:
                record["spec"][key] = digest = digest_of(json.dumps(value, sort_keys=True))
                self.document.setdefault("values", {}).setdefault(key, {})[digest] = value

    def check(self, checked=8, inputs="real", **metrics):
        figures = {"errors": {"y": metrics["l2"]["value"]}, "metrics": {"y": metrics}}
        about = {"status": "passed", "inputs": inputs, "against": "source", "samples": {"checked": checked, "total": 8}}
        self.graph["check"] = figures | about
        self.engine["check"] = copy.deepcopy(self.graph["check"])

    def skip_check(self):
        self.graph["check"] = self.engine["check"] = {"status": "unchecked", "reason": "--no-check"}

    def verify(self, ms, gpu="L4", batch=4, profile="online"):
        latency = {profile: {"median_ms": ms, "sizes": {"batch": batch}}}
        self.engine |= {"verified": True, "verification": {"gpu": gpu, "errors": {"y": 0.01}, "latency": latency}}


class Pair:
    """Two drafts, and `diff` on them in this process."""

    def __init__(self, folder, capsys):
        self.old = Draft()
        self.new = Draft()
        self.files = [folder / "old.lock", folder / "new.lock"]
        self._capsys = capsys

    def run(self, *flags):
        for file, draft in zip(self.files, (self.old, self.new), strict=True):
            file.write_text(json.dumps(draft.document))
        args = dispatch.parse(["diff", *map(str, self.files), *flags])
        return Run(args.run(args), *self._capsys.readouterr())

    def of(self, path, field):
        (found,) = (each for each in self.run("--json").json["artifacts"] if each["path"] == path)
        return found[field] if field == "status" else [(each["kind"], each["text"]) for each in found[field]]


@pytest.fixture
def pair(tmp_path, capsys):
    return Pair(tmp_path, capsys)
