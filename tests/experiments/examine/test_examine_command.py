"""The real command, and its page."""

import math
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from command_line import STEPDOCTOR, Folder

from stepdoctor.cli.examine import examine
from stepdoctor.experiments.sandbox import NoSandbox, Sandbox
from stepdoctor.findings import Examination, Report, Trial
from stepdoctor.render.html import render_html
from stepdoctor.render.json_file import read_json, write_json
from stepdoctor.render.page.trials import lay_out_sweeps

ROOT = Path(__file__).parents[3]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Folder(tmp_path)


@pytest.mark.sandbox
def test_the_example_in_the_docs_is_ended_examined_and_changes_no_file(folder):
    script = Path(shutil.copy(ROOT / "examples" / "wrong_temperature.py", folder.path))
    script.write_text(script.read_text().replace("range(150):", "range(9999):") + SAVES)
    folder.write("best.pt", "trained")
    options = ["--steps", "150", "--gpu", "t4", "--json", "report.json"]
    result = folder.execute(*STEPDOCTOR, "examine", *options, "-m", "wrong_temperature")

    assert (result.returncode, result.stdout) == (0, "")
    report = folder.report()
    assert (report["steps"], report["exit_code"], report["disabled"]) == (150, None, [])
    shown = (ROOT / "docs" / "examine.md").read_text().split("```text\n")[1]
    assert shown.partition("   = ")[0].partition("\n\n")[2] in result.stderr
    assert (folder.path / "best.pt").read_text() == "trained"
    names = {path.name for path in folder.path.iterdir()}
    assert names == {"wrong_temperature.py", "best.pt", "report.json"}


SAVES = "    open('best.pt', 'w').close()\n"


@pytest.mark.parametrize(
    "script, words",
    [
        ("open('missing.csv')", ["missing.csv", "failed with status 1 before its first step"]),
        ("print('hello')", ["the script made no training step"]),
        ("import os; os.abort()", ["nothing was examined"]),
    ],
)
def test_a_script_that_does_not_train(folder, script, words):
    folder.write("train.py", script)
    result = CliRunner().invoke(examine, ["--no-sandbox", "--json", "report.json", "train.py"])
    assert (result.exit_code, folder.report()["steps"]) == (0, 0)
    assert [word for word in words if word not in result.output] == []


def test_without_a_sandbox_the_script_runs_once_and_that_is_said(folder, monkeypatch):
    def refuse(self):
        raise NoSandbox("none")

    monkeypatch.setattr(Sandbox, "_find", refuse)
    script = """
    import time, torch
    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    weight.sum().backward()
    optimizer.step()
    with open("runs.txt", "a") as file:
        time.sleep(0.7)  # The budget runs out while the file is open.
        file.write("x")
    """
    folder.write("train.py", script)
    result = CliRunner().invoke(examine, ["--budget", "1", "--steps", "2", "train.py"])
    assert "runs once on your real files" in result.output
    assert (folder.path / "runs.txt").read_text() == "x"


@pytest.mark.parametrize(
    "arguments, words",
    [(["nope.py"], "cannot open script"), (["--budget", "nan", "a.py"], "--budget takes")],
)
def test_bad_input(folder, arguments, words):
    result = CliRunner().invoke(examine, arguments)
    assert result.exit_code == 2 and words in result.output


def test_a_saved_report_draws_its_sweep(tmp_path):
    rates = {1e-4: 2.0, 1e-3: 0.5, 1e-2: 0.0, 1.0: math.inf}
    trials = [Trial("the rate", "<b>", loss, 2.0, rate, not loss) for rate, loss in rates.items()]
    write_json(Report(examination=Examination(["tried"], 50, trials)), tmp_path / "report.json")
    report = read_json(tmp_path / "report.json")

    (sweep,) = lay_out_sweeps(report.examination)
    assert [point[:2] for point in sweep.points] == [(0, 20), (20, 80), (40, 100), (80, 0)]
    page = render_html(report)
    assert "Loss by the rate" in page and "use this" in page and "<b>" not in page
