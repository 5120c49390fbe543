"""Progress on stderr: a line for each thing that happens, and on a terminal a live view of what is running."""

import time
from typing import TYPE_CHECKING

from enginebuild.cli import text
from enginebuild.common.light import RLock
from enginebuild.core.report import Listener, Report

if TYPE_CHECKING:
    from enginebuild.cli.live import LiveView

_SMALLEST_SHOWN_TRANSFER = 1 << 20

SECONDS_BETWEEN_LINES = 20
"""Without a live view, a running step says what it is doing at most this often."""


class Progress(Listener):
    """Prints the events of a build. With `live`, running steps are shown in a view that is redrawn."""

    def __init__(self, live: bool) -> None:
        self._wants_live = live
        self._mutex = RLock()
        self._view: LiveView | None = None
        self._said: set[str] = set()
        """What has been printed and is not to be repeated."""
        self._last_line: dict[str, float] = {}
        """Without a live view, when each step that has started last had a line."""

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._view:
            self._view.close()

    def started(self, report: Report) -> None:
        if view := self._live_view():
            view.show(report.name.id, "starting")
        else:
            self._last_line[report.name.id] = time.monotonic()
            self._print(f"started  {report.name.id}: {text.some(report.reasons)}")

    def phase(self, report: Report, words: str) -> None:
        name = report.name.id
        now = time.monotonic()
        if self._view:
            self._view.show(name, words)
        elif now - self._last_line.get(name, now) >= SECONDS_BETWEEN_LINES:
            self._last_line[name] = now
            self._print(f"running  {name}: {words}")

    def waiting(self, report: Report, what: str) -> None:
        if self._view:
            self._view.show(report.name.id, f"waiting for {what}")
        else:
            self._print_once(f"waiting  {report.name.id} is waiting for {what}")

    def stopped(self, report: Report) -> None:
        if self._view:
            self._view.hide(report.name.id)

    def finished(self, report: Report) -> None:
        name = report.name.id
        if report.status == "failed":
            self._print_failure(report)
        elif report.shown_status == "built":
            why = f": {text.some(report.reasons)}" if self._view else ""  # without a view, `started` has said why
            self._print(f"built    {name} in {report.seconds:.1f} s{why}", "green")
        else:
            self._print(f"restored {name} from {report.source}: {text.some(report.reasons)}", "cyan")
        for warning in report.warnings:
            self.warn(f"{name}: {warning}")

    def set_back(self, report: Report, why: str) -> None:
        self._print(f"tried    {report.name.id}: {why}", "yellow")

    def transfer(self, label: str, done: int, total: int) -> None:
        if total < _SMALLEST_SHOWN_TRANSFER:
            return
        view = self._live_view()
        if not view:
            self._print_once(f"{label} ({text.size(total)})")
        elif done < total:
            view.show(label, f"{text.size(done)} of {text.size(total)}")
        else:
            view.hide(label)

    def warn(self, words: str) -> None:
        self._print_once(f"warning: {words}", "yellow")

    def _print_failure(self, report: Report) -> None:
        error = report.error or ""
        if not report.log and "\n" not in error:  # one cause, such as a missing package, may stop many steps
            if error not in self._said:
                self._said.add(error)
                self._print(f"failed   {report.name.id}: {error}", "red")
            return
        self._print(f"failed   {report.name.id}", "bold red")
        self._print("  " + error.replace("\n", "\n  "))
        if report.log:
            self._print(f"  the whole log: {report.log} (enginebuild log {report.name.id})")

    def _live_view(self) -> "LiveView | None":
        """The view is started when it is first needed, so that a build with nothing to do never imports rich."""
        with self._mutex:
            if self._wants_live and not self._view:
                from enginebuild.cli.live import LiveView

                self._view = LiveView()
        return self._view

    def _print_once(self, line: str, style: str = "") -> None:
        if line not in self._said:
            self._said.add(line)
            self._print(line, style)

    def _print(self, line: str, style: str = "") -> None:
        with self._mutex:
            if self._view:
                self._view.print(line, style)
            else:
                text.say(line, error=True)
