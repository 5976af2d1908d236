"""The edits of the rules about the graph and the updates, on the ways that people write a fault."""

from pathlib import Path

import pytest
import torch
from watching import run_watched

from stepdoctor.findings.applying import apply_replacements
from stepdoctor.rules.base import EXAMPLE_SETUP

_, *BLOCKS = Path(__file__).with_name("training_edits.diff").read_text().split("\n@@ ")
CASES = dict(block.split("\n", 1) for block in BLOCKS)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CASES)
def test_the_first_edit_gives_the_repaired_script(name, monkeypatch):
    monkeypatch.setenv("STEPDOCTOR_DEBUG", "1")  # An edit that raises is otherwise dropped.
    lines = CASES[name].splitlines(keepends=True)
    broken, repaired = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
    with torch.enable_grad():  # One script leaves gradients switched off.
        finding = run_watched(broken).alarms[0]
    assert finding.rule == name.partition(":")[0]
    source = (EXAMPLE_SETUP + broken).encode()
    for edit in finding.edits[:1]:
        source = apply_replacements(source, edit.replacements)
    assert source.decode() == EXAMPLE_SETUP + repaired
