"""A ReLU is the last layer before a classification loss.

## What it finds

Scores that pass through a ReLU on their way to `cross_entropy`, `log_softmax`, a sigmoid or a
binary cross-entropy. It is a warning for a binary loss, and wherever a class has a score of zero
for every sample or the run learns little.

## Why it matters

A class whose score is negative gets no gradient, so it may never be predicted again. Before a
sigmoid, no probability can be below one half.

## Example

```diff
-model.append(nn.ReLU())  # found here
 nn.init.constant_(model[2].bias[:2], -2.0)
 for step in range(60):
     update(F.cross_entropy(model(x), y))
```

## Lookalikes

A ReLU on an output that must not be negative, under a regression loss, is quiet. So is one whose
result is shifted or mixed before the loss. Where no class is blocked and the run learns, it gets
a note.
"""

from dataclasses import dataclass
from typing import Any

from stepdoctor.analysis.calls import applies_parameters
from stepdoctor.analysis.harm import has_lagged
from stepdoctor.analysis.loss_terms import loss_calls
from stepdoctor.analysis.wording import called, count, written_at
from stepdoctor.facts import (
    Probe,
    RunSummary,
    TracedLoss,
    TracedTensor,
    ops,
    reached_parameters,
    source_of,
)
from stepdoctor.rules.base import Diagnosis, Rule, RuleOutput
from stepdoctor.rules.graph._edits.layers import without_layer

_UNCHANGED = (ops.REARRANGES - {"cat", "stack"}) | {"dropout"}
_SQUASHES = {
    "nll_loss": "log_softmax",
    "ctc_loss": "log_softmax",
    "binary_cross_entropy": "sigmoid",
}
_TAKES_LOGITS = ("cross_entropy", "binary_cross_entropy_with_logits")
_SETTLED = 16  # Steps. Until then, a class may be at zero only because of its initial weights.
_FEWEST_ROWS = 4  # For each class. With fewer, a class may just not be in the batch.


def _classes_at_zero(scores: Any) -> Any:
    if scores.dim() < 2 or scores.numel() < _FEWEST_ROWS * scores.shape[1] ** 2:
        return None
    return [(scores.transpose(0, 1).flatten(1).amax(1) == 0).sum()]


_AT_ZERO = Probe(["cross_entropy", "log_softmax"], ("input",), _classes_at_zero, lambda n: n[0])


@dataclass
class _Seen:
    activation: TracedTensor
    loss: TracedTensor
    blocked: int
    root: TracedTensor


class BlockedClasses(Rule):
    explains = ("dead-activation", "update-too-small")
    probes = (_AT_ZERO,)

    def __init__(self) -> None:
        self._seen: dict[object, _Seen] = {}

    def on_loss(self, loss: TracedLoss) -> None:
        for call in loss_calls(loss.root):
            scores = call.inputs[0]
            if call.op not in _TAKES_LOGITS:
                squashed = source_of(scores, _UNCHANGED)
                if squashed.op != _SQUASHES.get(call.op) or not squashed.inputs:
                    continue
                scores = squashed.inputs[0]
            last = source_of(scores, _UNCHANGED)
            if last.op in ("relu", "relu6") and last.inputs:
                layer = source_of(last.inputs[0], _UNCHANGED | {"batch_norm", "add"})
                if applies_parameters(layer):
                    blocked = scores.measured(_AT_ZERO) or 0 if loss.step >= _SETTLED else 0
                    self._seen[last.site] = _Seen(last, call, blocked, loss.root)

    def on_summary(self, summary: RunSummary) -> RuleOutput:
        for seen in self._seen.values():
            last, loss = seen.activation, seen.loss
            is_binary = "binary" in loss.op
            evidence = "a score below zero becomes zero, and gets no gradient"
            if is_binary:
                evidence = "the sigmoid of a score that is never negative is never below 0.5"
            yield Diagnosis(
                "warning" if is_binary or seen.blocked or has_lagged(summary) else "note",
                written_at(last),
                message=f"the scores for {loss.op} pass through {called(last)}",
                label="no score can be negative",
                evidence=[
                    evidence,
                    f"in step {last.step}, {count(seen.blocked, 'class')} had a score of zero for"
                    " every sample"
                    if seen.blocked
                    else "",
                ],
                fix="remove the ReLU after the last layer: the loss expects scores of either sign",
                related=[(last.location, "runs here"), (loss.location, "the loss")],
                step=0,
                subjects=reached_parameters(last),
                edits=without_layer(last, seen.root),
            )
