"""A model is scored without gradients while its dropout or batch norm is still in training mode.

## What it finds

A pass under `no_grad` or `inference_mode`, through a trained model in training mode, whose output is
compared with labels and trains nothing.

## Why it matters

`no_grad` does not switch the mode. Dropout makes the score noisy and low, and batch norm both uses
the test batch's statistics and absorbs them.

## Example

```diff
 model.insert(2, nn.Dropout(0.5))
 for step in range(10):
     update(F.cross_entropy(model(x), y))
+model.eval()
 with torch.no_grad():
     print((model(x + 0.1).argmax(1) == y).sum().item())  # found here
```

## Lookalikes

Passes that make targets or pseudo-labels, recalibrate batch norm or draw samples are quiet. So is
Monte Carlo dropout, which runs the same input more than once.
"""

from stepdoctor.facts import Trace, Value
from stepdoctor.facts.lineage import ancestors, parameters_behind
from stepdoctor.rules.passes import batch_norm_state, dropout_state, kind_of
from stepdoctor.rules.rule import Diagnosis, Rule, Says
from stepdoctor.rules.terms import LOSSES

_SCORES = LOSSES | {"eq", "ne", "sub"}


class EvaluatedInTrainMode(Rule):
    def on_trace(self, trace: Trace) -> Says:
        noisy = [value for value in trace.values if _is_noisy_without_gradient(value)]
        if not noisy:
            return
        roots = [backward.root for backward in trace.backwards if backward.root]
        trained_on = {value for root in roots for value in ancestors(root)}
        if not trace.whole and any(value.op == "unknown" for value in trained_on if value.tracked):
            return
        tainted: dict[Value, Value] = {value: value for value in noisy}
        for value in trace.values:
            origins = [tainted[source] for source in value.inputs if source in tainted]
            if not origins:
                continue
            first = tainted.setdefault(value, origins[0])
            is_score = value.op in _SCORES and len(origins) == 1 < len(value.inputs)
            if is_score and first.callers[-1] not in value.callers and first not in trained_on:
                if not _is_sampled_repeatedly(value, first, noisy) and _is_trained(value):
                    yield _diagnose(first, value, trace.step)
                return


def _is_noisy_without_gradient(value: Value) -> bool:
    if value.grad_enabled or value.function or not value.callers:
        return False
    is_active = dropout_state(value) or batch_norm_state(value)
    return bool(is_active) and all(training for _, training in value.callers)


def _is_trained(score: Value) -> bool:
    return any(
        weight.optimized or (weight.layer and weight.layer.loaded)
        for weight in parameters_behind(score)
    )


def _is_sampled_repeatedly(score: Value, first: Value, noisy: list[Value]) -> bool:
    again = [
        v for v in noisy if v is not first and v.layer is first.layer and v.stack == first.stack
    ]
    given = first.inputs[0]
    same_input = any(
        (v.inputs[0].shape, v.inputs[0].low, v.inputs[0].high)
        == (given.shape, given.low, given.high)
        and given.is_float
        and given.inputs[:1] != ()
        and given.op != "embedding"
        for v in again[:4]
    )
    return same_input or any(
        v.op == "stack" and not v.callers and not v.loader and first in ancestors(v)
        for v in ancestors(score)
    )


def _diagnose(call: Value, score: Value, step: int) -> Diagnosis:
    model = call.callers[-1][0]
    # The user's line that called the model: the innermost that the scoring shares a function with.
    scopes = {place.scope for place in score.stack}
    place = next((p for p in call.stack if p.scope in scopes), call.place)
    name = place.receiver(model.name) if place else model.name
    return Diagnosis(
        "warning",
        place,
        f"the model is evaluated in training mode, with {kind_of(call)} active",
        "no_grad does not switch the mode",
        [f"{call.callers[0][0].name} ran as in training, and the output was only scored"],
        f"call `{name}.eval()` before evaluating, and `{name}.train()` after",
        [(score.place, "scored here")],
        step=step,
    )
