"""Layers in a plain list or dict are not the model's, so the optimizer never gets them.

## What it finds

Parameters that get a gradient, are in no optimizer and never change, where a module holds them in
a Python list, tuple or dict.

## Why it matters

`parameters()`, `to()`, `eval()` and `state_dict()` all pass them by. They keep their random values,
and the rest of the model learns around them.

## Example

```diff
-model.heads = [nn.Linear(4, 4) for _ in range(2)]  # found here
+model.heads = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
 optimizer = torch.optim.Adam(model.parameters())
 for step in range(10):
     scores = model[2](model[0](x))
     update(sum(F.cross_entropy(head(scores), y) for head in model.heads))
```

## Lookalikes

A list that hides a teacher on purpose is quiet if the teacher is frozen or runs under `no_grad`,
as is one whose parameters are given to an optimizer by hand.
"""

from stepdoctor.facts import Layer, Review, Weight
from stepdoctor.rules.rule import Diagnosis, Rule, Says
from stepdoctor.rules.standing import outsiders
from stepdoctor.rules.wording import count, names


class UnregisteredLayer(Rule):
    explains = ("not-in-optimizer", "dropout-ignores-eval")

    def on_review(self, review: Review) -> Says:
        if not any(optimizer.steps for optimizer in review.optimizers):
            return
        groups: dict[str, list[tuple[Layer | Weight, Weight]]] = {}
        for weight in outsiders(review):
            chain: list[Layer | Weight] = [weight, *(weight.layer.ancestry if weight.layer else ())]
            if hidden := next((part for part in chain if part.container), None):
                groups.setdefault(hidden.attribute.partition("[")[0], []).append((hidden, weight))
        for attribute, members in groups.items():
            hidden, weights = members[0][0], [weight for _, weight in members]
            place = hidden.place
            holder = place.definition(f"self.{attribute}") if place else None
            kind = "Parameter" if isinstance(hidden, Weight) else "Module"
            proper = f"nn.{kind}{'Dict' if 'dict' in hidden.container.lower() else 'List'}"
            is_teacher = isinstance(hidden, Layer) and (hidden.loaded or not hidden.training)
            yield Diagnosis(
                "note" if is_teacher and len({part for part, _ in members}) == 1 else "warning",
                holder or place,
                f"`{attribute}` is a plain {hidden.container}, so what it holds is not"
                " registered and never trained",
                "invisible to parameters()",
                [
                    f"{names(weights)} get gradients, are in no optimizer, and did not change in"
                    f" {count(review.step, 'step')}"
                ],
                f"make `{attribute}` an `{proper}`",
                [(place, "built here")],
                step=0,
            )
