"""A function whose slope is zero everywhere stops the gradient.

## What it finds

Weights whose gradient is exactly zero in every step because the loss depends on them only through
`round`, `floor`, `ceil`, `sign` or a floor division.

## Why it matters

The graph is whole and nothing is raised, but everything before that call stays as it was built.

## Example

```diff
 for step in range(10):
     code = model[0](x)
-    code = code.round()  # found here
+    code = code + (code.round() - code).detach()
     update(F.cross_entropy(model[2](code), y))
```

## Lookalikes

Straight-through estimators are quiet, and so is any weight that has a gradient by another path.
"""

from stepdoctor.facts import Review
from stepdoctor.rules.rule import Diagnosis, Rule, Says
from stepdoctor.rules.standing import lasting_kills, silence
from stepdoctor.rules.wording import names, written_at

_STEPS = frozenset({"round", "floor", "ceil", "trunc", "sign", "sgn", "floordiv", "floor_divide"})


class FlatFunction(Rule):
    def on_review(self, review: Review) -> Says:
        for killer, weights in lasting_kills(review):
            if killer.op not in _STEPS and not killer.kwargs.get("rounding_mode"):
                continue
            problem = f"{killer.op} is not differentiable: its slope is zero everywhere"
            fix = (
                "use a straight-through estimator, `z + (z.round() - z).detach()`, or a smooth"
                " stand-in"
            )
            since, measured = silence(weights, review.step)
            yield Diagnosis(
                "error",
                written_at(killer),
                f"no gradient gets through this {killer.op}",
                "a gradient arrives here, and zeros leave",
                [problem, f"{names(weights)} had {measured}"],
                fix,
                step=since,
                count=weights[0].steps_measured,
            )
