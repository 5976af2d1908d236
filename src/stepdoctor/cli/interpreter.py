"""What the interpreter does once a script has ended, done early so that the report can follow."""

import atexit
import os
import sys
import threading
from contextlib import suppress
from typing import NoReturn

from stepdoctor.watcher import hide_own_frames


def announce(ending: BaseException | None) -> int:
    """Print what Python prints for the exception that ended a script, and return its status."""
    if ending is None:
        return 0
    if isinstance(ending, SystemExit):
        if ending.code is None or isinstance(ending.code, int):
            return exit_status(ending.code or 0)
        _print(ending.code)
        return 1

    hide_own_frames(ending)
    # These keep the failed frames' locals alive until the interpreter ends.
    sys.last_type, sys.last_value = type(ending), ending
    sys.last_traceback = ending.__traceback__
    if sys.version_info >= (3, 12):
        sys.last_exc = ending
    for stream in (sys.stderr, sys.stdout):
        with suppress(Exception):
            stream.flush()
    try:
        sys.excepthook(type(ending), ending, ending.__traceback__)
    except SystemExit as request:
        return announce(request)
    except BaseException as failure:
        hide_own_frames(failure)
        _print("Error in sys.excepthook:")
        sys.__excepthook__(type(failure), failure, failure.__traceback__)
        _print("\nOriginal exception was:")
        sys.__excepthook__(type(ending), ending, ending.__traceback__)
    return 1


def exit_status(code: int) -> int:
    """What the parent process sees."""
    return code & 0xFF if os.name == "posix" else int(code)


def wind_down() -> None:
    """Wait for the non-daemon threads, then call the `atexit` handlers. Neither happens twice."""
    try:
        threading._shutdown()  # type: ignore[attr-defined]
    except BaseException as error:
        hide_own_frames(error)
        _print(f"Exception ignored in: {threading!r}")
        sys.__excepthook__(type(error), error, error.__traceback__)
        # A Ctrl-C gives up on the threads, for good.
        threading._shutdown = lambda: None  # type: ignore[attr-defined]
    atexit._run_exitfuncs()


def exit_interrupted() -> NoReturn:
    """Have the interpreter shut down and then die by SIGINT, which is what stops a shell's loop."""
    sys.excepthook = lambda *_: None
    raise KeyboardInterrupt


def _print(message: object) -> None:
    with suppress(Exception):
        print(message, file=sys.stderr or sys.__stderr__)
