"""The files that one process writes, and the step that it is in."""

import linecache
import os
import sys
import time
from collections.abc import Callable
from itertools import islice
from types import CodeType, FrameType
from typing import Any, TypeVar

from msgspec import msgpack

from stepdoctor.experiments.compare.records import (
    Failure,
    Plan,
    Process,
    Record,
    Site,
    SourceText,
    Stack,
)
from stepdoctor.patching.frames import is_users
from stepdoctor.patching.listening import reason_for
from stepdoctor.patching.tracebacks import is_from_signal_handler

T = TypeVar("T")

_MOST_BYTES = 256 << 20
"""Of one process's details. A step of a very long loop is explained from its beginning."""
_DEEPEST_STACK = 8
_LENGTH_BYTES = 4


class Log:
    """Writes each record at once, as the process may be killed. A fork gets files of its own."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.step = 0
        self.is_detailed = 0 in plan.detailed
        self.is_busy = False
        """Our own code is running, and is not to be recorded."""
        self.is_on = True
        self.rank = int(text) if (text := os.environ.get("RANK", "")).isdecimal() else 0
        self._sites: dict[tuple[int, int], tuple[Site, CodeType]] = {}
        self._begin()
        os.register_at_fork(after_in_child=self._begin)

    def _begin(self) -> None:
        self._name = os.path.join(self.plan.folder, f"{time.monotonic_ns():020}-{os.getpid()}")
        self._files: dict[str, int] = {}
        self._size = 0
        self._process: tuple[int, int | None] | None = None
        self.written: set[object] = set()
        """The source files and values that this process's log holds already."""

    def next_step(self) -> None:
        self.step += 1
        self.is_detailed = self.step in self.plan.detailed

    def write_mark(self, mark: bytes) -> None:
        self._append(".marks", mark)

    def write(self, record: Record) -> None:
        data = msgpack.encode(record)
        self._size += len(data)
        if self._size < _MOST_BYTES:
            self._append(".log", len(data).to_bytes(_LENGTH_BYTES) + data)

    def identify(self) -> None:
        """Say which rank or loader's worker this is, if that has changed."""
        data = sys.modules.get("torch.utils.data")
        info = getattr(data, "get_worker_info", lambda: None)()
        process = self.rank, info.id if info else None
        if process != self._process:
            self._process = process
            self.write(Process(*process))

    def _append(self, suffix: str, data: bytes) -> None:
        if suffix not in self._files:
            self._files[suffix] = os.open(self._name + suffix, os.O_WRONLY | os.O_CREAT, 0o600)
        os.write(self._files[suffix], data)

    def run(self, work: Callable[..., T], *args: Any) -> T | None:
        """Run our own code. If it raises, the recording ends and the script goes on."""
        if self.is_busy or not self.is_on:
            return None
        self.is_busy = True
        try:
            return work(*args)
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            self.is_on = False
            self.write(Failure(reason_for(error)))
            return None
        finally:
            self.is_busy = False

    def stack(self, frame: FrameType | None = None) -> Stack:
        sites: list[Site] = []
        frame = frame or sys._getframe(1)
        while frame is not None and len(sites) < _DEEPEST_STACK:
            if is_users(frame):
                sites.append(self._site(frame.f_code, frame.f_lasti))
            frame = frame.f_back
        return tuple(sites)

    def _site(self, code: CodeType, offset: int) -> Site:
        # By id, as hashing a code object reads all of it; each entry holds its code alive.
        if (id(code), offset) not in self._sites:
            line, end_line, *columns = next(islice(code.co_positions(), max(offset, 0) // 2, None))
            line = line or code.co_firstlineno
            site = Site(code.co_filename, line, end_line or line, *columns)
            self._sites[id(code), offset] = site, code
        self.keep_source(code.co_filename)
        return self._sites[id(code), offset][0]

    def keep_source(self, file: str) -> None:
        if file not in self.written:
            self.written.add(file)
            self.write(SourceText(file, linecache.getlines(file)))


def split_records(data: bytes) -> list[memoryview]:
    """The encoded records of a log. One that a kill cut short is left out."""
    view, records = memoryview(data), []
    while len(view) >= (end := _LENGTH_BYTES + int.from_bytes(view[:_LENGTH_BYTES])):
        records.append(view[_LENGTH_BYTES:end])
        view = view[end:]
    return records
