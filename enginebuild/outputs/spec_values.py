"""The values of the spec's keys, kept in the lock file so that `diff` can show an old and a new one.

A record has only a digest of each key, and the judge looks at nothing else. The values are in one table beside the
records, by key and digest. So each is written once, two tables merge as a union, and no record changes for them.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from enginebuild.store import digests

_LONGEST = 4000
"""In characters of JSON. A longer value, such as a large constant under `graph.freeze`, is not kept."""
_ODD_URL = r"""://[^"]*['\s\\]"""
"""A URL with a quote or a space in it. Its password may have escaped `urls.scrubbed`."""


def digest_of(text: str) -> str:
    """What a record has for a key. `text` is its value as sorted JSON, without passwords or the home folder."""
    return digests.of_json(text)[:12]


class SpecValues:
    """A table of values. Those of releases up to 0744e52 are empty."""

    def __init__(self, table: Mapping[str, Mapping[str, Any]] | None = None) -> None:
        """A value that does not have its digest was edited by hand, and is dropped."""
        self._values: dict[tuple[str, str], Any] = {}
        for key, by_digest in (table or {}).items():
            for digest, value in by_digest.items():
                if digest_of(json.dumps(value, sort_keys=True)) == digest:
                    self._values[key, digest] = value

    def get(self, key: str, digest: str | None) -> Any:
        """None if it is not known. No key has that value: one that is unset has no digest."""
        return self._values.get((key, digest)) if digest else None

    def add(self, key: str, text: str) -> None:
        """Keep a value, unless it is not fit for a lock file. `text` is as for `digest_of`."""
        if len(text) > _LONGEST or re.search(_ODD_URL, text):
            return
        try:
            self._values[key, digest_of(text)] = json.loads(text, parse_constant=_refuse)
        except ValueError:
            return

    def update(self, other: SpecValues) -> None:
        self._values |= other._values

    def to_json(self, specs: Iterable[Mapping[str, str]]) -> dict[str, dict[str, Any]]:
        """The sorted table of those values that some records use. `specs` has each record's digests."""
        used = {pair for spec in specs for pair in spec.items()}
        table: dict[str, dict[str, Any]] = {}
        for key, digest in sorted(used & self._values.keys()):
            table.setdefault(key, {})[digest] = self._values[key, digest]
        return table


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}")
