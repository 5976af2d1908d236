"""Applies a finding's edit to a test's files, or to the script that it has watched."""

import linecache
from pathlib import Path

from watching import run_watched

from stepdoctor.findings.applying import apply_replacements


def apply_edit(finding, index=0):
    """Returns the new text of each file that has changed."""
    edit, texts = finding.edits[index], {}
    for name in edit.files:
        own = [each for each in edit.replacements if each.file == name]
        content = apply_replacements(Path(name).read_bytes(), own)
        Path(name).write_bytes(content)
        texts[name] = content.decode()
    return texts


def assert_edit_repairs(outcome, index=0, **options):
    """With that edit of the first finding, the script runs to its end and raises no alarm."""
    finding = outcome.report.findings[0]
    replacements = finding.edits[index].replacements
    source = "".join(linecache.getlines(replacements[0].file))
    edited = apply_replacements(source.encode(), replacements).decode()
    rerun = run_watched(edited, setup="", **options)
    assert (rerun.error, rerun.alarms) == (None, []), edited
    assert finding.rule not in [each.rule for each in rerun.report.findings], edited
