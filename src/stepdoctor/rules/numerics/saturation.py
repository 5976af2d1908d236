"""A tanh or sigmoid is saturated from the start, so little gradient gets through.

## What it finds

A tanh, a sigmoid or a recurrent layer's gates where, in each of the first three steps, most inputs
are so large that the slope is under 1% of its greatest: the data are not scaled, or the weights
start too large.

## Why it matters

The layer puts out the same ±1 for every sample, and learns very slowly or not at all.

## Example

```diff
 model[1] = nn.Tanh()  # found here
-pixels = 255 * torch.rand(32, 8)
+pixels = torch.rand(32, 8)
 for step in range(10):
     update(F.cross_entropy(model(pixels), y))
```

## Lookalikes

Confident outputs, and sigmoids that are sharpened on purpose are quiet, as is saturation
that training brings about.
"""

from collections import Counter
from collections.abc import Iterator

from stepdoctor.facts import Backward, Value
from stepdoctor.facts.lineage import REARRANGES, graph_of, source_of, weights_behind
from stepdoctor.rules.rule import Diagnosis, Rule, Says
from stepdoctor.rules.terms import applies_weights
from stepdoctor.rules.wording import called, extent, made_at, written_at

_SHARE = 0.7
_BETWEEN = REARRANGES | {
    "dropout",
    "max_pool1d",
    "max_pool2d",
    "avg_pool2d",
    "adaptive_avg_pool2d",
    "mean",
}


class Saturation(Rule):
    def __init__(self) -> None:
        self._steps: Counter[object] = Counter()

    def on_loss(self, backward: Backward) -> Says:
        if backward.root is None or backward.step > 2:
            return
        for call, layer, share in _saturated(backward.root):
            site = call.place, call.layer
            if self._steps[site] == backward.step:
                self._steps[site] += 1
                if backward.step == 2:
                    yield _diagnose(call, layer, share)
                    return


def _saturated(loss: Value) -> Iterator[tuple[Value, Value, float]]:
    """(activation, the layer's call that drives it, the share of it that is flat)."""
    graph = sorted(graph_of(loss), key=lambda value: value.serial)
    hidden = {source_of(value.inputs[0], _BETWEEN) for value in graph if applies_weights(value)}
    for call in graph:
        given = call.inputs[0] if call.inputs else call
        if call.op in ("tanh", "sigmoid") and applies_weights(given):
            share = given.measures.get("saturated", 0)
            is_untrained = not any(w.layer and w.layer.loaded for w in weights_behind(given))
            if share >= _SHARE and (
                call in hidden or (is_untrained and _is_unscaled(given.inputs[0]))
            ):
                yield call, given, share
        share = given.measures.get("saturates_gates", 0)
        if call.op.startswith(("lstm", "gru", "rnn_tanh")) and share >= _SHARE:
            yield call, call, share


def _is_unscaled(data: Value) -> bool:
    return max(abs(data.low or 0), abs(data.high or 0)) > 10


def _diagnose(call: Value, layer: Value, share: float) -> Diagnosis:
    data = layer.inputs[0]
    return Diagnosis(
        "warning",
        written_at(call),
        f"this {called(call)} is saturated from the first step",
        f"flat for {share:.0%} of its inputs",
        [f"its input runs {extent(layer)}", f"the layer before it gets values {extent(data)}"]
        if call is not layer
        else [f"its gates are driven by values {extent(data)}"],
        "normalise the data to about zero mean and unit spread"
        if _is_unscaled(data)
        else "initialise the layer before it with smaller weights, as torch does by default",
        [(made_at(data) if _is_unscaled(data) else None, "not scaled")],
        step=0,
    )
