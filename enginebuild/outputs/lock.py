"""engines.lock: each artifact's digest, with all that it was made from.

It is sorted JSON with no machine's paths in it. Each artifact has a record of its own, so that the files of runners
with different GPUs can be merged (see merge.py). It is checked in, so it is read as anyone's input.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from enginebuild import __version__
from enginebuild.errors import UsageError
from enginebuild.outputs import file_sets
from enginebuild.outputs.artifact import files_of
from enginebuild.store import digests, files
from enginebuild.store.result import Result

if TYPE_CHECKING:
    from enginebuild.outputs.formats import LockRecord, PinnedStep
    from enginebuild.outputs.spec_values import SpecValues
    from enginebuild.store.database import Database

Value = TypeVar("Value")

FORMAT = 1

_ANCESTORS_KEPT = 8
"""A merge can tell that a record is newer than any of this many before it."""


class Lock:
    """The content of a lock file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.pins: dict[str, PinnedStep] = {}
        """The fetch step of each `repo@revision` or URL."""
        self.artifacts: dict[str, LockRecord] = {}
        """By path."""
        self.latest: dict[str, str] = {}
        """The newest digest of each input file or set that some record has an older one of.

        A serving host lacks the file, and this is how it knows which records are behind.
        """
        self._stored_values: dict[str, dict[str, Any]] = {}

    @cached_property
    def values(self) -> SpecValues:
        """What the digests of the spec's keys stand for."""
        from enginebuild.outputs.spec_values import SpecValues

        return SpecValues(self._stored_values)

    @classmethod
    def read(cls, path: Path, cache: Database | None = None) -> Lock:
        """An empty lock if there is no file. `cache` remembers what was valid, as validating imports pydantic."""
        return cls.parse(path.read_bytes(), path, cache) if path.exists() else cls(path)

    @classmethod
    def parse(cls, data: bytes, path: Path, cache: Database | None = None) -> Lock:
        """As `read`, for a file's content."""
        lock = cls(path)
        document = files.parse_json(data, path, FORMAT)
        mark = [__version__, digests.of_bytes(data)]
        if not cache or cache.get(f"lock/{path}") != mark:
            from enginebuild.outputs import lock_schema

            if damage := lock_schema.why_unparsed(data) if document is None else lock_schema.damage(document):
                fix = "after a merge conflict, take either side; or remove it, and run `enginebuild lock`"
                raise UsageError(f"{path} is damaged or not a lock file ({damage}): {fix}")
            if cache:
                cache.set(f"lock/{path}", mark)
        assert document
        lock.pins = document["pins"]
        lock.artifacts = document["artifacts"]
        lock.latest = document.get("latest", {})
        lock._stored_values = document.get("values", {})
        return lock

    def write(self, expected: Collection[str]) -> None:
        """Write the file, without the artifacts that are no longer `expected`, or what only they needed.

        Needs the output folder's lock.
        """
        self.artifacts = {path: record for path, record in self.artifacts.items() if path in expected}
        inputs = {pair for record in self.artifacts.values() for pair in file_sets.with_inputs(record).items()}
        used = {observation for observation, _ in inputs}
        self.pins = {source: pin for source, pin in self.pins.items() if f"pin:{source}" in used}
        behind = {observation for observation, value in inputs if self.latest.get(observation, value) != value}
        self.latest = {observation: self.latest[observation] for observation in behind}
        document: dict[str, object] = {"version": FORMAT, "pins": _sorted(self.pins)}
        if self.latest:
            document["latest"] = _sorted(self.latest)
        if values := self.values.to_json(record["spec"] for record in self.artifacts.values()):
            document["values"] = values
        document["artifacts"] = _sorted(self.artifacts)
        files.remove_partials(self.path)
        files.write(self.path, files.readable_json(document))

    def put(self, path: str, record: LockRecord) -> None:
        """Record an artifact that has just been made, as the successor of the record at its path."""
        self.latest |= {name: value for name, value in file_sets.with_inputs(record).items() if is_file_input(name)}
        old = self.artifacts.get(path)
        if old and _content(old) == _content(record):
            return
        if old:
            record = {**record, "replaces": " ".join([record_id(old), *ancestors(old)][:_ANCESTORS_KEPT])}
        self.artifacts[path] = record

    def results(self) -> dict[str, Result[Any]]:
        """The results that outrank any in the cache, by key: pins, and engines and choices, which vary by build."""
        steps = [*self.pins.values(), *(record["step"] for record in self.artifacts.values() if "step" in record)]
        steps += [record["choice"] for record in self.artifacts.values() if "choice" in record]
        return {step["key"]: Result(step["files"], step["facts"]) for step in steps}

    def blobs(self) -> set[str]:
        """Every digest that a rollback to this lock could need."""
        found = {digest for pin in self.pins.values() for digest in pin["files"].values()}
        return found.union(*map(blobs_of, self.artifacts.values()))


def blobs_of(record: LockRecord) -> set[str]:
    """The digests of an artifact's files, and of what `--from onnx` needs with them."""
    found = set(files_of(record["manifest"]).values())
    for result in (record.get("step"), record.get("reference")):
        if result:
            found.update(result["files"].values())
    return found


def record_id(record: LockRecord) -> str:
    """It covers the record's history too, so a return to earlier content is a new record."""
    return digests.of_json(record)[:8]


def ancestors(record: LockRecord) -> list[str]:
    """The ids of the records that this one came after."""
    return record.get("replaces", "").split()


def is_file_input(observation: str) -> bool:
    """Whether a serving host may lack it."""
    return observation.startswith(("file:", "bytes:", "code:", "list:", "link:")) or file_sets.is_set(observation)


def pin_value(pin: PinnedStep | None) -> str | None:
    """The commit or the digest that a pin stands for."""
    return fetched_value(pin["facts"]) if pin else None


def fetched_value(facts: Mapping[str, str]) -> str:
    """The commit or the digest among the facts of a fetch step."""
    return facts.get("commit") or facts["sha256"]


def _content(record: LockRecord) -> dict[str, object]:
    return {key: value for key, value in record.items() if key != "replaces"}


def _sorted(table: dict[str, Value]) -> dict[str, Value]:
    return {name: table[name] for name in sorted(table)}
