"""An activation is flat for every input that it gets, so nothing before it learns.

## What it finds

A ReLU whose input is negative everywhere, a clamp that holds every element at its bound, or a
sigmoid or tanh that is wholly saturated, where the weights before it have a gradient of exactly
zero from then on.

## Why it matters

With no gradient, the weights that could revive it never change. On an output layer this depends on
the seed, so the same script learns on some runs and not on others.

## Example

```diff
 nn.init.constant_(model[2].bias, -5.0)
 for step in range(10):
-    amounts = F.relu(model(x))  # found here
+    amounts = F.softplus(model(x))
     update(F.mse_loss(amounts, x[:, :4].abs()))
```

## Lookalikes

Some dead units among live ones are normal, and quiet. So is a hinge loss that is satisfied.
"""

from stepdoctor.facts import Review, Value
from stepdoctor.facts.lineage import REARRANGES, source_of, weights_behind
from stepdoctor.rules.rule import Diagnosis, Rule, Says
from stepdoctor.rules.standing import lasting_kills, silence
from stepdoctor.rules.terms import applies_weights, terms_of
from stepdoctor.rules.wording import called, extent, names, written_at

_FLAT_SOMEWHERE = frozenset(
    {"relu", "relu6", "clamp", "clamp_min", "clamp_max", "hardtanh", "hardsigmoid", "threshold"}
    | {"sigmoid", "tanh", "softplus", "gelu", "silu", "elu"}
)
_BETWEEN = REARRANGES | {"batch_norm", "layer_norm", "dropout"}


class DeadActivation(Rule):
    explains = ("saturation",)

    def on_review(self, review: Review) -> Says:
        for killer, weights in lasting_kills(review):
            if killer.op not in _FLAT_SOMEWHERE or not _is_activation(killer):
                continue
            since, measured = silence(weights, review.step)
            if killer.inputs[0].is_zero:
                continue  # The layer before it is all zeros: that is zero-initialisation's.
            late = ", and lower the learning rate that drove it there" if since else ""
            yield Diagnosis(
                "warning",
                written_at(killer),
                f"this {called(killer)} is dead: it passes no gradient",
                f"its output is {extent(killer)}",
                [f"its input is {extent(killer.inputs[0])}", f"{names(weights)} had {measured}"],
                "remove it from an output, or use one that always has a slope, such as softplus or"
                f" leaky_relu; scale the input{late}",
                [(killer.place, "runs here")],
                step=since,
            )


def _is_activation(call: Value) -> bool:
    """And not a hinge on a difference, or a bound on a parameter."""
    source = source_of(call.inputs[0], _BETWEEN)
    if source.op == "add" and source.inputs[-1].weight:  # A bias, added by hand.
        source = source.inputs[0]
    if applies_weights(source):
        return True
    in_model = bool(call.callers) and any(
        weight.layer and call.callers[-1][0] in weight.layer.ancestry
        for weight in weights_behind(source)
    )
    is_margin = any(term.sign < 0 for term in terms_of(source)[0])
    return in_model and not is_margin and source.weight is None and call.numel > 1
