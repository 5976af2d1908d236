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
that the script or the scaler skips gets a note.
"""

from stepdoctor.facts import BadNumber
from stepdoctor.findings.ledger import EVERYTHING_LATER
from stepdoctor.rules.causes import cause_of, operands_in_words
from stepdoctor.rules.outcomes import consequence, severity_of
from stepdoctor.rules.rule import Diagnosis, Rule, Says
from stepdoctor.rules.wording import names, rerun, written_at


class NonFinite(Rule):
    explains = ("missing-step", EVERYTHING_LATER)

    def on_bad_number(self, bad: BadNumber) -> Says:
        if bad.phase in ("forward", "backward"):
            yield _located(bad)
        elif bad.phase == "weights":
            weight = bad.weights[0]
            yield Diagnosis(
                severity_of(bad),
                (weight.written.place if weight.written else None) or weight.place or bad.place,
                f"{weight.name} holds NaN or infinity before any update",
                "the bad values come from here",
                [f"not finite from the start: {names(bad.weights)}"],
                "`torch.empty` and `torch.Tensor(size)` leave memory as they find it: initialise"
                " it."
                " After an earlier run went NaN, build or load the model again",
                [(bad.place, "surfaces here")],
            )
        elif bad.phase != "input":
            what = f"{names(bad.weights)} turned" if bad.weights else "the loss turned"
            source = (
                "the update" if bad.exact and bad.phase == "update" else "a gradient or the update"
            )
            yield Diagnosis(
                severity_of(bad),
                (bad.optimizer.place if bad.optimizer else None) or bad.place,
                f"{what} NaN or infinite",
                "in this optimizer's step" if bad.optimizer else "noticed here",
                [
                    f"it came from {source}, by step {bad.step}; no watched operation was seen to"
                    " go bad"
                ],
                "check the learning rate and `eps`. To have every operation checked, use"
                f" {rerun(bad.step)}",
                step=bad.step,
            )


def _located(bad: BadNumber) -> Diagnosis:
    value = bad.value
    place = written_at(value) if value else bad.place
    why, fix = cause_of(bad)
    has_bad_operand = any(operand.has_nan for operand in bad.operands)
    if bad.hidden_by:
        why = (
            f"{why}. "
            * (not has_bad_operand)
            + f"{bad.hidden_by.op} hides that branch from the loss, but not from the gradient: 0"
            " * NaN is NaN"
        )
        fix = (
            "make the input safe before this operation, by a clamp or an inner `torch.where`,"
            " and then select"
        )
    if value is None or not bad.exact:
        fix += f". To be sure of the line, use {rerun(bad.step)}"
    gives = f"the derivative of {bad.op}" if bad.phase == "backward" else bad.op
    return Diagnosis(
        severity_of(bad),
        place,
        f"{gives} gave {bad.result}" + (", under a finite loss" if bad.phase == "backward" else ""),
        f"the first {bad.result} arises here" if value else "somewhere in the graph of this loss",
        [operands_in_words(bad), why, consequence(bad)],
        fix,
        [
            (value.place if value else None, "runs here"),
            (bad.hidden_by.place if bad.hidden_by else None, "selects the other branch"),
            (bad.place, "surfaces here"),
        ],
        step=bad.step,
    )
