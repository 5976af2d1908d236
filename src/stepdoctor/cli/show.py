"""`stepdoctor show`: prints saved reports, merged into one."""

import os
import re
import sys
from pathlib import Path

import click

from stepdoctor.cli.job_reports import without_hearsay
from stepdoctor.cli.report_files import ReportFiles
from stepdoctor.findings import Report
from stepdoctor.findings.merge import merge_reports
from stepdoctor.render.json_file import read_json
from stepdoctor.render.terminal import Terminal, places_under, wants_color


@click.command()
@click.argument("paths", nargs=-1, required=True, metavar="REPORT.json...")
@click.option("--html", metavar="FILE", help="Also write the report as one web page.")
def show(paths: tuple[str, ...], html: str | None) -> None:
    """Print a saved JSON report, or several ranks' merged into one."""
    by_file = {os.path.realpath(path): path for path in paths}
    # As in `show --html *.json`, where the page's name was forgotten.
    if html and (html.lower().endswith(".json") or os.path.realpath(html) in by_file):
        raise click.UsageError(f"--html takes the page to write, and {html} is a report's name")
    try:
        report = _read_merged(list(by_file.values()))
        page = ReportFiles({"html": html}, rank=0, script="")
    except ValueError as error:
        raise click.UsageError(str(error)) from None

    text = Terminal(wants_color(sys.stdout), places_under(os.getcwd())).report(report)
    click.echo(text.encode(sys.stdout.encoding, "backslashreplace"), nl=False)
    for problem in page.save(report):
        raise click.ClickException(problem)


def _read_merged(paths: list[str]) -> Report:
    reports = without_hearsay([read_json(path) for path in paths])
    for path, report in zip(paths, reports, strict=True):
        if not report.rank and (suffix := re.search(r"\.rank(\d+)$", Path(path).stem)):
            report.rank = int(suffix[1])
    if len({report.rank for report in reports}) < len(reports):
        return merge_reports(reports, names=paths)
    return merge_reports(sorted(reports, key=lambda report: report.rank))
