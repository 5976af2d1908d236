"""Applies a finding's edit to the files that a test has written."""

from pathlib import Path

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
