"""The learning rate is zero, or next to it, for much of the run.

## What it finds

A rate that is exactly zero for the last 30% of the steps, or below a ten-thousandth of its peak
for the last half: a schedule that counts epochs but is stepped for each batch, one whose total is
too small, or a warm-up that is never stepped.

## Why it matters

Those steps take their full time and change nothing.

## Example

```diff
-schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=4)  # found here
+schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=40)
 for step in range(40):
     update(F.cross_entropy(model(x), y))
     schedule.step()
```

## Lookalikes

A warm-up from zero and a decay that reaches zero at the end are quiet. `ReduceLROnPlateau` lowers
the rate when there is nothing left to learn, so it gets a note.
"""

import re
from dataclasses import dataclass

from stepdoctor.facts import Optimizer, Place, Review, Step, outermost
from stepdoctor.rules.keeping import statements_near
from stepdoctor.rules.rule import Diagnosis, Rule, Says
from stepdoctor.rules.wording import number

_NEGLIGIBLE = 1e-4


@dataclass
class _Rates:
    peak: float = 0.0
    latest: float = 0.0
    negligible: int = 0
    zero: int = 0
    """How many of the latest updates in a row."""


class LearningRateZero(Rule):
    explains = ("lost-to-rounding",)

    def __init__(self) -> None:
        self._rates: dict[Optimizer, _Rates] = {}

    def on_step(self, step: Step) -> None:
        if (rate := step.learning_rate) is None:
            return
        rates = self._rates.get(step.optimizer)
        if rates is None:
            if len(self._rates) > 16:
                del self._rates[next(iter(self._rates))]
            rates = self._rates[step.optimizer] = _Rates()
        rates.peak, rates.latest = max(rates.peak, rate), rate
        rates.negligible = rates.negligible + 1 if rate <= _NEGLIGIBLE * rates.peak else 0
        rates.zero = rates.zero + 1 if rate == 0 else 0

    def on_review(self, review: Review) -> Says:
        for optimizer, rates in self._rates.items():
            steps, wasted = optimizer.steps, rates.negligible
            if wasted < 16 or (rates.zero < 0.3 * steps and wasted < 0.5 * steps):
                continue
            if not rates.peak and any(weight.moved for weight in optimizer.weights):
                continue  # An optimizer that finds its own step size.
            yield Diagnosis(
                "note" if optimizer.scheduler == "ReduceLROnPlateau" else "warning",
                outermost(optimizer.scheduler_born) or _set_by_hand(optimizer) or optimizer.place,
                f"the learning rate has been {'zero' if rates.latest == 0 else 'next to zero'}"
                f" for {wasted} of {steps} steps",
                f"this {optimizer.scheduler or 'line'} sets it",
                [f"it peaked at {number(rates.peak)}, and is now {number(rates.latest)}"],
                "count the schedule in the unit that you step it in: if `scheduler.step()` runs"
                " for each"
                " batch, its lengths are epochs times batches"
                if rates.peak
                else "give the optimizer a rate above zero; with a warm-up, call"
                " `scheduler.step()` after each update",
                [(optimizer.place, "the optimizer")],
                step=max(0, review.step - wasted),
                count=wasted,
            )


def _set_by_hand(optimizer: Optimizer) -> Place | None:
    statements = statements_near([optimizer.first_stepped, optimizer.place])
    return next(
        (p for p in statements if re.search(r"""\[['"]lr['"]\]\s*[-*/]?=(?!=)""", p.text)), None
    )
