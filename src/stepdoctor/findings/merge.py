"""Joins the reports of a job's ranks into one."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import get_args

from stepdoctor.findings.report import Finding, Report, Severity

_MOST_NAMED = 8


@dataclass
class _Sighting:
    """One report's account of a mistake."""

    report: Report
    name: str
    position: int
    finding: Finding


def merge_reports(reports: Sequence[Report], names: Sequence[str] | None = None) -> Report:
    """One report in which each mistake stands once, with the ranks that saw it.

    `names` tells apart reports that are not the ranks of one job. Curves, layers and memory can't
    be added up, so they come from the report in which the first finding began.
    """
    if len(reports) == 1:
        return reports[0]
    everyone = f"all {len(reports)} {'reports' if names else 'ranks'}"
    names = names or [f"rank {report.rank}" for report in reports]
    named = list(zip(names, reports, strict=True))

    def who(some: list[str]) -> str:
        if len(some) == len(reports):
            return everyone
        more = f" and {len(some) - _MOST_NAMED} more" if len(some) > _MOST_NAMED else ""
        return f"{', '.join(some[:_MOST_NAMED])}{more}, of {len(reports)}"

    def join_remarks(each: list[list[str]]) -> list[str]:
        makers = defaultdict(list)
        for name, remarks in zip(names, each, strict=True):
            for remark in dict.fromkeys(remarks):
                makers[remark].append(name)
        return [f"{remark} ({who(some)})" for remark, some in makers.items()]

    mistakes = sorted(_group_sightings(named), key=_root_first)
    findings = []
    for sightings in mistakes:
        finding = _clearest(sightings).finding
        seen = f"seen in {who([sighting.name for sighting in sightings])}"
        count = max(sighting.finding.count for sighting in sightings)
        findings.append(replace(finding, count=count, evidence=[seen, *finding.evidence]))

    name, base = named[0]
    if mistakes:
        root = _clearest(mistakes[0])
        name, base = root.name, root.report
    steps = max(report.steps for report in reports)
    idle = ["any training step"] if steps else []
    codes = [report.exit_code for report in reports]
    return replace(
        base,
        rank=0,
        steps=steps,
        exit_code=next(filter(None, codes), None if None in codes else 0),
        findings=findings,
        unwatched=join_remarks([r.unwatched or ([] if r.steps else idle) for r in reports]),
        disabled=join_remarks([report.disabled for report in reports]),
        environment={"merged": f"{everyone}; measurements are from {name}", **base.environment},
    )


def _group_sightings(named: list[tuple[str, Report]]) -> list[list[_Sighting]]:
    """Messages quote each rank's own numbers, so a mistake is known by its rule and line."""
    groups = defaultdict(list)
    for name, report in named:
        repeats: Counter[object] = Counter()
        for position, finding in enumerate(report.findings):
            identity = finding.rule, finding.file, finding.line
            groups[identity, repeats[identity]].append(_Sighting(report, name, position, finding))
            repeats[identity] += 1
    return list(groups.values())


def _clearest(sightings: list[_Sighting]) -> _Sighting:
    gravity = get_args(Severity).index
    return min(sightings, key=lambda s: (gravity(s.finding.severity), s.finding.step))


def _root_first(sightings: list[_Sighting]) -> tuple[bool, int, int]:
    # A finding that any rank puts after another is not the root.
    finding = _clearest(sightings).finding
    return not finding.is_alarm, max(sighting.position for sighting in sightings), finding.step
