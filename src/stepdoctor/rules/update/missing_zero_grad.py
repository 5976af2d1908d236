"""Gradients are never cleared, so each update also applies all the earlier ones.

## What it finds

An optimizer whose gradients, as it left them after one update, are still there at every backward
call before the next. Likewise for updates that are written by hand.

## Why it matters

The gradient grows with every step and points where the loss used to fall. Training wobbles or
diverges.

## Example

```diff
 for step in range(10):
+    optimizer.zero_grad()
     F.cross_entropy(model(x), y).backward()  # found here
     optimizer.step()
```

## Lookalikes

Accumulating over several batches before one update is quiet, as is a discriminator that collects
gradients during the generator's pass and clears them before its own.
"""

from stepdoctor.facts import Backward, Optimizer, Step, Weight, ZeroGrad
from stepdoctor.rules.rule import Diagnosis, Rule, Says
from stepdoctor.rules.wording import count, names, number


class MissingZeroGrad(Rule):
    explains = ("divergence", "dead-activation", "unbounded-loss", "non-finite")

    def __init__(self) -> None:
        self._left: dict[Optimizer, dict[Weight, float]] = {}
        """What each update left, for as long as nothing has cleared it."""
        self._added_to: dict[Optimizer, Backward] = {}
        self._previous: Backward | None = None

    def on_backward(self, backward: Backward) -> Says:
        if not backward.after:
            self._left = {o: left for o, left in self._left.items() if o in self._added_to}
            self._previous = None
            return
        for optimizer, left in self._left.items():
            is_first = optimizer not in self._added_to
            for weight in list(left):
                now = backward.before.get(weight)
                if not now or (is_first and now != left[weight]):
                    del left[weight]
            if any(backward.after.get(weight) != backward.before.get(weight) for weight in left):
                self._added_to[optimizer] = backward
        previous, self._previous = self._previous, backward
        by_hand = [w for w in backward.reached or () if not w.optimized and w.moved]
        is_updated = backward.weights_changed and bool(by_hand) and not backward.create_graph
        if is_updated and previous and all(_is_carried(w, previous, backward) for w in by_hand):
            fix = "after the update, clear each gradient: `p.grad = None`, or `model.zero_grad()`"
            yield _diagnose(backward, by_hand, backward.before[by_hand[0]], fix)

    def on_zero_grad(self, clear: ZeroGrad) -> None:
        for left in self._left.values():
            for weight in clear.weights:
                left.pop(weight, None)

    def on_step(self, step: Step) -> Says:
        optimizer = step.optimizer
        backward, left = self._added_to.pop(optimizer, None), self._left.pop(optimizer, {})
        stale = [weight for weight in left if step.gradients and step.gradients.get(weight)]
        if backward and stale:
            fix = f"call `{optimizer.name}.zero_grad()` once for each step, before backward"
            diagnosis = _diagnose(backward, stale, left[stale[0]], fix)
            diagnosis.related = [(step.place, "applies old and new together")]
            yield diagnosis
        if step.left:
            self._left[optimizer] = {weight: norm for weight, norm in step.left.items() if norm}


def _is_carried(weight: Weight, previous: Backward, backward: Backward) -> bool:
    return bool(backward.before[weight]) and backward.before[weight] == previous.after.get(weight)


def _diagnose(backward: Backward, weights: list[Weight], norm: float | None, fix: str) -> Diagnosis:
    return Diagnosis(
        "warning",
        backward.place,
        "gradients are not cleared between steps, so they accumulate",
        "adds to the previous step's gradients",
        [
            f"{count(len(weights), 'gradient')} of the previous update were still there:"
            f" {names(weights)}",
            f"that of {weights[0].name} had a norm of {number(norm)} before this call",
        ],
        fix,
    )
