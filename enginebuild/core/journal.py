"""What each step last came to in one output folder.

It is what "why" is measured against, and it lets outputs stay fresh after the cache has dropped them.
"""

import json
from pathlib import Path
from typing import Any

from enginebuild.core.step import Record
from enginebuild.store import files
from enginebuild.store.result import Result

FORMAT = 1

Entry = dict[str, Any]
"""A step's `key`, `record` and `result`."""


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._entries, self._failures = self._read()
        self._noted: dict[str, Entry] = {}
        self._judged: dict[str, dict[str, Any] | None] = {}

    def last(self, slot: str) -> Entry | None:
        return self._entries.get(slot)

    def failure(self, step_id: str) -> dict[str, Any] | None:
        """The `key` and `error` of a step that failed when it was last tried."""
        return self._failures.get(step_id)

    @property
    def has_failures(self) -> bool:
        return bool(self._failures)

    def ids(self) -> list[str]:
        return sorted({slot.partition("#")[0] for slot in (*self._entries, *self._failures)})

    def note(self, slot: str, key: str, record: Record, result: Result) -> None:
        self._noted[slot] = {"key": key, "record": record, "result": result.to_json()}

    def note_outcome(self, step_id: str, key: str | None, error: str | None) -> None:
        failure = {"key": key, "error": error} if error else None
        if failure != self._failures.get(step_id):
            self._judged[step_id] = failure

    @property
    def changed(self) -> bool:
        return bool(self._noted or self._judged)

    def save(self) -> None:
        """Merge with what other builds have written meanwhile. The caller holds the output folder's lock."""
        entries, failures = self._read()
        self._entries = entries | self._noted
        self._failures = {name: failure for name, failure in (failures | self._judged).items() if failure}
        document = {"version": FORMAT, "steps": self._entries, "failures": self._failures}
        files.write(self._path, json.dumps(document, separators=(",", ":")).encode())
        self._noted, self._judged = {}, {}

    def _read(self) -> tuple[dict[str, Entry], dict[str, Any]]:
        document = files.read_json(self._path, FORMAT) or {}
        return document.get("steps", {}), document.get("failures", {})
