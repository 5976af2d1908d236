"""Imports run one way, as docs/architecture.md draws them."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import stepdoctor

SOURCE = Path(stepdoctor.__file__).parent
ENGINE = {"facts", "findings", "patching", "observe", "rules", "watcher"}
MAY_IMPORT = {
    "facts": set(),
    "findings": set(),
    "patching": set(),
    "losses": set(),
    "observe": {"facts", "patching"},
    "rules": {"facts", "findings"},
    "render": {"findings"},
    "watcher": ENGINE,
    "gpu": {"patching"},
    "memory": {"patching"},
    "audit": ENGINE | {"memory", "render"},
}
AT_THE_TOP = {"cli", "integrations"}


def imported_by(package):
    for file in (SOURCE / package).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{file} has a relative import"
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_every_package_has_a_place():
    packages = {file.parent.name for file in SOURCE.glob("*/__init__.py")}
    assert packages == MAY_IMPORT.keys() | AT_THE_TOP


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_a_package_imports_only_what_lies_below_it(package):
    ours = {name.split(".")[1] for name in imported_by(package) if name.startswith("stepdoctor.")}
    assert ours - {package} <= MAY_IMPORT[package]


@pytest.mark.parametrize("package", ["facts", "findings", "rules", "render"])
def test_what_works_on_records_never_imports_torch(package):
    assert [name for name in imported_by(package) if name.split(".")[0] == "torch"] == []


def test_a_watch_waits_for_the_script_to_import_torch():
    script = """
import sys, stepdoctor
with stepdoctor.watch() as report:
    assert "torch" not in sys.modules
    import torch
    torch.ones(2, requires_grad=True).sum().backward()
print(report.steps, report.disabled)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "1 []\n", result.stderr
