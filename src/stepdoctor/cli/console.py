"""What a run prints: findings as they are found, and a summary at the end."""

import os
import sys
from contextlib import suppress

from stepdoctor.findings import Finding, Report
from stepdoctor.render.terminal import Terminal, identity, places_under, printable, wants_color


class Console:
    """Writes to the stderr that the command was given, whatever the script does to its own."""

    def __init__(self) -> None:
        self._terminal = Terminal(wants_color(sys.stderr), places_under(os.getcwd()))
        self._shown: set[tuple[object, ...]] = set()
        self._encoding = sys.stderr.encoding if sys.stderr else "utf-8"
        self._descriptor = os.dup(sys.stderr.fileno()) if sys.stderr else None
        if hasattr(os, "register_at_fork"):
            # A child that outlives the run would keep its reader waiting.
            os.register_at_fork(after_in_child=self._close)

    def alarms(self, report: Report) -> None:
        """Print the errors and warnings that have not been printed."""
        for finding in list(report.findings):
            if finding.is_alarm and identity(finding) not in self._shown:
                self._show(finding)

    def summary(self, report: Report, cut_short: str | None) -> None:
        earlier = any(identity(finding) in self._shown for finding in report.findings)
        for finding in report.findings:
            if identity(finding) not in self._shown:
                self._show(finding)
        # By now the first findings have scrolled away, their counts have grown, and a root
        # cause may have taken the place of some.
        alarms = [finding for finding in report.findings if finding.is_alarm and earlier]
        reminders = "".join(map(self._terminal.reminder, alarms))
        summary = self._terminal.summary(report, cut_short)
        self._write("\n" * bool(self._shown) + reminders + summary)

    def say(self, line: str) -> None:
        self._write(f"stepdoctor: {printable(line)}\n")

    def _show(self, finding: Finding) -> None:
        self._shown.add(identity(finding))
        self._write("\n" + self._terminal.finding(finding))

    def _write(self, text: str) -> None:
        # So that a log of both streams keeps their order.
        for stream in (sys.__stdout__, sys.__stderr__):
            with suppress(Exception):
                stream.flush()  # type: ignore[union-attr]
        data = text.encode(self._encoding, "backslashreplace")
        with suppress(OSError):
            while data and self._descriptor is not None:
                data = data[os.write(self._descriptor, data) :]

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with suppress(OSError):
                os.close(descriptor)
