"""Parameters get gradients, but no optimizer holds them.

## What it finds

Parameters that require a gradient, get one, and never change.

## Why it matters

If a module was left out of the optimizer by mistake, it keeps its random weights. If it is meant
to be fixed, its gradients cost time and memory for nothing.

## Example

```diff
 head = nn.Linear(4, 4)
-optimizer = torch.optim.Adam(model.parameters())  # found here
+optimizer = torch.optim.Adam([*model.parameters(), *head.parameters()])
 for step in range(10):
     update(F.cross_entropy(head(model(x)), y))
```

## Lookalikes

Leaving a module out is also a way to freeze it, so this is a note unless all signs point to a
mistake: the module has its initial weights, is in training mode, follows trained layers, and is not
a fixed network that both the prediction and the target pass through.
"""

from stepdoctor.facts import Backward, Review, Weight
from stepdoctor.facts.lineage import ancestors, weights_behind
from stepdoctor.rules.rule import Diagnosis, Rule, Says
from stepdoctor.rules.standing import outsiders
from stepdoctor.rules.wording import count, names


class NotInOptimizer(Rule):
    def on_review(self, review: Review) -> Says:
        outside = outsiders(review)
        stepping = [optimizer for optimizer in review.optimizers if optimizer.steps >= 2]
        if not outside or not stepping:
            return
        first = list(outside.items())[:32]
        forgotten = [weight for weight, backward in first if _looks_forgotten(weight, backward)]
        weights = forgotten or list(outside)
        owner = weights[0].layer or weights[0]
        yield Diagnosis(
            "warning" if forgotten and review.finished else "note",
            stepping[0].place or owner.place,
            f"no optimizer holds {names(weights)}",
            "not among these parameters",
            [f"they get gradients, and did not change in {count(review.step, 'step')}"],
            f"add them to `{stepping[0].name}`; or, if they are meant to stay fixed, call"
            f" `{owner.name}.requires_grad_(False)`",
            [(owner.place, "built here")],
            step=0,
        )


def _looks_forgotten(weight: Weight, backward: Backward) -> bool:
    layer = weight.layer
    if (
        backward.root is None
        or layer is None
        or any(up.loaded or up.copied for up in layer.ancestry)
    ):
        return False
    uses = [v for v in ancestors(backward.root) if any(s.weight is weight for s in v.inputs)]
    if len(uses) != 1 or uses[0].by_library or not all(mode for _, mode in uses[0].callers):
        return False
    was_set_by_hand = weight.written is not None and weight.written.place != layer.place
    trained = [w for w in weights_behind(uses[0]) if w.optimized and w.layer]
    return bool(trained) and not was_set_by_hand
