"""One `stepdoctor run`: the program, the watch around it, and a report however it ends."""

import os
import pickle
import sys
import threading
import time
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from stepdoctor.cli import halt, interpreter
from stepdoctor.cli.console import Console
from stepdoctor.cli.launches import follow_launches
from stepdoctor.cli.program import NothingToRun, Program
from stepdoctor.cli.report_files import ReportFiles
from stepdoctor.cli.sigterm import Sigterm
from stepdoctor.cli.team import Team
from stepdoctor.cli.worker import when_group_is_joined
from stepdoctor.findings import Finding, Report
from stepdoctor.patching import Patches
from stepdoctor.watcher import Settings, Watcher, hide_own_frames

_FAILING = {"error": ("error",), "warning": ("error", "warning")}
_BY_STOP, _BY_STEPS = "ended by --stop", "ended by --steps"
_GRACE_S = {_BY_STOP: 1.0, _BY_STEPS: 4.0}
"""How long a rank gets to reach the same error or step, once another has halted the job."""
_WORKER_FAILURES = ("ProcessRaisedException", "ProcessExitedException", "ChildFailedError")

_has_virtual_gpu = False
"""A forked worker inherits its parent's."""


@dataclass
class Run:
    program: Program | None
    """None in a worker that runs a function."""
    settings: Settings
    files: ReportFiles
    _: KW_ONLY
    rank: int = 0
    gpu: str | None = None
    fail_on: str | None = None
    stop: bool = False
    steps: int | None = None
    parents_job: Path | None = None
    is_in_group: bool = False
    """`rank` is the process group's own word."""

    def begin(self) -> None:
        global _has_virtual_gpu
        self._pid = os.getpid()
        self._holding = self._closed = False
        self._answerable: list[Finding] | None = None
        self._finishing = threading.RLock()
        self._team = Team(self.parents_job, self._on_halt if self.stop or self.steps else None)
        self._console = Console(self._team.may_show)
        self._workers = halt.Workers() if self.stop or self.steps else None

        self._virtual_gpu = ExitStack()
        if self.gpu is not None and not _has_virtual_gpu:
            from stepdoctor import virtual_gpu

            _has_virtual_gpu = True
            self._virtual_gpu.enter_context(virtual_gpu(self.gpu))
        folder = self.settings.save_failure
        if folder and self.rank:
            folder /= f"rank{self.rank}"
        settings = replace(self.settings, last_step=self.steps, save_failure=folder)
        self._watcher = Watcher(settings, on_finding=self._on_finding, on_step=self._on_step)
        if self.parents_job:
            self._take_rank(self.rank)
        self._watcher.report.rank = self.rank
        self._watcher.start()
        self._patches = Patches()
        if not self.is_in_group:
            when_group_is_joined(self._patches, self._on_group)
        follow_launches(self._patches, self._orders)

        # An earlier run's report must not pass for this one's.
        self._save()
        self._sigterm = Sigterm(on_arrival=self._save, on_fatal=self._on_sigterm)
        self._sigterm.install()
        halt.before_os_exit(self._on_os_exit)

    def execute(self, preloaded: frozenset[str]) -> NoReturn:
        """Run the program, and end the process as it would have ended."""
        assert self.program is not None
        self.begin()
        ending = None
        try:
            self.program.run(preloaded)
        except NothingToRun as error:
            self._console.say(str(error))
            sys.exit(2)
        except BaseException as error:
            ending = error

        interrupted = type(ending) is KeyboardInterrupt
        by_itself = ending is None or isinstance(ending, SystemExit)
        with self._undisturbed():
            self._examine(ending)
        status = interpreter.announce(ending)
        del ending

        if self._is_owner():
            self._watcher.report.exit_code = None if interrupted else status
            # The script's threads may go on for long, or for ever.
            self._holding = False
            self._save(json_only=True)
            if threading.active_count() > 1:
                self._show_alarms()
        interpreter.wind_down()
        if self._is_owner():
            with self._undisturbed():
                self._finish(finished=by_itself and not self._sigterm.arrived)
            self._sigterm.uninstall()
            self._patches.close()
            self._virtual_gpu.close()
            status = self._status(status)
        if interrupted:
            interpreter.exit_interrupted()
        sys.exit(status)

    def end_of_worker(self, ending: BaseException | None) -> None:
        """Complete the report of a worker whose function has returned or raised."""
        if not self._is_owner():
            return
        code = ending.code if isinstance(ending, SystemExit) else ending and 1
        if not isinstance(ending, KeyboardInterrupt):
            status = code if isinstance(code, int) else int(code is not None)
            self._watcher.report.exit_code = interpreter.exit_status(status)
        by_itself = ending is None or isinstance(ending, SystemExit)
        with self._sigterm.postponed():
            self._examine(ending)
            self._finish(finished=by_itself and not self._sigterm.arrived)
        self._sigterm.uninstall()
        if ending is not None:
            hide_own_frames(ending)

    def _undisturbed(self) -> AbstractContextManager[None]:
        return self._sigterm.postponed() if self._team.has_company else nullcontext()

    def _examine(self, ending: BaseException | None) -> None:
        # A worker has examined its own crash, and its parent has only the text.
        is_own = type(ending).__name__ not in _WORKER_FAILURES
        if isinstance(ending, Exception) and is_own and self._is_owner():
            # The finding comes after the traceback, where the eye lands.
            self._holding = True
            self._watcher.crashed(ending)

    def _orders(self) -> bytes | None:
        """What a worker needs to be watched as this process is."""
        try:
            job = self._team.folder_for_worker()
        except OSError as error:
            self._watcher.blind_to(f"the script's workers: {error}")
            return None
        return pickle.dumps(replace(self, program=None, parents_job=job, is_in_group=False))

    def _on_group(self, rank: int) -> None:
        """Not every launcher sets RANK, and a worker's index is its rank on one machine only."""
        self.is_in_group = True
        if rank != self.rank:
            self._take_rank(rank)
        self._save()

    def _take_rank(self, rank: int) -> None:
        self.rank = self._watcher.report.rank = rank
        try:
            self.files = self.files.of_rank(rank)
        except ValueError as error:
            self.files = ReportFiles({}, rank, script="")
            self._console.say(str(error))

    def _is_owner(self) -> bool:
        """False in a child that the script forked, which has a copy of all this."""
        return os.getpid() == self._pid

    def _on_finding(self, finding: Finding) -> None:
        self._save()
        if self._holding:
            return
        self._show_alarms()
        if self.stop and finding.severity == "error":
            self._halt(_BY_STOP)

    def _show_alarms(self) -> None:
        self._console.alarms(self._watcher.report, is_one_of_several=self._team.has_company)

    def _on_step(self, steps_done: int) -> None:
        if self.steps is not None and steps_done >= self.steps and not self._holding:
            self._halt(_BY_STEPS)
        # At steps 1, 2, 4, 8, ...: a killed job's report says roughly how far it got.
        if steps_done.bit_count() == 1:
            self._save(json_only=True)

    def _on_halt(self, reason: str) -> None:
        """In another thread, as this process may be waiting for the one that has halted."""
        if self.is_in_group or self._watcher.report.steps:
            time.sleep(_GRACE_S[reason])
        with self._finishing:
            if not self._closed:
                halt.freeze_main_thread()
                self._halt(reason)

    def _on_sigterm(self) -> None:
        if not self._closed:
            self._watcher.report.exit_code = None
        self._finish(finished=False, reason="ended by SIGTERM")

    def _on_os_exit(self, status: int) -> None:
        """Scripts leave through `os._exit` to get past a shutdown that hangs."""
        if not self._is_owner() or self._closed:
            return
        self._watcher.report.exit_code = interpreter.exit_status(status)
        halt.within_deadline(
            lambda: self._finish(finished=status == 0 and not self._sigterm.arrived),
            then=lambda: halt.exit_now(self._status(status)),
        )

    def _halt(self, reason: str) -> None:
        def finish() -> None:
            self._watcher.report.exit_code = None
            self._team.halt(reason)
            halt.flush_output()
            self._finish(finished=False, reason=reason)

        def leave() -> None:
            try:
                if self._workers:
                    self._workers.kill()
            finally:
                halt.exit_now(self._status(0))

        halt.within_deadline(finish, then=leave)

    def _finish(self, *, finished: bool, reason: str | None = None) -> None:
        with self._finishing:
            if self._closed:
                return
            self._holding = True
            report, is_halting = self._watcher.report, reason in _GRACE_S
            try:
                # Closing reads tensors, which can hang with the device.
                self._save(json_only=True)
                self._watcher.close(finished=finished)
            finally:
                if self._team.has_company:
                    self._show_alarms()
                    self._team.await_workers(has_failed=not is_halting and report.exit_code != 0)
                self._save()
                self._closed = True
                self._answerable = self._team.conclude(
                    report, partial(self._tell, reason), is_halting=is_halting
                )

    def _tell(self, reason: str | None, report: Report, ranks: int) -> None:
        if ranks > 1:
            self._console.summary_of_job(report, ranks, reason)
        else:
            self._console.summary(report, reason)

    def _save(self, *, json_only: bool = False) -> None:
        report = self._watcher.report
        has_news = self.is_in_group or report.steps or report.findings or report.disabled
        if self.parents_job and not has_news:
            return  # So far, this worker is only a helper.
        for problem in self.files.save(self._team.share(report), json_only=json_only):
            self._console.say(problem)

    def _status(self, own: int) -> int:
        failing = _FAILING.get(self.fail_on or ("error" if self.stop else ""), ())
        findings = self._watcher.report.findings if self._answerable is None else self._answerable
        return 1 if any(finding.severity in failing for finding in findings) else own
