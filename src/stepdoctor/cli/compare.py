"""The `compare` command."""

import re
import sys
from typing import Any

import click

from stepdoctor.cli.experiment_options import prepare, sandbox_option, shared_options, usage_errors
from stepdoctor.findings import Report
from stepdoctor.render.terminal import Terminal, caveats, places_under, printable, wants_color

_SAME, _DIFFERENT, _TROUBLE = 0, 1, 2
_DOWNLOAD = re.compile("URLError|ConnectionError|name resolution|unreachable|(?i:offline)")
_LAST_LINES = 15
"""Of the error output of a side that failed."""


@click.command(context_settings={"ignore_unknown_options": True})
@shared_options(steps="Compare the first N steps only.")
@sandbox_option
@click.argument("commands", nargs=-1, metavar='"SCRIPT [ARGS]..." ["SCRIPT [ARGS]..."]')
def compare(commands: tuple[str, ...], **given: Any) -> int:
    """Find the line at which two runs first differ.

    Runs both commands in a sandbox, or the one command twice. Put each in quotes:

    stepdoctor compare train.py "train.py --resume"

    The exit status is 0 if they are the same, 1 if they differ, and 2 for trouble.
    """
    from stepdoctor.experiments.compare.comparison import Comparison, Trouble
    from stepdoctor.experiments.compare.recorder import SandboxRecorder
    from stepdoctor.experiments.compare.report import report_of, summary
    from stepdoctor.experiments.compare.sides import parse_side
    from stepdoctor.experiments.sandbox import NoSandbox, Sandbox

    if not commands:
        raise click.UsageError('name a script to run: stepdoctor compare "train.py" ["other.py"]')
    if len(commands) > 2 or any(each[:1] == "-" and each[:3] != "-m " for each in commands):
        raise click.UsageError(
            "give one or two commands, each in quotes with its arguments:"
            ' stepdoctor compare train.py "train.py --resume"'
        )
    with usage_errors():
        a, b = parse_side("A", commands[0]), parse_side("B", commands[-1])
    options, save = prepare(b.script, given)
    sandbox = Sandbox([a.script.folder, b.script.folder], is_wanted=not options.no_sandbox)
    try:
        with usage_errors(NoSandbox), sandbox:
            recorder = SandboxRecorder(sandbox, options.gpu, _say)
            result = Comparison(a, b, recorder, options.steps).run()
    except Trouble as trouble:
        outcome = trouble.run.outcome if trouble.run else None
        save(Report(exit_code=outcome.status if outcome else None, unwatched=[str(trouble)]))
        _show_errors(outcome.stderr if outcome else "")
        _say(str(trouble))
        if outcome and not options.no_sandbox and _DOWNLOAD.search(outcome.stderr):
            _say("the sandbox has no network. Download first: stepdoctor run --steps 1 SCRIPT")
        return _TROUBLE

    save(report := report_of(result, options.settings))
    failed = [run for run in (result.alignment.a, result.alignment.b) if run.has_failed]
    for run in failed[:1]:
        _show_errors(run.outcome.stderr)
    terminal = Terminal(wants_color(sys.stderr), places_under(options.settings.folder))
    for finding in report.findings:
        click.echo(f"\n{terminal.finding(finding)}", err=True, color=terminal.color)
    for line in (*caveats(report), *summary(result)):
        _say(line)
    return _DIFFERENT if result.is_different else _TROUBLE if failed else _SAME


def _show_errors(text: str) -> None:
    for line in text.splitlines()[-_LAST_LINES:]:
        click.echo(f"  | {printable(line)}", err=True)


def _say(line: str) -> None:
    click.echo(f"stepdoctor: {printable(line)}", err=True)
