"""The script calls `loss.backward()`, where its helper's backward has to scale the loss.

## What it finds

A plain backward call beside an `Accelerator` that accumulates gradients or uses float16.

## Why it matters

The accumulated gradients are summed and not averaged. Under float16, the loss is not scaled.

## Example

```diff
 from accelerate import Accelerator
 accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
 model, optimizer = accelerator.prepare(model, optimizer)
 for step in range(16):
     with accelerator.accumulate(model):
-        F.cross_entropy(model(x), y).backward()  # found here
+        accelerator.backward(F.cross_entropy(model(x), y))
         optimizer.step()
         optimizer.zero_grad()
```

## Lookalikes

It is quiet where the helper would do nothing to the loss, where the script divides the loss itself,
and for a further backward call beside the helper's, as for an adversarial example.
"""

from stepdoctor.facts import (
    Accumulation,
    AccumulationSet,
    Crash,
    RunSummary,
    TracedBackward,
    innermost,
)
from stepdoctor.rules.base import Diagnosis, Rule, RuleOutput
from stepdoctor.rules.update._scalings import scalings_of_mean

_UNSCALED = ("_scale is None", "No inf checks were recorded")
"""A `GradScaler`'s errors for a step whose loss it has not seen."""


class BackwardBypassed(Rule):
    explains = ("accumulation-weight", "learning-rate-too-high", "divergence", "dead-activation")

    def __init__(self) -> None:
        self._helper: Accumulation | None = None
        self._first: TracedBackward | None = None
        self._is_undivided = False

    def on_set(self, event: AccumulationSet) -> None:
        self._helper, self._first = event.accumulation, None

    def on_backward(self, backward: TracedBackward) -> None:
        if self._helper and not self._first and any(p.optimized for p in backward.reached):
            mean = scalings_of_mean(backward.root) if backward.root else None
            self._first, self._is_undivided = backward, mean is not None and not mean[1]

    def on_crash(self, crash: Crash) -> RuleOutput:
        helper, backward = self._helper, self._first
        is_unscaled = any(words in crash.message for words in _UNSCALED)
        if is_unscaled and helper and backward and helper.has_scaler and not helper.backward_at:
            yield _diagnose(helper, backward, "the loss is not scaled for float16", crash)

    def on_summary(self, summary: RunSummary) -> RuleOutput:
        helper, backward = self._helper, self._first
        if helper is None or backward is None or helper.backward_at:
            return
        if self._is_undivided and helper.blocks >= helper.batches > 1:
            effect = f"each update gets {helper.batches} times the mean gradient"
            yield _diagnose(helper, backward, effect, None)


def _diagnose(
    helper: Accumulation, backward: TracedBackward, effect: str, crash: Crash | None
) -> Diagnosis:
    return Diagnosis(
        "error" if crash else "warning",
        backward.location,
        message="backward is called on the loss itself, so the loss is not scaled",
        label="bypasses the scaling",
        evidence=[effect],
        fix="call the helper's backward in place of the tensor's",
        related=[
            (innermost(helper.stack), "would scale the loss"),
            (crash.location if crash else None, "fails here"),
        ],
        step=backward.step,
        subjects=backward.reached,
    )
