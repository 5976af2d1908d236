"""Each rule's whole finding. tests/distributed and tests/audit hold those of their own rules."""

import re
from pathlib import Path

import pytest
import torch
from watching import example_of, run_watched
from wording import needs_pinned_torch, wording

from stepdoctor.observe.crash import postmortem
from stepdoctor.rules import all_rules

RULES = {
    name: rule
    for name, rule in all_rules().items()
    if rule.family != "distributed" and "on_audit" not in rule.handlers
    if rule.handlers  # The others are found by experiment, and tested with their command.
}


@pytest.mark.filterwarnings("ignore")
@needs_pinned_torch
@pytest.mark.parametrize("name", RULES)
def test_finding(name, snapshot, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    if name == "no-cuda":
        if torch.cuda.is_available():
            pytest.skip("there is CUDA here")
        monkeypatch.setattr(postmortem, "environment", lambda: {"torch": "2", "cuda build": "none"})
    gpu = re.search(r"Run with `--gpu (\S+)`", RULES[name].doc)
    outcome = run_watched(example_of(RULES[name])[0], gpu=gpu and gpu[1])
    assert wording(outcome.report.findings[0]) == snapshot


def test_every_rule_has_a_snapshot():
    files = Path(__file__).parents[1].glob("*/__snapshots__/*.ambr")
    text = "".join(file.read_text() for file in files)
    titled = r"^# name: test_finding\[([\w-]+)\]\n  '''\n  \w+\[\1\]"
    assert sorted(re.findall(titled, text, re.MULTILINE)) == sorted(
        name for name, rule in all_rules().items() if rule.handlers
    )
