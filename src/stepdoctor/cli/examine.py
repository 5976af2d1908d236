"""The `examine` command."""

import math
import re
import shutil
import sys
import time
from contextlib import ExitStack
from typing import Any

import click

from stepdoctor.cli.experiment_options import (
    module_option,
    prepare,
    sandbox_option,
    script_argument,
    script_of,
    shared_options,
)
from stepdoctor.render.terminal import Terminal, places_under, printable, wants_color

_LAST_LINES = 20  # Of a failed script's stderr.
_OFFLINE = re.compile(
    r"URLError|ConnectionError|gaierror|unreachable|offline|couldn't connect", re.I
)
_LOG_EVERY_S = 5.0  # Where stderr is a file, and a line can't be replaced.


@click.command(context_settings={"allow_interspersed_args": False})
@module_option
@shared_options(steps="End the script after N steps. By default, after a third of the budget.")
@click.option(
    "--budget", type=float, metavar="SECONDS", help="Time from the first step on. By default, 120."
)
@sandbox_option
@script_argument
def examine(is_module: bool, budget: float | None, command: tuple[str, ...], **given: Any) -> None:
    """Find by experiment why a model does not learn.

    The script runs once. Its steps are then repeated on copies, with one thing changed each time.
    """
    from stepdoctor.experiments.examine import command as experiment
    from stepdoctor.experiments.sandbox import NoSandbox, Sandbox

    script = script_of("examine", is_module, command)
    if budget is not None and not 0 < budget < math.inf:
        raise click.UsageError(f"--budget takes a number of seconds above 0, not {budget:g}")
    options, save = prepare(script, given)
    with ExitStack() as stack:
        try:
            sandbox = stack.enter_context(
                Sandbox([script.folder], is_wanted=not options.no_sandbox)
            )
        except NoSandbox:
            _say(
                "this machine offers no sandbox, so the script runs once on your real files, as"
                " under `stepdoctor run --steps`"
            )
            sandbox = stack.enter_context(Sandbox([script.folder], is_wanted=False))
        progress = _Progress()
        stack.callback(progress.clear)
        progress.show("starting the script")
        found = experiment.examine(
            sandbox, script, options, budget=budget or experiment.BUDGET, say=progress.show
        )

    report = found.report
    if report is None or report.exit_code or report.disabled:
        for line in found.outcome.stderr.splitlines()[-_LAST_LINES:]:
            click.echo(printable(line), err=True)
    if report is None:
        _say(f"nothing was examined: the script's process ended with status {found.outcome.status}")
        return
    save(report)
    terminal = Terminal(wants_color(sys.stderr), places_under(options.settings.folder))
    click.echo("".join(f"\n{terminal.finding(each)}" for each in report.findings), err=True)
    if report.exit_code:
        when = "" if report.steps else " before its first step, so there was nothing to examine"
        _say(f"the script failed with status {report.exit_code}{when}")
        if sandbox.is_isolated and _OFFLINE.search(found.outcome.stderr):
            _say(
                "the sandbox has no network. If the script downloads something, run it once with"
                " `stepdoctor run --steps 1`"
            )
    elif not report.steps:
        _say("the script made no training step, so there was nothing to examine")
    aside = "ended by examine" if report.exit_code is None else None
    click.echo(terminal.summary(report, aside), err=True, nl=False)


class _Progress:
    """One line that is replaced in a terminal, and a line now and then in a log."""

    def __init__(self) -> None:
        self._is_terminal, self._shown_at = sys.stderr.isatty(), -math.inf

    def show(self, text: str) -> None:
        if self._is_terminal:
            line = f"stepdoctor: {printable(text)}"[: shutil.get_terminal_size().columns - 1]
            click.echo(f"\r\x1b[K{line}", err=True, nl=False)
        elif time.monotonic() - self._shown_at >= _LOG_EVERY_S:
            self._shown_at = time.monotonic()
            _say(text)

    def clear(self) -> None:
        if self._is_terminal:
            click.echo("\r\x1b[K", err=True, nl=False)


def _say(line: str) -> None:
    click.echo(f"stepdoctor: {printable(line)}", err=True)
