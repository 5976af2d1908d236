"""Puts together the reports of a process and of the workers that it started."""

from collections.abc import Iterable
from dataclasses import replace

from stepdoctor.findings import Finding, Report
from stepdoctor.findings.merge import merge_reports

_NO_STEP = "no training step"
_SEEN_IN_SOME = "seen in rank"


def by_rank(reports: Iterable[Report]) -> list[Report]:
    """One for each rank: a launcher shares its first worker's, and may launch more than once."""
    groups: dict[int, list[Report]] = {}
    for report in reports:
        groups.setdefault(report.rank, []).append(report)
    return [_one_after_another(groups[rank]) for rank in sorted(groups)]


def _one_after_another(reports: list[Report]) -> Report:
    steps = sum(report.steps for report in reports)
    findings = {_mistake(f): f for report in reports for f in report.findings}
    unwatched = dict.fromkeys(what for report in reports for what in report.unwatched)
    return replace(
        max(reports, key=lambda report: report.steps),
        steps=steps,
        findings=sorted(findings.values(), key=lambda finding: not finding.is_alarm),
        unwatched=_still_true(unwatched, steps),
        disabled=list(dict.fromkeys(part for report in reports for part in report.disabled)),
    )


def _still_true(unwatched: Iterable[str], steps: int) -> list[str]:
    return [what for what in unwatched if not (steps and what.startswith(_NO_STEP))]


def launchers_report(own: Report, workers: list[Report]) -> Report:
    """Its first rank's, and whatever only the others saw: it must not pass for a healthy job's."""
    ranks = by_rank([own, *workers])
    first, merged = ranks[0], merge_reports(ranks)
    known = {_mistake(finding): finding for finding in first.findings}

    def with_news(mine: list[str], everyones: list[str]) -> list[str]:
        return mine + [remark for remark in everyones if not remark.startswith(tuple(mine))]

    return replace(
        first,
        exit_code=own.exit_code,
        steps=merged.steps,
        findings=[known.get(_mistake(finding), finding) for finding in merged.findings],
        unwatched=with_news(_still_true(first.unwatched, merged.steps), merged.unwatched),
        disabled=with_news(first.disabled, merged.disabled),
    )


def without_hearsay(reports: list[Report]) -> list[Report]:
    """Leave out a launcher's copies of findings whose own ranks' reports are here too."""
    first_hand = {_mistake(f) for report in reports for f in report.findings if not some_ranks(f)}
    return [
        replace(
            report,
            findings=[
                f for f in report.findings if not (some_ranks(f) and _mistake(f) in first_hand)
            ],
        )
        for report in reports
    ]


def some_ranks(finding: Finding) -> str | None:
    """For a merged finding that not every rank has: the words that say which do."""
    return next((line for line in finding.evidence[:1] if line.startswith(_SEEN_IN_SOME)), None)


def _mistake(finding: Finding) -> tuple[object, ...]:
    return finding.rule, finding.file, finding.line
