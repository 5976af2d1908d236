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

from stepdoctor.findings import Edit, Finding, ParameterSummary, Related, Report
from stepdoctor.findings.units import size

OUTCOMES = {
    "learning": "the model is learning",
    "not-learning": "the model did not learn",
    "diverged": "training diverged",
    "unclear": "unclear whether the model learns",
}
_COLORS = {"error": "1;31", "warning": "1;33", "note": "1;36"}
_BOLD, _MARGIN, _FIX = "1", "1;34", "1;32"
_WIDEST_SOURCE = 160  # Two rows of a narrow terminal.
_SIGNS = {"-": "31", "+": "32"}
_DIFF_LINES = 12  # `stepdoctor fix` prints all of them.
_MEMORY_LINES = 3  # The page and the JSON have the rest.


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


def file_and_line(file: str, line: int | None) -> str:
    return file if line is None else f"{file}:{line}"


def places_under(folder: str | os.PathLike[str]) -> Callable[[str, int | None], str]:
    """Like `file_and_line`, but names the files in a folder relative to it."""
    prefix = os.path.join(folder, "")
    return lambda file, line: file_and_line(os.path.normpath(file).removeprefix(prefix), line)


@dataclass(frozen=True)
class Terminal:
    """Formats findings and reports as whole lines of text."""

    color: bool = False
    place: Callable[[str, int | None], str] = file_and_line
    command: str = ""
    """The script and its arguments, quoted for a shell. No report holds them."""

    def report(self, report: Report) -> str:
        findings = (self.finding(f, has_steps=report.inputs_tried is None) for f in report.findings)
        return "".join(f"{text}\n" for text in findings) + self.summary(report)

    def finding(self, finding: Finding, *, has_steps: bool = True) -> str:
        own = []
        if finding.file is not None and finding.line is not None:
            own = [Related(finding.file, finding.line, finding.label, finding.source, finding.span)]
        marks = own + finding.related
        numbers = [mark.line for mark in marks]
        for edit in finding.edits[:1]:
            numbers += [each.line + each.source.count("\n") - 1 for each in edit.replacements]
        margin = " " * max([2, *(len(str(number)) for number in numbers)])

        where = self._place(finding.file, finding.line)
        if has_steps or (finding.step, finding.count) != (0, 1):
            where += f"   {when(finding)}"
        lines = [
            self._title(finding) + self._paint(f": {_indent(finding.message, '  ')}", _BOLD),
            f"{margin}{self._paint('-->', _MARGIN)} {where}",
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
        lines += [bullet + _indent(text, indent) for text in unquoted + finding.evidence]
        if finding.fix:
            lines.append(f"{bullet}{self._paint('fix:', _FIX)} {_indent(finding.fix, indent)}")
        for edit in finding.edits[:1]:
            hint = " (`stepdoctor fix` tries it)" if has_steps and finding.is_alarm else ""
            title = self._paint("untried edit:", _FIX)
            if edit.is_confirmed:
                title, hint = self._paint("confirmed edit:", _FIX), ""
            lines.append(f"{bullet}{title} {printable(edit.description)}{hint}")
            lines += self._diff(edit, finding.file, margin)
        return "\n".join(lines) + "\n"

    def _diff(self, edit: Edit, file: str | None, margin: str) -> list[str]:
        lines = []
        for each in edit.replacements:
            if each.place != file:
                file = each.place
                lines.append(
                    f"{margin}{self._paint(':::', _MARGIN)} {self._place(file, each.line)}"
                )
            skipped = max(0, each.span[0] - _WIDEST_SOURCE // 2) * (each.source.count("\n") == 1)
            for sign, number, text in each.diff:
                if len(text) > _WIDEST_SOURCE:
                    text = "..." * bool(skipped) + text[skipped:][:_WIDEST_SOURCE] + "..."
                row = f"{sign.strip() or '|'} {printable(text)}".rstrip()
                row = self._paint(row, _SIGNS[sign]) if sign in _SIGNS else row
                lines.append(f"{self._paint(str(number or '').rjust(len(margin)), _MARGIN)} {row}")
        if len(lines) > _DIFF_LINES + 1:
            more = counted(len(lines) - _DIFF_LINES, "more line")
            lines[_DIFF_LINES:] = [f"{margin} ... and {more}"]
        return lines

    def reminder(self, finding: Finding) -> str:
        """One line for a finding that has been shown in full."""
        where = self._place(finding.file, finding.line)
        return f"{self._title(finding)} {where}: {printable(finding.message)} ({when(finding)})\n"

    def summary(self, report: Report, aside: str | None = None) -> str:
        """What was found and whether the model learnt, below whatever qualifies that."""
        name = f"stepdoctor (rank {report.rank}):" if report.rank else "stepdoctor:"
        lines = []
        if report.peak_memory:
            lines.append(f"peak GPU memory: {report.peak_memory}")
            for line in report.memory[:_MEMORY_LINES]:
                what = f"{self._place(line.file, line.line)}  {printable(line.label)}"
                lines.append(f"{size(line.bytes):>12}  {what}".rstrip())
        lines += map(printable, caveats(report))
        lines += map(printable, report.examination.evidence if report.examination else ())
        lines += self._closing(report, f" ({aside})" if aside else "")
        return "".join(f"{self._paint(name, _BOLD)} {line}\n" for line in lines)

    def _closing(self, report: Report, aside: str) -> list[str]:
        """One line for a healthy run. Otherwise the findings are counted last."""
        tallied, learning = tally(report, aside) + _more(report.findings), report.learning
        if learning is None or not (report.steps or learning.has_failed):
            return [tallied]
        evidence = [printable(text) for text in learning_evidence(report)]
        if not learning.has_failed:
            said = f"{OUTCOMES[learning.verdict]}: {'; '.join(evidence)}".removesuffix(": ")
            return [said, tallied] if report.findings else [f"{tallied}; {said}"]
        bullet = f"\n   {self._paint('=', _MARGIN)} "
        details = "".join(bullet + text for text in evidence + next_steps(report, self.command))
        if report.findings:
            return [OUTCOMES[learning.verdict] + details, tallied]
        return [headline(report, aside) + details]

    def _quote(
        self, marks: list[Related], own: list[Related], severity: str, margin: str
    ) -> list[str]:
        bar = self._paint(f"{margin} |", _MARGIN)
        lines, last = [bar], None
        for mark in marks:
            text, column, width = _excerpt(mark)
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


class PrintableReport(Report):
    """A report whose `str()` is the terminal's text."""

    def __str__(self) -> str:
        return Terminal().report(self).removesuffix("\n")


def caveats(report: Report) -> list[str]:
    unwatched = [f"not watched: {what}" for what in report.unwatched]
    return unwatched + [f"failed and was disabled: {what}" for what in report.disabled]


def headline(report: Report, aside: str = "") -> str:
    """The tally, unless a run with no findings failed to learn, which must not read as health."""
    if report.findings or not (report.learning and report.learning.has_failed):
        return tally(report, aside)
    partly = " in what could be watched" if caveats(report) else ""
    outcome = OUTCOMES[report.learning.verdict]
    return f"no fault found{partly}, but {outcome} in {counted(report.steps, 'step')}{aside}"


def learning_evidence(report: Report) -> list[str]:
    evidence = report.learning.evidence if report.learning else []
    return evidence + ([_changes(report.parameters)] if report.parameters else [])


def _changes(counts: ParameterSummary) -> str:
    total = counted(counts.total, "parameter")
    if not counts.trainable:
        return f"0 of {total} could train"
    if counts.changed == counts.total:
        return f"{counts.changed:,} of {total} changed"
    return f"{counts.trainable:,} of {total} could train, and {counts.changed:,} changed"


def next_steps(report: Report, command: str = "") -> list[str]:
    """The `next:` lines under a run that failed to learn."""
    if report.parameters and not report.parameters.trainable and not report.findings:
        return ["next: set `requires_grad = True` on the parameters that should train"]
    is_explained = any(finding.is_alarm for finding in report.findings)
    return (
        [f"next: stepdoctor examine {printable(command)}"] if command and not is_explained else []
    )


def tally(report: Report, aside: str = "") -> str:
    counts: Counter[str] = Counter(finding.severity for finding in report.findings)
    found = ", ".join(counted(counts[kind], kind) for kind in _COLORS if counts[kind])
    if report.inputs_tried is not None:
        extent = f"on {counted(report.inputs_tried, 'input')}"
    elif report.steps:
        extent = f"in {counted(report.steps, 'step')}"
    elif found:
        extent = "before any step was completed"
    else:
        return f"0 steps watched{aside}, so training was not checked"
    partly = ", in what could be watched" if caveats(report) and not found else ""
    return f"{found or 'no findings'} {extent}{aside}{partly}"


def _more(findings: list[Finding]) -> str:
    """What follows the tally: what was left out, and where to read on."""
    if not findings:
        return ""
    left_out = []
    if caused := sum(finding.consequences for finding in findings):
        left_out.append(f"{counted(caused, 'finding')} caused by the above")
    if capped := sum(finding.capped for finding in findings):
        left_out.append(f"{counted(capped, 'more line')} with the same mistake")
    unlisted = f". Not listed: {', '.join(left_out)}" if left_out else ""
    first = next((f for f in findings if f.is_alarm), findings[0])
    return f"{unlisted}. More: stepdoctor explain {printable(first.rule)}"


def when(finding: Finding) -> str:
    if finding.count == 1:
        return f"in step {finding.step}"
    return f"first in step {finding.step}, {finding.count:,} times"


def _indent(text: str, indent: str) -> str:
    return f"\n{indent}".join(printable(line) for line in text.splitlines())


def split_source(mark: Finding | Related) -> tuple[str, str, str]:
    """The line's text before, in and after its expression, which is by default all of its code."""
    source = mark.source.rstrip()
    start, end = mark.span or (len(source) - len(source.lstrip()), len(source))
    return source[:start], source[start:end], source[end:]


def _excerpt(mark: Related) -> tuple[str, int, int]:
    """The text to show, and the column and width of its underline."""
    before, marked, after = map(printable, split_source(mark))
    if len(before + marked + after) > _WIDEST_SOURCE:
        part = _WIDEST_SOURCE // 4
        before = before if len(before) <= part else "..." + before[-part:]
        marked = marked if len(marked) <= 2 * part else f"{marked[:part]}...{marked[-part:]}"
        after = after if len(after) <= part else after[:part] + "..."
    return before + marked + after, _columns(before), max(1, _columns(marked))


def _columns(text: str) -> int:
    spacing = (c for c in text if not unicodedata.combining(c))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)
