"""What a run prints: findings as they are found, and a summary at the end."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from stepdoctor.cli.job_reports import some_ranks
from stepdoctor.findings import Finding, Report
from stepdoctor.render.terminal import Terminal, identity, places_under, printable, wants_color


class Console:
    """Writes to the stderr that the command was given, whatever the script does to its own."""

    def __init__(self, may_show: Callable[[object], bool]) -> None:
        """`may_show` is false for a finding that another process has shown on this terminal."""
        self._may_show = may_show
        self._terminal = Terminal(wants_color(sys.stderr), places_under(os.getcwd()))
        self._shown: set[tuple[object, ...]] = set()
        self._encoding = sys.stderr.encoding if sys.stderr else "utf-8"
        self._descriptor = os.dup(sys.stderr.fileno()) if sys.stderr else None
        if hasattr(os, "register_at_fork"):
            # A child that outlives the run would keep its reader waiting.
            os.register_at_fork(after_in_child=self._close)

    def alarms(self, report: Report, *, is_one_of_several: bool = False) -> None:
        """Print the errors and warnings that have not been printed."""
        source = [f"first reported by rank {report.rank}"] * is_one_of_several
        for finding in list(report.findings):
            if finding.is_alarm and identity(finding) not in self._shown:
                self._show(replace(finding, evidence=[*finding.evidence, *source]))

    def summary_of_job(self, merged: Report, ranks: int, cut_short: str | None) -> None:
        """A finding that has been shown comes up again only if some ranks don't have it."""
        reminders = ""
        for finding in merged.findings:
            is_new = identity(finding) not in self._shown and self._show(finding)
            if not is_new and (who := some_ranks(finding)):
                reminders += f"{self._terminal.reminder(finding).rstrip()}, {who}\n"
        failure = merged.exit_code and f"one failed with status {merged.exit_code}"
        aside = ", ".join(filter(None, [f"{ranks} ranks", failure or None, cut_short]))
        summary = self._terminal.summary(merged, aside)
        self._write("\n" * bool(merged.findings) + reminders + summary)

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

    def _show(self, finding: Finding) -> bool:
        self._shown.add(identity(finding))
        if is_ours := self._may_show(identity(finding)):
            self._write("\n" + self._terminal.finding(finding))
        return is_ours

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
