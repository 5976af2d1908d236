"""A loss gets the target where it takes the prediction, and the prediction in the target's place.

## What it finds

A failed `cross_entropy` or `nll_loss`, where only the second argument comes from the model and the
two would fit the other way round.

## Why it matters

scikit-learn and Keras take the target first. torch's error speaks of dtypes or shapes, and a cast
that silences it makes the loss wrong.

## Example

```diff
-update(F.cross_entropy(y, model(x)))  # found here
+update(F.cross_entropy(model(x), y))
```

## Lookalikes

None: it is reported only after a crash.
"""

from stepdoctor.analysis.wording import quoted
from stepdoctor.editing import Code, Repair, Replace
from stepdoctor.facts import Crash, ops, parameters_behind
from stepdoctor.rules.base import Diagnosis, Rule, RuleOutput
from stepdoctor.rules.written import operand_at


class SwappedArguments(Rule):
    explains = ("shape-mismatch", "dtype-mismatch")

    def on_crash(self, crash: Crash) -> RuleOutput:
        call = crash.call
        if call is None or call.op not in ops.CLASS_LOSSES:
            return
        labels, scores = call.operand("input"), call.operand("target")
        if not labels or not scores or not scores.is_float or not parameters_behind(scores):
            return
        if not labels.requires_grad and labels.shape == scores.shape[:1] + scores.shape[2:]:
            first, second = operand_at(call, 0), operand_at(call, 1)
            swap = Replace(first, Code("$x", x=second)), Replace(second, Code("$x", x=first))
            yield Diagnosis(
                "error",
                call.location,
                message=f"{call.op} takes the prediction first, and gets the target first",
                label="the arguments are swapped",
                evidence=[
                    f"{quoted(call, 1, 'the second')} comes from the model, and has shape"
                    f" {scores.shape}; {quoted(call, 0, 'the first')} has shape {labels.shape}"
                ],
                fix="swap the two arguments",
                edits=[Repair("swap the two arguments", *swap)],
            )
