"""One run in one process: the program, the watch around it, and a report however it ends."""

import os
import shlex
import sys
import threading
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import NoReturn

from stepdoctor.findings import Finding, Report
from stepdoctor.findings.credentials import masked
from stepdoctor.patching import Patches
from stepdoctor.runner import halt, interpreter
from stepdoctor.runner.console import Console
from stepdoctor.runner.options import RunOptions
from stepdoctor.runner.program import NothingToRun, Program
from stepdoctor.runner.report_files import ReportFiles
from stepdoctor.runner.session import Session, shown_as
from stepdoctor.runner.sigterm import Sigterm
from stepdoctor.runner.sweep import Job, sweep_report, when_job_ends
from stepdoctor.watcher import hide_own_frames

_FAILING = {"error": ("error",), "warning": ("error", "warning")}

_has_virtual_gpu = False
"""A forked worker inherits its parent's."""


class Run(Session):
    """A watch of this process, which prints and saves its report however the process ends."""

    def __init__(self, options: RunOptions) -> None:
        global _has_virtual_gpu
        self.options = options
        self.patches = Patches()
        self._pid = os.getpid()
        self._closed = False
        self._job_findings: list[Finding] | None = None
        """In a job, the findings that decide this process's status."""
        self._sweep: list[tuple[Job, Report]] = []
        """The jobs of a sweep that have ended."""
        self._finishing = threading.RLock()
        self._console = Console(options.settings.folder)
        self._children = halt.ChildProcesses() if options.stop or options.steps else None
        if options.gpu is not None and not _has_virtual_gpu:
            from stepdoctor.gpu import virtual_gpu

            _has_virtual_gpu = True
            self.patches.enter_context(virtual_gpu(options.gpu))
        folder = options.settings.save_failure
        if folder and options.rank:
            folder /= f"rank{options.rank}"
        settings = replace(options.settings, last_step=options.steps, save_failure=folder)
        super().__init__(settings, self._print, self._on_step)
        self._set_rank(options.rank)

        # An earlier run's report must not pass for this one's.
        self._save()
        self._sigterm = Sigterm(on_arrival=self._save, on_fatal=self._on_sigterm)
        halt.before_os_exit(self._on_os_exit)
        when_job_ends(self.patches, self._on_job_end, self.report.disabled)

    def execute(self, program: Program, preloaded: frozenset[str]) -> NoReturn:
        """Run the program, and end the process as it would have ended."""
        ending, console = None, self._console
        if not self.report.rank and "RANK" not in os.environ:  # `examine` takes one process.
            gpu = ["--gpu", self.options.gpu] if self.options.gpu else []
            command = masked(shlex.join([*gpu, *program.words]))
            console.terminal = replace(console.terminal, command=command)
        try:
            program.run(preloaded)
        except NothingToRun as error:
            self._closed = True
            self._files.discard()
            self._console.say(str(error))
            sys.exit(2)
        except BaseException as error:
            ending = error

        interrupted = type(ending) is KeyboardInterrupt
        by_itself = ending is None or isinstance(ending, SystemExit)
        if ending is not None and self._is_owner():
            with self._uninterrupted():
                self.examine(ending)
        status = interpreter.print_ending(ending)
        del ending

        if self._is_owner():
            self.report.exit_code = None if interrupted else status
            # The script's threads may go on for long, or for ever.
            self.is_holding = False
            self._save(json_only=True)
            if threading.active_count() > 1:
                self.show_alarms()
        interpreter.shut_down()
        if self._is_owner():
            with self._uninterrupted():
                self._finish(by_itself=by_itself)
            self._sigterm.uninstall()
            self.patches.close()
            status = self._status(status)
        if interrupted:
            interpreter.exit_interrupted()
        sys.exit(status)

    def examine(self, error: BaseException) -> None:
        # A sweep ends by raising a failed job's error again, and that job's report has it.
        if any(job.error in (error, error.__context__) for job, _ in self._sweep if job.error):
            hide_own_frames(error)
        else:
            super().examine(error)

    def _on_job_end(self, job: Job) -> None:
        """Complete the report of one job of a sweep, and watch the next afresh."""
        with self._finishing:
            if self._closed or not self._is_owner():
                return
            if job.error:
                self.examine(job.error)
            self.close(finished=job.error is None)
            report, options = self.report, self.options
            report.exit_code = interpreter.exit_status(job.error)
            try:
                files = ReportFiles(options.reports, report.rank, options.settings, job.number)
                problems = files.save(report)
            except ValueError as error:
                problems = [str(error)]
            for problem in problems:
                self._console.say(problem)
            self._print_summary(report, None, str(job))
            self._sweep.append((job, report))
            self.begin()
            self.report.rank = report.rank

    def _set_rank(self, rank: int) -> None:
        self.report.rank = rank
        try:
            self._files = ReportFiles(self.options.reports, rank, self.options.settings)
        except ValueError as error:
            self._files = ReportFiles({})
            self._console.say(str(error))

    def _is_owner(self) -> bool:
        """False in a child that the script forked, which has a copy of all this."""
        return os.getpid() == self._pid

    def _on_finding(self, finding: Finding) -> None:
        self._save()
        super()._on_finding(finding)
        if self.options.stop and finding.severity == "error" and not self.is_holding:
            self._halt("--stop")

    def _on_step(self, steps: int) -> None:
        if self.options.steps and steps >= self.options.steps and not self.is_holding:
            self._halt("--steps")
        # At steps 1, 2, 4, 8, ...: a killed job's report says roughly how far it got.
        if steps.bit_count() == 1:
            self._save(json_only=True)

    def _on_sigterm(self) -> None:
        if not self._closed:
            self.report.exit_code = None
        self._finish(ended_by="SIGTERM")

    def _on_os_exit(self, status: int) -> None:
        """Scripts leave through `os._exit` to get past a shutdown that hangs."""
        if self._is_owner() and not self._closed:
            self.report.exit_code = interpreter.exit_status(SystemExit(status))
            with halt.ending_with(lambda: halt.exit_now(self._status(status))):
                self._finish(by_itself=status == 0)

    def _halt(self, option: str) -> None:
        def leave() -> None:
            try:
                if self._children:
                    self._children.kill()
            finally:
                halt.exit_now(self._status(0))

        with halt.ending_with(leave):
            self.report.exit_code = None
            halt.flush_output()
            self._finish(ended_by=option)

    def _finish(self, *, by_itself: bool = False, ended_by: str | None = None) -> None:
        with self._finishing:
            if self._closed:
                return
            try:
                # Closing reads tensors, which can hang with the device.
                self._save(json_only=True)
                self.close(finished=by_itself and not self._sigterm.arrived)
            finally:
                if self._sweep:
                    self.report = sweep_report(self._sweep, self.report)
                    self.shown |= {shown_as(f) for _, each in self._sweep for f in each.findings}
                self._conclude(ended_by)

    def _save(self, *, json_only: bool = False) -> None:
        if report := self._report_to_save():
            for problem in self._files.save(report, json_only=json_only):
                self._console.say(problem)

    def _status(self, own: int) -> int:
        failing = _FAILING.get(self.options.fail_on or ("error" if self.options.stop else ""), ())
        findings = self.report.findings if self._job_findings is None else self._job_findings
        return 1 if any(finding.severity in failing for finding in findings) else own

    def _print_summary(self, report: Report, ended_by: str | None, job: str = "") -> None:
        # By now the first findings have scrolled away, their counts have grown, and a root
        # cause may have taken the place of some.
        is_reminded = any(shown_as(finding) in self.shown for finding in report.findings)
        self.show(report.findings)
        terminal = self._console.terminal
        reminders = "".join(terminal.reminder(f) for f in report.findings if f.is_alarm)
        jobs = job or (f"jobs in the sweep: {len(self._sweep)}" if self._sweep else "")
        aside = ", ".join(filter(None, [jobs, ended_by and f"ended by {ended_by}"]))
        summary = terminal.summary(report, aside or None)
        self._console.write(
            ("\n" if self.shown else "") + (reminders if is_reminded else "") + summary
        )

    # What differs in a job of several processes.

    def _print(self, finding: Finding) -> None:
        self._console.write("\n" + self._console.terminal.finding(finding))

    def _uninterrupted(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _report_to_save(self) -> Report | None:
        return self.report

    def _conclude(self, ended_by: str | None) -> None:
        self._save()
        self._closed = True
        self._print_summary(self.report, ended_by)
