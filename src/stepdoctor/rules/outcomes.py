"""How serious a NaN or an infinity is depends on what became of it."""

from stepdoctor.facts import BadNumber
from stepdoctor.findings import Severity
from stepdoctor.rules.wording import names


def severity_of(bad: BadNumber) -> Severity:
    return (
        "note" if bad.outcome == "skipped" else "warning" if bad.outcome == "harmless" else "error"
    )


def consequence(bad: BadNumber) -> str:
    return {
        "applied": f"it reached {names(bad.weights) if bad.weights else 'the weights'}",
        "skipped": "no update was made with it",
        "stalled": "it recurs, and every update is being skipped",
        "harmless": "the loss is not finite, though the gradients still are",
        "ended": "the script stopped on it",
    }[bad.outcome]
