"""An operation turned finite numbers into NaN or infinity.

## What it finds

The first operation to give a NaN or an infinity that reaches the loss or a gradient, in the forward
or the backward pass and at any step, with the input value that caused it. That includes a branch
that `torch.where` or a mask hides from the loss: its gradient is still computed.

## Why it matters

One update later every weight is NaN, and the loss that the script prints says nothing of where it
began.

## Example

```diff
 for step in range(10):
     gaps = model(x) - model(x).roll(step % 4, 0)
-    update(gaps.square().sum(1).sqrt().mean())  # found here
+    update(torch.linalg.vector_norm(gaps, dim=1).mean())
```

## Lookalikes

A `-inf` mask is quiet, and so are the infinite gradients that a `GradScaler` looks for. A bad step
that the script or the scaler skips gets a note. It is an error when 24 in a row are skipped,
unless the scale is above 1 and still falling.
"""

from stepdoctor.analysis.wording import location_of, names, rerun, written_at
from stepdoctor.facts import NonFinite, NonFiniteFromRank, ancestors
from stepdoctor.findings.selection import EVERYTHING_LATER
from stepdoctor.rules.base import Diagnosis, Rule, RuleOutput
from stepdoctor.rules.numerics._causes import (
    OVERFLOW,
    affected_by,
    cause_of,
    consequence,
    operands_in_words,
    severity_of,
)
from stepdoctor.rules.numerics._guards import initialised, repairs_of


class NonFiniteResult(Rule):
    explains = ("missing-step", "non-finite-metric", EVERYTHING_LATER)

    def on_other_rank(self, bad: NonFiniteFromRank) -> RuleOutput:
        yield Diagnosis(
            "note",
            bad.location,
            message=f"a NaN or infinity came from rank {bad.rank}",
            label="noticed here",
            evidence=["it reached this rank's weights through the averaged gradients"],
            fix=f"see the finding of rank {bad.rank}",
            step=bad.step,
        )

    def on_nonfinite(self, bad: NonFinite) -> RuleOutput:
        if bad.phase in ("forward", "backward"):
            yield _located(bad)
        elif bad.phase == "weights":
            parameter = bad.parameters[0]
            yield Diagnosis(
                severity_of(bad),
                location_of(parameter.written, parameter, bad),
                message=f"{parameter.name} holds NaN or infinity before any update",
                label="the bad values come from here",
                evidence=[f"not finite from the start: {names(bad.parameters)}"],
                fix="`torch.empty` and `torch.Tensor(size)` leave memory as they find it:"
                " initialise it. After an earlier run went NaN, build or load the model again",
                related=[(bad.location, "surfaces here")],
                affects=bad.parameters,
                edits=[initialised(bad)],
            )
        elif bad.phase == "unknown" and bad.outcome == "stalled" and bad.optimizer:
            yield Diagnosis(
                "error",
                bad.location,
                message="the `GradScaler` skips every update, so training has stopped",
                label="makes no update",
                evidence=[
                    f"the gradients of {names(bad.parameters)} are NaN or infinite each time",
                    "no operation of the backward pass was seen to make them so",
                ],
                fix="look for code that changes the gradients before this line, and let"
                " `scaler.update()` lower the scale",
                step=bad.step,
                subjects=affected_by(bad),
            )
        elif bad.phase != "input":
            what = names(bad.parameters) if bad.parameters else "the loss"
            is_update = bad.exact and bad.phase == "update"
            source = "the update" if is_update else "a gradient or the update"
            yield Diagnosis(
                severity_of(bad),
                location_of(bad.optimizer, bad),
                message=f"{what} turned NaN or infinite",
                label="in this optimizer's step" if bad.optimizer else "noticed here",
                evidence=[
                    f"it came from {source}, by step {bad.step}; no watched operation was seen to"
                    " go bad"
                ],
                fix="check the learning rate and `eps`. To have every operation checked, use"
                f" {rerun(bad.step)}",
                step=bad.step,
                subjects=affected_by(bad),
            )


def _located(bad: NonFinite) -> Diagnosis:
    value, (why, fix) = bad.value, cause_of(bad)
    # An overflow may come of any fault that made the parameters grow.
    is_overflow = bad.op == "exp" or (why, fix) == OVERFLOW or value is None
    has_grown = is_overflow or any(operand.is_nonfinite for operand in bad.operands)
    if bad.hidden_by:
        why = "" if any(operand.has_nan for operand in bad.operands) else f"{why}. "
        why += f"{bad.hidden_by.op} hides that branch from the loss, but not from the gradient:"
        why += " 0 * NaN is NaN"
        fix = (
            "make the input safe before this operation, by a clamp or an inner `torch.where`,"
            " and then select"
        )
    message = f"{bad.op} gave {bad.result}"
    if bad.phase == "backward":
        message = f"the derivative of {message}, under a finite loss"
    first = f"the first {bad.result} arises here"
    grown = [bad.location, *affected_by(bad)] if has_grown else []
    return Diagnosis(
        severity_of(bad),
        written_at(value) if value else bad.location,
        message=message,
        label=first if value else "somewhere in the graph of this loss",
        evidence=[operands_in_words(bad), why],
        fix=fix,
        related=[
            (location_of(value), "runs here"),
            (location_of(bad.hidden_by), "selects the other branch"),
            (bad.location, "surfaces here"),
        ],
        step=bad.step,
        consequence=consequence(bad),
        to_confirm="" if value and bad.exact else f"To be sure of the line, use {rerun(bad.step)}",
        subjects=[*(ancestors(value) if value else ()), *grown],
        affects=[value, *affected_by(bad)],
        edits=repairs_of(bad),
    )
