"""`python child.py FOLDER`: examines the job in that folder, and leaves the report there."""

import os
import pickle
import signal
import sys
import threading
import time
from pathlib import Path
from typing import NoReturn

JOB, REPORT, PROGRESS = "job.pickle", "report.json", "progress.txt"
_SHARE_FOR_SCRIPT, _LONGEST_SHARE = 0.35, 0.6
"""Of the budget. After the first, the script ends at its next step; after the second, at once."""
_MOST_STEPS = 5_000
_ENOUGH_STEPS = 512  # For a run that is clearly learning by then.


class Child:
    """The process that the script runs in."""

    def __init__(self, folder: Path) -> None:
        from dataclasses import replace

        from stepdoctor.experiments.examine.watch import ExaminingWatcher
        from stepdoctor.runner import halt

        self._folder, self._pid = folder, os.getpid()
        self._script, self._options, self._budget = pickle.loads((folder / JOB).read_bytes())
        self._children = halt.ChildProcesses()
        self._began: float | None = None
        self._is_ending = False
        if self._options.gpu is not None:
            from stepdoctor.gpu import virtual_gpu

            self._gpu = virtual_gpu(self._options.gpu)
            self._gpu.__enter__()
        settings = replace(self._options.settings, last_step=self._options.steps)
        self._watcher = ExaminingWatcher(settings, self._on_step)
        halt.before_os_exit(lambda status: self._end(status, is_whole=not status))

    def run(self, preloaded: frozenset[str]) -> NoReturn:
        from stepdoctor.runner import interpreter
        from stepdoctor.runner.program import NothingToRun
        from stepdoctor.watcher import hide_own_frames

        ending = None
        self._watcher.start()
        try:
            self._script.program.run(preloaded)
        except NothingToRun as error:
            sys.exit(str(error))
        except BaseException as error:
            self._watcher.crashed(ending := error)
            hide_own_frames(error)
        status = interpreter.print_ending(ending)
        del ending
        self._end(status, is_whole=not status)
        sys.exit(status)

    def _on_step(self, steps: int) -> None:
        # The budget counts from the first step: loading a model or data may take any time.
        if self._began is None:
            self._began = time.monotonic()
            self._end_late()
        if steps.bit_count() == 1:
            self._say(f"recording the script's steps: {steps:,}")
        learning = self._watcher.learning
        is_late = time.monotonic() - self._began > _SHARE_FOR_SCRIPT * self._budget
        is_clear = (
            learning.verdict == "learning" and (learning.end or 0) < (learning.floor or 0) / 2
        )
        limit = self._options.steps or (_ENOUGH_STEPS if is_clear else _MOST_STEPS)
        if steps >= limit or (is_late and not self._options.steps):
            self._end(None, is_whole=False)

    def _end_late(self) -> None:
        """For a script that makes no further step, as in a long evaluation."""
        # Without a sandbox, that could leave a real checkpoint half written.
        if not self._options.no_sandbox and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGALRM, lambda *_: self._end(None, is_whole=False))
            signal.setitimer(signal.ITIMER_REAL, _LONGEST_SHARE * self._budget)

    def _say(self, text: str) -> None:
        with (self._folder / PROGRESS).open("a", encoding="utf-8", errors="replace") as file:
            print(text, file=file)

    def _end(self, status: int | None, *, is_whole: bool) -> None:
        """No `finally` or `atexit` of the script's runs after this."""
        from stepdoctor.render.json_file import write_json
        from stepdoctor.runner import halt

        if self._is_ending or os.getpid() != self._pid:
            return
        self._is_ending, report = True, self._watcher.report
        report.exit_code = status
        try:
            halt.flush_output()
            self._children.kill()
            deadline = (self._began or time.monotonic()) + self._budget
            self._watcher.examine(is_whole=is_whole, deadline=deadline, say=self._say)
        except Exception as error:
            report.note_disabled(f"the experiments: {type(error).__name__}: {error}")
            if os.environ.get("STEPDOCTOR_DEBUG"):
                sys.excepthook(type(error), error, error.__traceback__)
        finally:
            write_json(report, self._folder / REPORT)
            halt.exit_now(0)


def main() -> None:
    if not sys.flags.safe_path:
        del sys.path[0]
    preloaded = frozenset(sys.modules)
    Child(Path(sys.argv[1])).run(preloaded)


if __name__ == "__main__":
    main()
