"""Edits in a report: how they apply to files as people save them, and how they are shown."""

import json

import pytest
from sample_reports import finding

from stepdoctor.findings import Edit, Replacement, Report
from stepdoctor.findings.applying import EditError, apply_replacements
from stepdoctor.render.json_file import read_json, write_json
from stepdoctor.render.sarif import render_sarif
from stepdoctor.render.terminal import Terminal

TEXT = "# é\n\f\nrate = 1  # é\nlast"
RATE = Replacement("train.py", 3, "rate = 1  # é\n", (7, 8), "(\n2)")
APPEND = Replacement("train.py", 4, "last\n", (5, 5), "more\n")
EDITED = "# é\n\f\nrate = (\n2)  # é\nlast\nmore"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
def test_the_encoding_and_the_line_ends_are_kept(encoding, line_end):
    def saved(text):
        text = text.replace("# é", "# coding: latin-1", encoding == "latin-1")
        return text.replace("\n", line_end).encode(encoding)

    assert apply_replacements(saved(TEXT), [APPEND, RATE]) == saved(EDITED)


@pytest.mark.parametrize("content", ["", "\n" + TEXT, TEXT.replace("1", "5")])
def test_a_file_that_has_changed_is_refused(content):
    with pytest.raises(EditError, match=r"line 3 of train\.py has changed"):
        apply_replacements(content.encode(), [RATE])


def test_replacements_may_share_a_line_but_no_text():
    name = Replacement("train.py", 3, RATE.source, (0, 4), "lr")
    assert b"lr = (\n2)" in apply_replacements(TEXT.encode(), [RATE, name, RATE])
    with pytest.raises(EditError, match="two edits"):
        apply_replacements(
            TEXT.encode(), [RATE, Replacement("train.py", 3, RATE.source, (0, 8), "")]
        )


def test_a_line_with_a_credential_is_edited_without_it():
    replacement = Replacement("a.py", 1, "f(token='hunter22', n=1)\n", (22, 23), "2")
    assert "hunter22" not in repr(replacement)
    assert apply_replacements(b"f(token='hunter22', n=1)", [replacement]).endswith(b"r22', n=2)")


@pytest.mark.parametrize("layout", [{}, {"indent": 1, "ensure_ascii": False}])
@pytest.mark.parametrize("form", [str, lambda text: [f"{x}\n" for x in text.split("\n")]])
def test_only_the_cell_of_a_notebook_changes(layout, form):
    def saved(text):
        cells = [{"outputs": [{"source": "]"}], "source": form(each)} for each in (TEXT, text)]
        return json.dumps({"metadata": {"cells": 1.0}, "cells": cells}, **layout).encode()

    both = [Replacement(**vars(each) | {"cell": 2}) for each in (RATE, APPEND)]
    assert apply_replacements(saved(TEXT), both) == saved(EDITED)
    with pytest.raises(EditError, match="cell 2 is no longer there"):
        apply_replacements(b'{"cells": []}', both)


OTHER = Replacement("c.yaml", 120, "lr: 1\x1b\n", (4, 5), "2")
FOUND = finding(edits=[Edit("set the rate", [RATE, APPEND, OTHER]), Edit("or not", [APPEND])])


def test_the_terminal_shows_the_first_edit_as_untried():
    assert Terminal().finding(FOUND).splitlines()[-9:] == [
        "    = untried edit: set the rate (`stepdoctor fix` tries it)",
        "  3 - rate = 1  # é",
        "    + rate = (",
        "    + 2)  # é",
        "  4 | last",
        "    + more",
        "   ::: c.yaml:120",
        "120 - lr: 1\\x1b",
        "    + lr: 2\\x1b",
    ]


def test_a_saved_report_keeps_its_edits(tmp_path):
    write_json(Report(findings=[FOUND]), tmp_path / "report.json")
    assert read_json(tmp_path / "report.json").findings == [FOUND]


def test_sarif_has_the_edits_of_plain_files_as_fixes(tmp_path):
    in_cell = Edit("", [Replacement(**vars(RATE) | {"cell": 2})])
    report = Report(findings=[FOUND, finding(edits=[in_cell])])
    first, second = json.loads(render_sarif(report, {}, str(tmp_path), "a.py"))["runs"][0][
        "results"
    ]
    assert len(first["fixes"]) == 2 and "fixes" not in second
    script, settings = first["fixes"][0]["artifactChanges"]
    assert settings["artifactLocation"]["uri"].endswith("c.yaml")
    assert [list(each["deletedRegion"].values()) for each in script["replacements"]] == [
        [3, 8, 3, 9],
        [5, 1, 5, 1],
    ]
