"""A hidden tanh or sigmoid is saturated from the start, so little gradient gets through.

## What it finds

A tanh or sigmoid between two layers where, in each of the first three steps, most inputs are so
large that the slope is under 1% of its greatest: the data are not scaled, or the weights start too
large.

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

Confident outputs, gates and sigmoids that are sharpened on purpose are quiet, as is saturation
that training brings about.
"""

from collections import Counter

from stepdoctor.facts import Backward
from stepdoctor.facts.lineage import REARRANGES, graph_of, source_of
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
        layers = [value for value in graph_of(backward.root) if applies_weights(value)]
        activations = {source_of(layer.inputs[0], _BETWEEN) for layer in layers}
        for activation in sorted(activations, key=lambda value: value.serial):
            if activation.op not in ("tanh", "sigmoid") or not activation.inputs:
                continue
            layer, site = activation.inputs[0], (activation.place, activation.layer)
            share = layer.measures.get("saturated", 0)
            if share < _SHARE or not applies_weights(layer) or self._steps[site] != backward.step:
                continue
            self._steps[site] += 1
            if backward.step == 2:
                data = layer.inputs[0]
                is_unscaled = max(abs(data.low or 0), abs(data.high or 0)) > 10
                yield Diagnosis(
                    "warning",
                    written_at(activation),
                    f"this {called(activation)} is saturated from the first step",
                    f"flat for {share:.0%} of its inputs",
                    [
                        f"its input runs {extent(layer)}",
                        f"the layer before it gets values {extent(data)}",
                    ],
                    "normalise the data to about zero mean and unit spread"
                    if is_unscaled
                    else "initialise the layer before it with smaller weights, as torch does by"
                    " default",
                    [(made_at(data) if is_unscaled else None, "not scaled")],
                    step=0,
                )
                return
