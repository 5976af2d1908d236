"""Runs one command to its end, and leaves none of its processes behind."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

import psutil

_KEPT_BYTES = 1 << 20  # Of each stream's end. A long run may print gigabytes.
_POLL_S = 0.1
_LINGER_S = 5.0  # How long to wait for killed processes to go.


@dataclass(frozen=True)
class Outcome:
    """How a command ended."""

    status: int | None
    """None if it was cut off. For a signal, 128 plus its number."""
    stdout: str
    stderr: str
    seconds: float
    advice: str = ""
    """What to do, if the sandbox itself may have made it fail."""


class Process:
    """A started command, with no input, and the end of its output."""

    def __init__(self, argv: Sequence[str], env: Mapping[str, str]) -> None:
        self._start = time.monotonic()
        # In its own session, Ctrl-C does not reach it: a script's handler might save a checkpoint.
        self._popen = popen = subprocess.Popen(
            argv,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        assert popen.stdout and popen.stderr
        self._tails = _Tail(popen.stdout), _Tail(popen.stderr)

    def wait(self, timeout: float | None, poll: Callable[[], object] | None) -> Outcome:
        status = None
        try:
            while status is None:
                try:
                    status = self._popen.wait(_POLL_S)
                except subprocess.TimeoutExpired:
                    is_late = timeout is not None and time.monotonic() - self._start > timeout
                    if is_late or (poll and poll()):
                        break
            seconds = time.monotonic() - self._start
        finally:
            self.kill()
        if status is not None and status < 0:
            status = 128 - status
        return Outcome(status, self._tails[0].text(), self._tails[1].text(), seconds)

    def kill(self) -> None:
        children = []
        with suppress(psutil.Error):
            if self._popen.poll() is None:
                children = psutil.Process(self._popen.pid).children(recursive=True)
        for child in children:
            with suppress(psutil.Error):
                child.kill()
        self._popen.kill()
        if os.name == "posix":
            with suppress(OSError):
                os.killpg(self._popen.pid, signal.SIGKILL)
        self._popen.wait()
        # The streams close when the last process that holds them has gone.
        for tail in self._tails:
            tail.join(_LINGER_S)


class _Tail(threading.Thread):
    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(daemon=True)
        self._stream, self._kept = stream, bytearray()
        self.start()

    def run(self) -> None:
        with self._stream:
            while data := self._stream.read(_KEPT_BYTES):
                self._kept += data
                del self._kept[:-_KEPT_BYTES]

    def text(self) -> str:
        return bytes(self._kept).decode(errors="replace")
