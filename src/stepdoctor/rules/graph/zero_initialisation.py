"""Weights that start at zero, or all alike, can never come apart.

## What it finds

Two weights in a row that are both zero, so that each one's gradient is zero for ever; and a layer
whose units start equal, and so stay equal.

## Why it matters

An adapter with both factors at zero adds nothing however long it trains. A layer of equal units
has the power of one unit.

## Example

```diff
 down, up = nn.Linear(8, 2, bias=False), nn.Linear(2, 4, bias=False)
-nn.init.zeros_(down.weight)  # found here
 nn.init.zeros_(up.weight)
 optimizer = torch.optim.Adam([down.weight, up.weight, *model.parameters()])
 for step in range(10):
     update(F.cross_entropy(model(x) + up(down(x)), y))
```

## Lookalikes

One zero factor, a zero gate or a zero output layer is sound: the gradient reaches the rest a step
or two later, and the rule is quiet.
"""

from stepdoctor.facts import Place, Review, Weight
from stepdoctor.facts.lineage import ancestors
from stepdoctor.rules.rule import Diagnosis, Rule, Says
from stepdoctor.rules.standing import lasting_kills, never_had_gradient, silence
from stepdoctor.rules.wording import count, names


class ZeroInitialisation(Rule):
    explains = ("dead-activation", "saturation")

    def on_review(self, review: Review) -> Says:
        for killer, weights in lasting_kills(review):
            behind = sorted(ancestors(killer), key=lambda value: value.serial)
            zeros = [
                v.weight for v in behind if v.weight and v.is_zero and never_had_gradient(v.weight)
            ]
            zeros = [
                weight
                for weight in dict.fromkeys(zeros)
                if weight in weights and _is_factor(weight)
            ]
            if zeros:
                yield Diagnosis(
                    "error",
                    _initialised_at(zeros[0]),
                    f"{names(zeros)} start at zero and can never leave it",
                    f"{zeros[0].name} is all zeros",
                    [
                        f"{names(weights)} had {silence(weights, review.step)[1]}",
                        "a weight's gradient is a product with its neighbour, which is zero too",
                    ],
                    f"initialise {zeros[0].name} at random; only the last factor may start at zero",
                    [
                        *((_initialised_at(w), f"{w.name} is all zeros") for w in zeros[1:3]),
                        (killer.place, "the gradient ends here"),
                    ],
                    step=0,
                )
                return
        held = (weight for optimizer in review.optimizers for weight in optimizer.weights)
        if alike := [
            w
            for w in held
            if w.rows_alike
            and w.steps_with_signal >= 5
            and w.written
            and w.written.low == w.written.high
        ]:
            yield Diagnosis(
                "warning",
                _initialised_at(alike[0]),
                f"every unit of {alike[0].name} starts the same, and stays the same",
                "initialises it to a constant",
                [
                    f"after {count(review.step, 'step')}, its {alike[0].shape[0]} rows are still"
                    " equal"
                ],
                "initialise weights at random, as the layer does by default; constants suit biases",
                step=0,
            )


def _is_factor(weight: Weight) -> bool:
    return not weight.attribute.endswith("bias")


def _initialised_at(weight: Weight) -> Place | None:
    return (weight.written and weight.written.place) or weight.place
