"""A report as text, laid out like a compiler's.

It is printed in the middle of a user's run, so it imports only the standard library: the script
may own a module of any other name.
"""

import os
import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import TextIO

from stepdoctor.findings import Finding, Related, Report
from stepdoctor.findings.units import size

_COLORS = {"error": "1;31", "warning": "1;33", "note": "1;36"}
_BOLD, _MARGIN, _FIX = "1", "1;34", "1;32"
_WIDEST_SOURCE = 160
_MEMORY_LINES = 3


def wants_color(stream: TextIO | None) -> bool:
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return False
    return bool(os.environ.get("FORCE_COLOR")) or (stream is not None and stream.isatty())


def printable(text: str) -> str:
    """Spell out control characters, so that a user's text can't drive the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text.replace("\t", "    "))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def identity(finding: Finding) -> tuple[object, ...]:
    """What stays the same as a finding's count and evidence grow, so that it is printed once."""
    return finding.rule, finding.severity, finding.file, finding.line


def file_and_line(file: str, line: int | None) -> str:
    return file if line is None else f"{file}:{line}"


def places_under(folder: str | os.PathLike[str]) -> Callable[[str, int | None], str]:
    """Like `file_and_line`, but names the files in a folder relative to it."""
    prefix = os.path.join(folder, "")
    return lambda file, line: file_and_line(os.path.normpath(file).removeprefix(prefix), line)


@dataclass(frozen=True)
class Terminal:
    """Formats findings. Each method returns whole lines."""

    color: bool = False
    place: Callable[[str, int | None], str] = file_and_line

    def report(self, report: Report) -> str:
        return "".join(self.finding(f) + "\n" for f in report.findings) + self.summary(report)

    def finding(self, finding: Finding) -> str:
        own = []
        if finding.file is not None and finding.line is not None:
            own = [Related(finding.file, finding.line, finding.label, finding.source, finding.span)]
        marks = own + finding.related
        margin = " " * max([2, *(len(str(mark.line)) for mark in marks)])

        where = self._place(finding.file, finding.line)
        lines = [
            self._title(finding) + self._paint(f": {_hang(finding.message, '  ')}", _BOLD),
            f"{margin}{self._paint('-->', _MARGIN)} {where}   {_when(finding)}",
        ]
        quoted = [mark for mark in marks if mark.source.strip()]
        for file in dict.fromkeys(mark.file for mark in quoted):
            here = sorted((m for m in quoted if m.file == file), key=lambda mark: mark.line)
            if file != finding.file:
                place = self._place(file, here[0].line)
                lines.append(f"{margin}{self._paint(':::', _MARGIN)} {place}")
            lines += self._quote(here, own, finding.severity, margin)

        unquoted = [
            f"{self.place(mark.file, mark.line)}: {mark.label}".removesuffix(": ")
            for mark in marks
            if not mark.source.strip() and (mark.label or mark not in own)
        ]
        bullet, indent = f"{margin} {self._paint('=', _MARGIN)} ", f"{margin}   "
        lines += [bullet + _hang(text, indent) for text in unquoted + finding.evidence]
        if finding.fix:
            lines.append(f"{bullet}{self._paint('fix:', _FIX)} {_hang(finding.fix, indent)}")
        return "\n".join(lines) + "\n"

    def reminder(self, finding: Finding) -> str:
        """One line for a finding that has been shown in full."""
        where = self._place(finding.file, finding.line)
        return f"{self._title(finding)} {where}: {printable(finding.message)} ({_when(finding)})\n"

    def summary(self, report: Report, cut_short: str | None = None) -> str:
        """The verdict on the last line, below whatever qualifies it."""
        name = f"stepdoctor (rank {report.rank}):" if report.rank else "stepdoctor:"
        lines = self._memory(report)
        lines += [f"not watched: {printable(what)}" for what in report.unwatched]
        lines += [f"failed and was disabled: {printable(what)}" for what in report.disabled]
        lines.append(_verdict(report, f" ({cut_short})" if cut_short else ""))
        return "".join(f"{self._paint(name, _BOLD)} {line}\n" for line in lines)

    def _memory(self, report: Report) -> list[str]:
        if "peak memory" not in report.environment:
            return []
        lines = [f"peak GPU memory: {printable(report.environment['peak memory'])}"]
        for holder in report.memory[:_MEMORY_LINES]:
            what = f"{self._place(holder.file, holder.line)}  {printable(holder.label)}"
            lines.append(f"{size(holder.bytes):>12}  {what}".rstrip())
        return lines

    def _quote(
        self, marks: list[Related], own: list[Related], severity: str, margin: str
    ) -> list[str]:
        bar = self._paint(f"{margin} |", _MARGIN)
        lines, last = [bar], None
        for mark in marks:
            text, column, width = _excerpt(mark.source, mark.span)
            if (mark.line, text) != last:
                lines.append(f"{self._paint(f'{mark.line:>{len(margin)}} |', _MARGIN)} {text}")
            last = mark.line, text
            stroke, color = ("^", _COLORS[severity]) if mark in own else ("-", _MARGIN)
            underline = f"{stroke * width} {printable(mark.label)}".rstrip()
            lines.append(f"{bar} {' ' * column}{self._paint(underline, color)}")
        return lines

    def _title(self, finding: Finding) -> str:
        title = f"{finding.severity}[{printable(finding.rule)}]"
        return self._paint(title, _COLORS[finding.severity])

    def _place(self, file: str | None, line: int | None) -> str:
        return "(no line of yours)" if file is None else printable(self.place(file, line))

    def _paint(self, text: str, style: str) -> str:
        return f"\x1b[{style}m{text}\x1b[0m" if self.color else text


def _verdict(report: Report, aside: str) -> str:
    counts = Counter(finding.severity for finding in report.findings)
    found = ", ".join(counted(n, kind) for kind in _COLORS if (n := counts[kind]))  # type: ignore[index]
    steps = counted(report.steps, "step")
    if found:
        first = next((f for f in report.findings if f.is_alarm), report.findings[0])
        when = f"in {steps}" if report.steps else "before any step was completed"
        return f"{found} {when}{aside}. More: stepdoctor explain {printable(first.rule)}"
    if not report.steps:
        return f"0 steps watched{aside}, so training was not checked"
    partly = ", in what could be watched" if report.unwatched or report.disabled else ""
    return f"no findings in {steps}{aside}{partly}"


def _when(finding: Finding) -> str:
    if finding.count == 1:
        return f"in step {finding.step}"
    return f"first in step {finding.step}, {finding.count:,} times"


def _hang(text: str, indent: str) -> str:
    return f"\n{indent}".join(printable(line) for line in text.splitlines())


def _excerpt(source: str, span: tuple[int, int] | None) -> tuple[str, int, int]:
    """The text to show, and the column and width of its underline."""
    source = source.rstrip()
    start, end = span or (len(source) - len(source.lstrip()), len(source))
    before, marked, after = map(printable, (source[:start], source[start:end], source[end:]))
    if len(before + marked + after) > _WIDEST_SOURCE:
        part = _WIDEST_SOURCE // 4
        before = before if len(before) <= part else "..." + before[-part:]
        marked = marked if len(marked) <= 2 * part else f"{marked[:part]}...{marked[-part:]}"
        after = after if len(after) <= part else after[:part] + "..."
    return before + marked + after, _columns(before), max(1, _columns(marked))


def _columns(text: str) -> int:
    spacing = (c for c in text if not unicodedata.combining(c))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)
