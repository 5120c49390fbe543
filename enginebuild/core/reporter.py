"""Keep a report for each step of a build, and tell the listener and the journal what the scheduler has seen."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

from enginebuild.core import explaining
from enginebuild.core.report import Listener, Report, Status
from enginebuild.errors import Unavailable

if TYPE_CHECKING:
    from enginebuild.core.cache import Cache, Keyed
    from enginebuild.core.journal import Journal, JournalEntry
    from enginebuild.core.step import Name
    from enginebuild.store.result import Result


class Reporter:
    """The reports of one build. Several steps may share an id, and so a report, as when a graph is adapted twice."""

    def __init__(self, cache: Cache, journal: Journal, listener: Listener, dry: bool) -> None:
        self.reports: dict[str, Report] = {}
        """By step id."""
        self.errors: dict[str, Exception] = {}
        """Why each failed step failed, by its id."""
        self._cache = cache
        self._journal = journal
        self._listener = listener
        self._dry = dry
        self._reasons_of_result: dict[int, list[str]] = {}
        """By the id() of a result, why its step was not fresh."""
        self._only_set_back: set[str] = set()
        """The ids of the steps that have had nothing but setbacks so far."""

    def of(self, name: Name) -> Report:
        if name.id not in self.reports:
            self.reports[name.id] = Report(name)
        return self.reports[name.id]

    def not_fresh(self, report: Report, keyed: Keyed, last: JournalEntry | None) -> None:
        """Give a report its reasons, unless an earlier step under its id has. `last` is the journal's entry."""
        report.reasons = report.reasons or explaining.why_not_fresh(keyed, last, self._cache, self._reasons_of_result)

    def found_in(self, report: Report, source: str) -> None:
        """Of several steps under one id, the first that is no setback names the source."""
        if not report.source or report.name.id in self._only_set_back:
            report.source = source

    def started(self, report: Report, keyed: Keyed) -> None:
        report.started = time.time()
        if keyed.step.function and keyed.step.cache != "only":
            self._journal.note_started(report.name.id, keyed.key)
            self._listener.started(report)

    def stopped(self, report: Report) -> None:
        assert report.started
        report.seconds += time.time() - report.started
        self._journal.note_ended(report.name.id)
        self._listener.stopped(report)

    def warn(self, report: Report, warning: str) -> None:
        report.warnings = list(dict.fromkeys([*report.warnings, warning]))
        self._listener.warn(f"{report.name.id}: {warning}")

    def has_result(self, report: Report, keyed: Keyed, result: Result[Any], status: Status) -> None:
        """Call `announce` or `fail` next, as the result's facts say."""
        self._reasons_of_result[id(result)] = report.reasons
        if status != "fresh":
            report.warnings = list(dict.fromkeys(report.warnings + result.warnings))
            report.log = self.log(keyed)

    def announce(self, report: Report, status: Status, setback: str | None) -> None:
        """Give a report its status. Of several steps under one id, one that ran outranks the others."""
        is_first = report.status not in ("built", "restored")
        follows_setbacks = report.name.id in self._only_set_back
        if status == "built" or is_first:
            report.status = status
        if setback:
            if is_first:
                self._only_set_back.add(report.name.id)
            if status != "fresh" and (status == "built" or is_first):
                self._listener.set_back(report, setback)
            return
        self._only_set_back.discard(report.name.id)
        if status == "built" or follows_setbacks:
            report.ran_in_vain = status != "built"
        if status != "fresh" and (status == "built" or is_first or follows_setbacks):
            self._listener.finished(report)

    def fail(self, report: Report, keyed: Keyed | None, error: Exception) -> None:
        """`keyed` is None if the task came to no step. Only a report's first failure counts."""
        if report.status == "failed":
            return
        self.errors[report.name.id] = error
        report.status = "failed"
        report.error = str(error)
        if isinstance(error, OSError):
            report.error = f"{error.strerror}: {error.filename or self._cache.store.folder}"
        if keyed:
            report.log = self.log(keyed) or report.log
        if not self._dry and not isinstance(error, Unavailable):
            self._journal.note_failure(report.name.id, keyed.key if keyed else None, report.error)
        self._listener.finished(report)

    def log(self, keyed: Keyed) -> str | None:
        """The path of a step's log, if it has one on this machine."""
        path = self._cache.store.log(keyed.key)
        return str(path) if path.exists() else None
