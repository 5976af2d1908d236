"""Gradients are cleared before the optimizer has used them.

## What it finds

`zero_grad` between `backward` and `step`, so that the update has nothing to apply; and `zero_grad`
inside an accumulation loop, so that only the last batch counts.

## Why it matters

The first trains nothing. The second trains on a fraction of the data, at a fraction of the rate.

## Example

```diff
 for step in range(10):
+    optimizer.zero_grad()
     F.cross_entropy(model(x), y).backward()
-    optimizer.zero_grad()  # found here
     optimizer.step()
```

## Lookalikes

Gradients that are computed for another purpose and then dropped are quiet: adversarial examples,
two-pass optimizers, closures, skipped batches.
"""

from collections import Counter
from itertools import pairwise

from stepdoctor.facts import Backward, Place, Step, Trace, Weight, ZeroGrad
from stepdoctor.facts.lineage import ancestors
from stepdoctor.rules.rule import Diagnosis, Rule, Says
from stepdoctor.rules.wording import count


class GradientsCleared(Rule):
    explains = ("ineffective-clipping", "missing-step", "graph-cut", "stale-optimizer")

    def __init__(self) -> None:
        self._latest: Backward | None = None
        self._clear: ZeroGrad | None = None
        self._times: Counter[tuple[str, Place | None]] = Counter()

    def on_backward(self, backward: Backward) -> None:
        self._latest, self._clear = backward if backward.after else self._latest, None

    def on_zero_grad(self, clear: ZeroGrad) -> None:
        if self._clear is None and self._latest and any(map(self._latest.after.get, clear.weights)):
            self._clear = clear

    def on_step(self, step: Step) -> Says:
        backward, clear, weights = self._latest, self._clear, step.optimizer.weights
        if not (backward and clear and step.gradients) or any(
            _is_learning(w, step) for w in weights
        ):
            return
        had = [weight for weight in weights if backward.after.get(weight)]
        if had and not set(had).isdisjoint(clear.weights) and self._is_habit("all", clear):
            yield Diagnosis(
                "error",
                clear.place,
                "the gradients are cleared between backward and step, so nothing is learnt",
                "wipes what backward has just computed",
                [
                    f"{count(len(had), 'parameter')} had a gradient after backward, and none had"
                    " one at the step"
                ],
                f"keep the order `{step.optimizer.name}.zero_grad()`, `backward()`,"
                f" `{step.optimizer.name}.step()`",
                [(backward.place, "computes the gradients"), (step.place, "finds none")],
                step=0,
            )

    def on_trace(self, trace: Trace) -> Says:
        events = [e for e in trace.events if isinstance(e, Backward | ZeroGrad | Step)]
        if (
            not events
            or not isinstance(events[-1], Step)
            or sum(isinstance(e, Step) for e in events) > 1
        ):
            return
        step, backwards = events[-1], trace.backwards
        pairs = list(pairwise(backward for backward in backwards if backward.root))
        if not pairs or not all(_is_dropped_batch(first, second) for first, second in pairs):
            return
        if any(value.op == "grad" and backwards[0].root in value.inputs for value in trace.values):
            return  # The script took the gradients before it cleared them.
        between = events[events.index(backwards[0]) : events.index(backwards[1])]
        clear = next((event for event in between if isinstance(event, ZeroGrad)), None)
        if clear and self._is_habit("some", clear):
            yield Diagnosis(
                "warning",
                clear.place,
                "gradients are cleared while they are being accumulated",
                "wipes the earlier batches' gradients",
                [
                    f"{len(backwards)} batches had a backward pass in this step, and the update"
                    " saw only the last"
                ],
                f"call `{step.optimizer.name}.zero_grad()` only after"
                f" `{step.optimizer.name}.step()`",
                [
                    (backwards[0].place, "computes the gradients"),
                    (step.place, "gets the last batch's alone"),
                ],
            )

    def _is_habit(self, kind: str, clear: ZeroGrad) -> bool:
        self._times[kind, clear.place] += 1
        return self._times[kind, clear.place] >= 2


def _is_dropped_batch(first: Backward, second: Backward) -> bool:
    """Two passes of one kind over different data, where the first's gradients served nothing."""
    if (
        first.stack != second.stack
        or first.in_closure
        or first.scaled
        or not (first.root and second.root)
    ):
        return False
    weights = first.reached or []
    is_dropped = any(map(first.after.get, weights)) and not any(map(second.before.get, weights))
    data = [
        {v.measures.get("digest") for v in ancestors(root)} for root in (first.root, second.root)
    ]
    is_sound = all(weight.optimized for weight in weights) and not first.root.is_bad
    return is_dropped and is_sound and not second.weights_changed and data[0] != data[1]


def _is_learning(weight: Weight, step: Step) -> bool:
    """It has had a gradient lately: a script may clear one that it does not trust."""
    is_recent = weight.silent_since is None or weight.silent_since > step.step - 1
    return weight.steps_with_signal > 0 and is_recent
