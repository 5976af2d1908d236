"""A loss or metric that is only printed is NaN.

## What it finds

A single number that is computed from a model's output, leads to no backward call, and is NaN. It
names the call, or the data, that the first NaN came from.

## Why it matters

One NaN makes a whole mean NaN. Every comparison with it is false, so no epoch is ever the best, and
early stopping and `ReduceLROnPlateau` act blindly.

## Example

```diff
 update(F.cross_entropy(model(x), y))
 with torch.no_grad():
-    error = (model(x).log() - 1).abs().mean()  # found here
+    error = (model(x).clamp(min=1e-6).log() - 1).abs().mean()
 print(error.item())
```

## Lookalikes

A file that handles NaN, with `nanmean`, `isnan` or the like, is quiet: the score of a class that is
absent is often NaN on purpose. Only the first evaluation at each line is examined.
"""

import re

from stepdoctor.analysis.wording import location_of, made_at, written_at
from stepdoctor.facts import NonFinite, NonFiniteLoss, NonFiniteMetric, RunSummary
from stepdoctor.rules.base import Diagnosis, Rule, RuleOutput
from stepdoctor.rules.numerics._causes import cause_of, operands_in_words
from stepdoctor.rules.numerics._guards import repairs_of

_HANDLES_NAN = re.compile(
    r"nan(mean|sum|median|max|min|_to_num)|is_?nan|isfinite|dropna|fillna"
    r"|(?<![\w.])(\w+) [!=]= \2(?![\w.\[])"  # Only NaN differs from itself.
)


class NonFiniteMetricRule(Rule):
    def __init__(self) -> None:
        self._is_training_lost = False
        self._with_graph: dict[object, NonFiniteMetric] = {}

    def on_nonfinite_loss(self, loss: NonFiniteLoss) -> None:
        self._is_training_lost = True

    def on_nonfinite(self, bad: NonFinite) -> None:
        self._is_training_lost = True

    def on_metric(self, metric: NonFiniteMetric) -> RuleOutput:
        if (value := metric.origin.value) and value.requires_grad:
            self._with_graph.setdefault(value.site, metric)
        else:
            yield from self._diagnose(metric)

    def on_summary(self, summary: RunSummary) -> RuleOutput:
        """In a step that was cut short, a backward call may have been about to follow."""
        for metric in self._with_graph.values():
            if summary.finished or summary.step > metric.step:
                yield from self._diagnose(metric)

    def _diagnose(self, metric: NonFiniteMetric) -> RuleOutput:
        bad, value = metric.origin, metric.origin.value
        sources = [location.source for location in metric.stack[:2]]  # Its file, and its caller's.
        is_handled = any(_HANDLES_NAN.search(line) for each in sources for line in each.lines)
        if self._is_training_lost or is_handled or value is None or bad.phase == "weights":
            return
        if bad.phase == "input":
            location, message = made_at(value), "the evaluation's data hold NaN or infinity"
            evidence = [f"a tensor of shape {value.shape} is not finite"]
            fix = "drop or fill the missing values, in the same way as for the training data"
        else:
            why, fix = cause_of(bad)
            location, message = written_at(value), f"{bad.op} gave {bad.result} in an evaluation"
            evidence = [operands_in_words(bad), why]
        yield Diagnosis(
            "warning",
            location or location_of(metric),
            message=message,
            label=f"the first {bad.result} is here",
            evidence=[*evidence, "it reaches no gradient, but the reported number is NaN"],
            fix=fix,
            related=[(metric.location, "is NaN")],
            step=metric.step,
            subjects=[value],
            edits=repairs_of(bad),
        )
