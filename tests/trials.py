"""Records of runs and edits, as `stepdoctor fix` compares them."""

from stepdoctor.experiments.fix.trial import Trial
from stepdoctor.experiments.sandbox import Outcome
from stepdoctor.findings import (
    Edit,
    Finding,
    LearningVerdict,
    Replacement,
    Report,
    Sample,
    SplitSummary,
    TensorSummary,
)
from stepdoctor.rules import all_rules


def replacement(file, old, new, line=1):
    return Replacement(str(file), line, f"{old}\n", (0, len(old)), new)


def edit(file, old, new, line=1):
    return Edit(f"write {new}", [replacement(file, old, new, line)])


def finding(rule, source="the line", *, line=1, step=0, edits=(), severity="error"):
    family = all_rules()[rule].family
    where = {"file": "train.py", "line": line, "source": source}
    words = {"message": "it is wrong", "evidence": [], "fix": "mend it"}
    return Finding(rule, family, severity, step, 1, **where, **words, edits=list(edits))


def trial(*findings, end=0.2, floor=2.3, verdict=None, out="", error="", steps=100, status=None):
    """A run on ten classes, which learns if its loss ends clearly below the floor."""
    verdict = verdict or ("learning" if end < 0.9 * floor else "not-learning")
    start = floor or 1.0
    learning = LearningVerdict(verdict, [f"the loss went to {end}"], start, end, floor)
    status = status or int(bool(error))
    report = Report(
        exit_code=status,
        steps=steps,
        findings=list(findings),
        history=[Sample(0, start), Sample(steps, end)],
        learning=learning if steps else LearningVerdict("unclear"),
        data=[SplitSummary("training", targets=TensorSummary([8], "int64", 8, classes=10))],
    )
    return Trial(report, Outcome(status, out, error, 1.0))
