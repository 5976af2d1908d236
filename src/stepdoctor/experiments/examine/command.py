"""Starts an examination in a process of its own, and reads its report."""

import pickle
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from stepdoctor.experiments.examine import child
from stepdoctor.experiments.options import ExperimentOptions, Script
from stepdoctor.experiments.sandbox import Outcome, Sandbox
from stepdoctor.findings import Report
from stepdoctor.render.json_file import read_json

BUDGET = 120.0
"""Seconds, from the script's first step on."""


@dataclass(frozen=True)
class Examined:
    """What came of one examination."""

    report: Report | None
    """None if the process ended before it could write one."""
    outcome: Outcome


def examine(
    sandbox: Sandbox,
    script: Script,
    options: ExperimentOptions,
    *,
    files: Mapping[Path, bytes] | None = None,
    budget: float = BUDGET,
    say: Callable[[str], None] = lambda line: None,
) -> Examined:
    """Run the script once, with `files` in place of the real ones. `say` gets the progress."""
    with tempfile.TemporaryDirectory(dir=sandbox.folder) as name:
        folder = Path(name)
        options = replace(options, no_sandbox=not sandbox.is_isolated)
        (folder / child.JOB).write_bytes(pickle.dumps((script, options, budget)))
        (folder / child.PROGRESS).touch()
        with (folder / child.PROGRESS).open(encoding="utf-8", errors="replace") as progress:

            def poll() -> None:
                for line in progress.readlines()[-1:]:
                    say(line.strip())

            argv = [sys.executable, child.__file__, name]
            outcome = sandbox.run(argv, files=files, poll=poll)
        saved = folder / child.REPORT
        return Examined(read_json(saved) if saved.exists() else None, outcome)
