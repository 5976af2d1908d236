"""One process's part in a job of several: who prints the verdict, and who answers with a status."""

import _thread
import time
from collections.abc import Callable
from pathlib import Path

from stepdoctor.cli.job import POLL_S, Job
from stepdoctor.cli.job_reports import by_rank, launchers_report
from stepdoctor.findings import Finding, Report
from stepdoctor.findings.merge import merge_reports

_PATIENCE_S = 8.0
_PATIENCE_AFTER_FAILURE_S = 2.0
"""The others may be waiting for this process in a collective."""


class Team:
    """A process is alone, the parent of workers, one such worker, or one of torchrun's ranks.

    A parent speaks for its workers. Of torchrun's ranks, the last to finish speaks for all: were
    an earlier one to fail for a finding, torchrun would end the rest, perhaps in mid-checkpoint.
    """

    def __init__(self, parents_job: Path | None, on_halt: Callable[[str], None] | None) -> None:
        """`on_halt` hears, in a thread of its own, that another process has halted the job."""
        self._is_worker = parents_job is not None
        self._is_parent = False
        self._on_halt = on_halt
        self._job = Job(parents_job) if parents_job else Job.under_torchrun()
        self._listen()

    def folder_for_worker(self) -> Path:
        if self._job is None:
            self._job, self._is_parent = Job.temporary(), True
            self._listen()
        return self._job.folder

    def _listen(self) -> None:
        job, on_halt = self._job, self._on_halt
        if job is None or on_halt is None:
            return

        def listen() -> None:
            while not (reason := job.reason_to_halt()):
                time.sleep(4 * POLL_S)
            on_halt(reason)

        # Not a `threading.Thread`: scripts count those, and join them all.
        _thread.start_new_thread(listen, ())

    @property
    def has_company(self) -> bool:
        if self._job is None:
            return False
        return self._is_worker or bool(self._job.reports_of_others())

    def may_show(self, what: object) -> bool:
        return self._job is None or self._job.claim(what)

    def share(self, report: Report) -> Report:
        """Tell the others of this process's report, and return what its files should hold."""
        if self._job and not self._is_parent:
            self._job.post(report)
        elif self._job and not report.steps and (workers := self._job.reports_of_others()):
            return launchers_report(report, workers)
        return report

    def halt(self, reason: str) -> None:
        if self._job:
            self._job.ask_to_halt(reason)

    def await_workers(self, *, has_failed: bool) -> None:
        if self._job and self._is_parent:
            self._job.reach("closed")
            patience = _PATIENCE_AFTER_FAILURE_S if has_failed else _PATIENCE_S
            self._job.wait_for_others("told", patience)

    def conclude(
        self, report: Report, tell: Callable[[Report, int], None], *, is_halting: bool
    ) -> list[Finding]:
        """Have `tell` print the verdict on so many ranks, if that falls to this process.

        Returns the findings that this process's exit status answers for.
        """
        job = self._job
        if job is None:
            tell(report, 1)
            return report.findings
        job.reach("closed")
        if is_halting and not (self._is_worker or self._is_parent):
            job.wait_for_others("closed", _PATIENCE_S)
        is_sure = self._is_parent or is_halting
        is_last_here = is_sure or job.have_others_reached("closed", on_this_terminal=True)
        if not self._is_worker and is_last_here and job.claim("the verdict"):
            others = job.reports_of_others(on_this_terminal=not self._is_parent)
            ranks = by_rank([report, *others])
            tell(merge_reports(ranks), len(ranks))
        answers = not self._is_worker and (is_sure or job.have_others_reached("closed"))
        reports = [report, *job.reports_of_others()] if answers else []
        job.reach("told")
        if is_halting:  # Leaving sooner would look like a failure to the others, or their launcher.
            job.wait_for_others("told", _PATIENCE_S * (not self._is_parent))
        if self._is_parent:
            job.remove()
        return [finding for each in reports for finding in each.findings]
