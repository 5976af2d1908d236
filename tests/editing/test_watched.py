"""Edits of a watched run: they change nothing in it, and reach a notebook's cell."""

import json
import sys
import warnings
from types import ModuleType

from applying import apply_edit
from watching import run_watched

import stepdoctor
from stepdoctor.editing import Change, Replace
from stepdoctor.facts import OptimizerStep
from stepdoctor.rules import all_rules
from stepdoctor.rules.base import EXAMPLE_SETUP, Diagnosis, Rule
from stepdoctor.runner import notebook

LOOP = "for _ in range(6):\n    update(model(x).sum())\n"


def objecting(monkeypatch, edits):
    """Adds a rule that objects to the optimizer in every step."""

    class Objection(Rule):
        def on_step(self, step: OptimizerStep):
            at = step.optimizer.location
            yield Diagnosis(
                "warning", at, message="no", label="", evidence=[], fix="", edits=edits(at, step)
            )

    Objection.name = "objection"
    monkeypatch.setitem(all_rules(), Objection.name, Objection)


def own(report):
    return next(each for each in report.findings if each.rule == "objection")


def test_a_change_that_raises_costs_only_itself_and_a_repeat_is_not_resolved(monkeypatch):
    tried = []

    class Broken(Change):
        def make(self, draft):
            tried.append(self)
            raise KeyError

    monkeypatch.delenv("STEPDOCTOR_DEBUG", raising=False)
    objecting(monkeypatch, lambda at, step: [Broken(), Replace(at, f"$it or {step.step}")])
    finding = own(run_watched(LOOP).report)
    assert (finding.count, len(tried)) == (6, 1)
    assert [each.replacements[0].text for each in finding.edits] == [" or 0"]


def test_reading_the_source_neither_gives_a_warning_nor_repeats_one(monkeypatch):
    objecting(monkeypatch, lambda at, step: [Replace(at, "$it is 1")])
    script = "import warnings\n" + LOOP + "    warnings.warn('once')\n"
    script = script.replace("    update", "    if _ > 1: update")
    with warnings.catch_warnings(record=True, action="default") as caught:
        assert own(run_watched(script).report).edits
    assert [str(each.message) for each in caught] == ["once"]


def test_an_edit_in_a_cell_uses_the_imports_of_another(monkeypatch, tmp_path):
    objecting(monkeypatch, lambda at, step: [Replace(at, "$it if np.pi else F.relu")])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", main := ModuleType("__main__"))
    monkeypatch.setattr(notebook, "_start_ipython", lambda main: None)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    head, line, tail = EXAMPLE_SETUP.partition("optimizer = ")
    texts = "import numpy\n" + head, f"# é\r\n{line}{tail}", LOOP
    cells = [{"cell_type": "code", "source": text.splitlines(keepends=True)} for text in texts]
    (tmp_path / "a.ipynb").write_text(saved := json.dumps({"cells": cells}, indent=1))
    with stepdoctor.watch() as report:
        notebook.run_cells(notebook.read_cells(saved.encode(), ""), str(tmp_path / "a.ipynb"), main)
    edited = saved.replace("lr=0.01)", "lr=0.01) if numpy.pi else F.relu")
    assert apply_edit(own(report)) == {"a.ipynb": edited}
