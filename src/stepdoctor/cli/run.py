"""One `stepdoctor run`: the program, the watch around it, and a report however it ends."""

import os
import sys
import threading
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass, replace
from typing import NoReturn

from stepdoctor.cli import halt, interpreter
from stepdoctor.cli.console import Console
from stepdoctor.cli.program import NothingToRun, Program
from stepdoctor.cli.report_files import ReportFiles
from stepdoctor.cli.sigterm import Sigterm
from stepdoctor.findings import Finding
from stepdoctor.watcher import Settings, Watcher

_FAILING = {"error": ("error",), "warning": ("error", "warning")}


@dataclass
class Run:
    program: Program
    settings: Settings
    files: ReportFiles
    _: KW_ONLY
    rank: int = 0
    gpu: str | None = None
    fail_on: str | None = None
    stop: bool = False
    steps: int | None = None

    def _begin(self) -> None:
        self._pid = os.getpid()
        self._holding = self._closed = False
        self._finishing = threading.RLock()
        self._console = Console()
        self._workers = halt.Workers() if self.stop or self.steps else None

        self._virtual_gpu = ExitStack()
        if self.gpu is not None:
            from stepdoctor import virtual_gpu

            self._virtual_gpu.enter_context(virtual_gpu(self.gpu))
        settings = replace(self.settings, last_step=self.steps)
        self._watcher = Watcher(settings, on_finding=self._on_finding, on_step=self._on_step)
        self._watcher.report.rank = self.rank
        self._watcher.start()

        # An earlier run's report must not pass for this one's.
        self._save()
        self._sigterm = Sigterm(on_arrival=self._save, on_fatal=self._on_sigterm)
        self._sigterm.install()
        halt.before_os_exit(self._on_os_exit)

    def execute(self, preloaded: frozenset[str]) -> NoReturn:
        """Run the program, and end the process as it would have ended."""
        self._begin()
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
        if isinstance(ending, Exception) and self._is_owner():
            # The finding comes after the traceback, where the eye lands.
            self._holding = True
            self._watcher.crashed(ending)
        status = interpreter.announce(ending)
        del ending

        if self._is_owner():
            self._watcher.report.exit_code = None if interrupted else status
            # The script's threads may go on for long, or for ever.
            self._holding = False
            self._save(json_only=True)
            if threading.active_count() > 1:
                self._console.alarms(self._watcher.report)
        interpreter.wind_down()
        if self._is_owner():
            self._finish(finished=by_itself and not self._sigterm.arrived)
            self._sigterm.uninstall()
            self._virtual_gpu.close()
            status = self._status(status)
        if interrupted:
            interpreter.exit_interrupted()
        sys.exit(status)

    def _is_owner(self) -> bool:
        """False in a child that the script forked, which has a copy of all this."""
        return os.getpid() == self._pid

    def _on_finding(self, finding: Finding) -> None:
        self._save()
        if self._holding:
            return
        self._console.alarms(self._watcher.report)
        if self.stop and finding.severity == "error":
            self._halt("ended by --stop")

    def _on_step(self, steps_done: int) -> None:
        if self.steps is not None and steps_done >= self.steps and not self._holding:
            self._halt("ended by --steps")
        # At steps 1, 2, 4, 8, ...: a killed job's report says roughly how far it got.
        if steps_done.bit_count() == 1:
            self._save(json_only=True)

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
            try:
                # Closing reads tensors, which can hang with the device.
                self._save(json_only=True)
                self._watcher.close(finished=finished)
            finally:
                self._save()
                self._closed = True
                self._console.summary(self._watcher.report, reason)

    def _save(self, *, json_only: bool = False) -> None:
        for problem in self.files.save(self._watcher.report, json_only=json_only):
            self._console.say(problem)

    def _status(self, own: int) -> int:
        failing = _FAILING.get(self.fail_on or ("error" if self.stop else ""), ())
        return 1 if any(f.severity in failing for f in self._watcher.report.findings) else own
