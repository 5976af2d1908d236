"""A layer is built afresh on every call, so it is random each time and never trained.

## What it finds

Parameters that get a gradient and are in no optimizer, where the same line makes new ones step
after step; or a layer that is built during the first forward pass, after the optimizer.

## Why it matters

The optimizer took the model's parameters when it was built. These did not exist yet.

## Example

```diff
 for step in range(10):
-    scores = nn.Linear(16, 4)(model[0](x))  # found here
+    scores = model[2](model[0](x))
     update(F.cross_entropy(scores, y))
```

## Lookalikes

Layers without parameters, such as `nn.ReLU()(x)`, are quiet. So are lazy layers, and the copies
that meta-learning makes and adapts.
"""

from stepdoctor.facts import Place, Review, Weight
from stepdoctor.rules.rule import Diagnosis, Rule, Says
from stepdoctor.rules.standing import outsiders
from stepdoctor.rules.wording import count


class LayerMadeInForward(Rule):
    explains = ("not-in-optimizer", "unregistered-layer", "stale-optimizer")

    def on_review(self, review: Review) -> Says:
        if not any(optimizer.steps for optimizer in review.optimizers):
            return
        by_line: dict[Place | None, dict[int, Weight]] = {}
        for weight, backward in outsiders(review).items():
            layer = weight.layer
            if not (layer and (layer.copied or layer.loaded)):
                by_line.setdefault(weight.place, {}).setdefault(backward.step, weight)
        for place, by_step in by_line.items():
            weight = next(iter(by_step.values()))
            what = (
                f"nn.{weight.layer.kind}"
                if weight.layer and weight.layer.is_builtin
                else "layer or parameter"
            )
            if len(by_step) >= 3:
                message = f"this {what} is created anew in every forward pass, and never trained"
                evidence = (
                    f"{count(len(by_step), 'traced step')} each had new random weights from this"
                    " line, in no optimizer"
                )
            elif weight.layer and weight.layer.born_in:
                message = (
                    f"this {what} is created during forward, after the optimizer, and never trained"
                )
                evidence = (
                    "it gets gradients, is in no optimizer, and did not change in"
                    f" {count(review.step, 'step')}"
                )
            else:
                continue
            fix = (
                "build it once, in `__init__`; if its size is not known yet, use a lazy layer"
                " such as `nn.LazyLinear`"
            )
            yield Diagnosis(
                "warning",
                place,
                message,
                "new weights",
                [evidence],
                fix,
                step=0,
                count=len(by_step),
            )
