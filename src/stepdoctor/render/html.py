"""A report as one web page that needs no network and runs no script."""

from collections import Counter
from pathlib import Path

import jinja2
from markupsafe import Markup

from stepdoctor.findings import Finding, Related, Report
from stepdoctor.render.page.charts import format_number, lay_out_charts, lay_out_learning
from stepdoctor.render.page.data import data_table
from stepdoctor.render.page.layers import layer_rows
from stepdoctor.render.page.trials import height_of, lay_out_sweeps, trial_rows
from stepdoctor.render.terminal import (
    OUTCOMES,
    counted,
    file_and_line,
    headline,
    learning_evidence,
    next_steps,
    printable,
    split_source,
    when,
)

# With the limits on charts and layers, these bound the page's size.
_MOST_FINDINGS = 50
_MOST_ITEMS = 20
_LONGEST_TEXT = 1000
_LONGEST_SOURCE = 160  # For an expression, and for the text on each side of it.


def render_html(report: Report) -> str:
    findings = report.findings[:_MOST_FINDINGS]
    return _PAGE.render(
        report=report,
        findings=findings,
        severities=Counter(finding.severity for finding in report.findings),
        timeline=lay_out_charts(report.history, findings, report.steps),
        progress=lay_out_learning(report.learning, report.steps),
        sweeps=lay_out_sweeps(report.examination),
        trials=trial_rows(report.examination),
        data=data_table(report.data),
        layers=layer_rows(report.layers),
        layer_states=Counter(layer.state for layer in report.layers),
    )


def _legible(value: object) -> object:
    """Applied to everything that the template prints, before it is escaped."""
    if isinstance(value, Markup) or not isinstance(value, str):
        return value
    return "\n".join(map(printable, _clip(value).split("\n")))


def _clip(text: str, longest: int = _LONGEST_TEXT) -> str:
    text = text.replace("\r\n", "\n")
    return text if len(text) <= longest else text[:longest] + "…"


def _quotes(finding: Finding) -> list[tuple[Finding | Related, list[str]]]:
    """Its lines, each cut around its expression: its own file first, and each file's in order."""
    marks: list[Finding | Related] = [finding] if finding.source or finding.label else []
    marks += finding.related[:_MOST_ITEMS]
    marks = [mark for mark in marks if mark.file is not None and mark.line is not None]
    quotes = []
    for mark in sorted(marks, key=lambda mark: (mark.file != finding.file, mark.file, mark.line)):
        before, *rest = split_source(mark)
        # Indentation would fill a phone's screen.
        before = _clip(before.lstrip()[::-1], _LONGEST_SOURCE)[::-1]
        quotes.append((mark, [before, *(_clip(piece, _LONGEST_SOURCE) for piece in rest)]))
    return quotes


def _split_code(text: str) -> list[str]:
    """Prose and `code` by turns."""
    text = _clip(text)
    return [text] if text.count("`") % 2 else text.split("`")


_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "page"),
    autoescape=True,
    finalize=_legible,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(most_items=_MOST_ITEMS, file_and_line=file_and_line, outcomes=OUTCOMES)
_TEMPLATES.filters.update(counted=counted, headline=headline, when=when, height=height_of)
_TEMPLATES.filters.update(number=format_number, quotes=_quotes, split_code=_split_code)
_TEMPLATES.filters.update(learning_evidence=learning_evidence, next_steps=next_steps)
_PAGE = _TEMPLATES.get_template("page.html")
