"""A report as SARIF 2.1.0, the format that code-scanning services read."""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

from stepdoctor.findings import Edit, Finding, Related, Replacement, Report
from stepdoctor.render.terminal import caveats, file_and_line

_SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)
_ROOT = "%SRCROOT%"
_NOTEBOOK_CELL = re.compile(r"(.+\.ipynb):(cell \d+)")

Json = dict[str, Any]


def render_sarif(report: Report, rule_docs: Mapping[str, str], folder: str, script: str) -> str:
    """`rule_docs` maps a rule's name to its documentation in Markdown.

    The report's paths are relative to `folder`. A finding that has no file is placed in `script`.
    """
    families = {finding.rule: finding.family for finding in report.findings}
    files = [finding.file for finding in report.findings if finding.file and _is_in_file(finding)]
    root = _checkout_of(Path(folder, file) for file in (*files, script)) or Path(folder)
    locate = partial(_location, folder=folder, script=script, root=root)
    artifact = partial(_artifact, folder=folder, root=root)
    run = {
        "tool": {
            "driver": {
                "name": "stepdoctor",
                "version": version("stepdoctor"),
                "rules": [_rule(name, families[name], rule_docs.get(name)) for name in families],
            }
        },
        "invocations": [
            {"executionSuccessful": True, "toolExecutionNotifications": _notifications(report)}
        ],
        "originalUriBaseIds": {_ROOT: {"uri": root.as_uri().removesuffix("/") + "/"}},
        "columnKind": "unicodeCodePoints",
        "results": [
            _result(f, list(families).index(f.rule), locate) | _fixes(f, artifact)
            for f in report.findings
        ],
        "properties": {"steps": report.steps, "exitCode": report.exit_code, "rank": report.rank},
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=1) + "\n"


def _checkout_of(files: Iterable[Path]) -> Path | None:
    """Services match paths from the top of the checkout, wherever the script was started."""
    folders = (folder for file in files for folder in Path(os.path.normpath(file)).parents)
    return next((folder for folder in folders if os.path.exists(folder / ".git")), None)


def _is_in_file(place: Finding | Related) -> bool:
    return bool(place.file and not place.file.startswith("<"))  # As `<string>` does.


def _rule(name: str, family: str, doc: str | None) -> Json:
    rule: Json = {"id": name, "properties": {"tags": [family]}}
    if doc := (doc or "").strip():
        summary = " ".join(doc.split("\n\n")[0].split())
        rule["shortDescription"] = rule["fullDescription"] = _message(summary)
        rule["help"] = {"text": doc, "markdown": doc}
    return rule


def _notifications(report: Report) -> list[Json]:
    remarks = caveats(report)
    if not report.steps and not report.unwatched:
        remarks.append("no training step was watched")
    return [{"level": "warning", "message": _message(remark)} for remark in remarks]


def _result(finding: Finding, rule_index: int, locate: Callable[[Finding | Related], Json]) -> Json:
    lines = [finding.message, *finding.evidence, finding.fix and f"Fix: {finding.fix}"]
    related = map(locate, finding.related)
    places: list[Finding | Related] = [finding, *finding.related]
    first = next(filter(_is_in_file, places), finding)
    return {
        "ruleId": finding.rule,
        "ruleIndex": rule_index,
        "level": finding.severity,
        "message": _message("\n".join(filter(None, lines))),
        "locations": [locate(first)],
        "relatedLocations": [{"id": id_, **place} for id_, place in enumerate(related, 1)],
        "occurrenceCount": max(1, finding.count),
        "properties": {"family": finding.family, "step": finding.step},
    }


def _location(place: Finding | Related, folder: str, script: str, root: Path) -> Json:
    """Always a file and a line: GitHub rejects the whole log if one result has no location."""
    file, label = place.file or "", place.label
    physical: Json = {"region": {"startLine": 1}}
    if not _is_in_file(place):
        where = file_and_line(file, place.line) if file else "no line of yours"
        file, label = script, f"{where}: {label}".removesuffix(": ")
    elif cell := _NOTEBOOK_CELL.fullmatch(file):
        # A cell's lines are not the file's.
        file, label = cell[1], f"{cell[2]}, line {place.line}: {label}".removesuffix(": ")
    elif place.line and place.line > 0:
        physical["region"] = {"startLine": place.line, **_columns(place)}
    physical["artifactLocation"] = _artifact(file, folder, root)
    return {"physicalLocation": physical} | ({"message": _message(label)} if label else {})


def _artifact(file: str, folder: str, root: Path) -> Json:
    path = Path(os.path.normpath(Path(folder, file)))
    if not path.is_relative_to(root):
        return {"uri": path.as_uri()}
    return {"uri": quote(os.fsencode(path.relative_to(root).as_posix())), "uriBaseId": _ROOT}


def _fixes(finding: Finding, artifact: Callable[[str], Json]) -> Json:
    """Not those of a notebook, as a cell's lines are not the file's."""

    def changes(edit: Edit) -> list[Json]:
        return [
            {
                "artifactLocation": artifact(file),
                "replacements": [_replacement(r) for r in edit.replacements if r.file == file],
            }
            for file in edit.files
        ]

    fixes = [
        {
            "description": _message(
                f"{'Confirmed' if edit.is_confirmed else 'Untried'}: {edit.description}"
            ),
            "artifactChanges": changes(edit),
        }
        for edit in finding.edits
        if not any(each.cell or each.file.startswith("<") for each in edit.replacements)
    ]
    return {"fixes": fixes} if fixes else {}


def _replacement(replacement: Replacement) -> Json:
    region = {}
    for side, offset in zip(("start", "end"), replacement.span, strict=True):
        lines = replacement.source[:offset].split("\n")
        region[f"{side}Line"] = replacement.line + len(lines) - 1
        region[f"{side}Column"] = len(lines[-1]) + 1
    return {"deletedRegion": region, "insertedContent": {"text": replacement.text}}


def _columns(place: Finding | Related) -> Json:
    start, end = place.span or (0, len(place.source))
    if not 0 <= start < end <= len(place.source):
        return {}
    snippet = {"text": place.source[start:end]}
    return {"startColumn": start + 1, "endColumn": end + 1, "snippet": snippet}


def _message(text: str) -> Json:
    """SARIF reads `{0}` as a placeholder, and `layers[0](x)` as a link."""
    text = text.replace("{", "{{").replace("}", "}}")
    return {"text": re.sub(r"\[([^\[\]]*)\](?=\()", r"\\[\1\\]", text)}
