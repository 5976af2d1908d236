"""Logs the results that a script prints, which may differ though its training does not."""

import re
import sys
from collections.abc import Callable

from xxhash import xxh3_64_intdigest

from stepdoctor.experiments.compare.recording.log import Log
from stepdoctor.experiments.compare.records import Printed
from stepdoctor.patching import Patches

_MOST_LINES, _LONGEST_LINE = 5_000, 1_000
_DECIMAL = re.compile(r"(?<![\w.])-?\d+\.\d+(?:e[-+]?\d+)?(?![\d.]\d)")
_NO_RESULT_BEFORE = re.compile(r"(?i)(time|took|elapsed|eta|speed|mem|second|_per_)\w*\W*$")
_NO_RESULT_AFTER = re.compile(r"(?i)\s*(m?s|sec\w*|min\w*|h|[kmg]i?b|\w+/s\w*)\b")
"""Times, speeds and sizes of memory differ in every run."""


def log_output(log: Log, patches: Patches) -> None:
    pending, count = "", 0

    def take(text: str) -> None:
        nonlocal pending, count
        *lines, pending = (pending[-_LONGEST_LINE:] + text).split("\n")
        for line in lines:
            if numbers := results_in(line := line[-_LONGEST_LINE:]):
                count += 1
                form = xxh3_64_intdigest(ascii(_DECIMAL.sub("", line).split()).encode())
                log.write(Printed(log.step, log.stack(), form, numbers))

    def write(text: str) -> int:
        written = original(text)
        if count < _MOST_LINES:
            log.run(take, text)
        return written

    original: Callable[[str], int] = getattr(sys.stdout, "write", len)
    if hasattr(sys.stdout, "__dict__"):
        patches.replace(sys.stdout, "write", write)


def results_in(line: str) -> list[str]:
    return [
        found[0]
        for found in _DECIMAL.finditer(line)
        if not _NO_RESULT_BEFORE.search(line, max(found.start() - 30, 0), found.start())
        if not _NO_RESULT_AFTER.match(line, found.end())
    ]
