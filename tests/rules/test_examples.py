"""Each rule's documented example fires it, and the documented repair is quiet."""

import re

import pytest
from applying import assert_edit_repairs
from watching import assert_finds, assert_quiet, example_of

from stepdoctor.rules import all_rules

# Examples that need two processes run in tests/distributed, and audits' in tests/audit.
RULES = {
    name: rule
    for name, rule in all_rules().items()
    if rule.family != "distributed" and "on_audit" not in rule.handlers
    if rule.handlers  # The others are found by experiment, and tested with their command.
}


def gpu_for(rule):
    """An example that needs a card says which: "Run with `--gpu t4`"."""
    asked = re.search(r"Run with `--gpu (\S+)`", rule.doc)
    return asked and asked[1]


@pytest.mark.parametrize("name", RULES)
def test_broken_example_is_found_at_its_line_and_its_edit_repairs_it(name, monkeypatch):
    if name == "no-cuda" and pytest.importorskip("torch").cuda.is_available():
        pytest.skip("there is CUDA here")
    monkeypatch.setenv("STEPDOCTOR_DEBUG", "1")  # An edit that raises is otherwise dropped.
    broken, gpu = example_of(RULES[name])[0], gpu_for(RULES[name])
    outcome = assert_finds(name, broken, gpu=gpu)
    finding = outcome.report.findings[0]
    assert finding.fix and finding.evidence and finding.source.strip()
    if finding.edits:
        assert_edit_repairs(outcome, gpu=gpu)


@pytest.mark.parametrize("name", RULES)
def test_repaired_example_is_quiet(name):
    outcome = assert_quiet(example_of(RULES[name])[1], gpu=gpu_for(RULES[name]))
    assert name not in [finding.rule for finding in outcome.report.findings]


@pytest.mark.parametrize("name", all_rules())
def test_documentation_has_every_part(name):
    headings = re.findall(r"^## (.*)", all_rules()[name].doc, re.MULTILINE)
    assert headings == ["What it finds", "Why it matters", "Example", "Lookalikes"]
