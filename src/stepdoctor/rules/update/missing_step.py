"""Gradients are computed, but the optimizer's `step` is never called.

## What it finds

An optimizer that never steps, though backward gives its parameters gradients again and again, and
nothing else changes them. `optimizer.step` without its parentheses is the same.

## Why it matters

The weights stay as they were built. A scheduler's `step()` is not the optimizer's.

## Example

```diff
 for step in range(20):
     optimizer.zero_grad()
     F.cross_entropy(model(x), y).backward()  # found here
+    optimizer.step()
```

## Lookalikes

Long accumulation is quiet, as the gradients are not cleared meanwhile. So is an optimizer that
another one wraps, whose weights do move.
"""

from stepdoctor.facts import Backward, Review, Weight, ZeroGrad
from stepdoctor.rules.rule import Diagnosis, Rule, Says
from stepdoctor.rules.wording import count


class MissingStep(Rule):
    explains = ("ineffective-clipping", "not-in-optimizer")

    def __init__(self) -> None:
        self._reached_by: dict[Weight, Backward] = {}
        self._cleared: set[Weight] = set()
        self._calls = 0
        self._is_scaled = False

    def on_backward(self, backward: Backward) -> None:
        self._calls += 1
        self._is_scaled |= backward.scaled
        for weight in backward.reached or ():
            if weight.optimized and backward.after.get(weight):
                self._reached_by.setdefault(weight, backward)

    def on_zero_grad(self, clear: ZeroGrad) -> None:
        self._cleared.update(weight for weight in clear.weights if weight in self._reached_by)

    def on_review(self, review: Review) -> Says:
        is_only_one = not any(optimizer.steps for optimizer in review.optimizers)
        for optimizer in review.optimizers:
            reached = [weight for weight in optimizer.weights if weight in self._reached_by]
            if optimizer.steps or not reached or any(weight.moved for weight in optimizer.weights):
                continue
            is_cleared = reached[0] in self._cleared and self._calls >= (
                32 if self._is_scaled else 4
            )
            is_over = review.finished and self._calls >= 16
            if (is_cleared or is_over) if is_only_one else (is_cleared and review.finished):
                yield Diagnosis(
                    "error" if is_only_one and is_cleared else "warning",
                    self._reached_by[reached[0]].place,
                    f"`{optimizer.name}.step()` is never called, so the weights are never updated",
                    "these gradients are never applied",
                    [
                        f"after {count(self._calls, 'backward call')}, none of its"
                        f" {count(len(optimizer.weights), 'parameter')} has changed"
                    ],
                    f"call `{optimizer.name}.step()` after backward",
                    [(optimizer.place, "never stepped")],
                    step=0,
                    count=self._calls,
                )
