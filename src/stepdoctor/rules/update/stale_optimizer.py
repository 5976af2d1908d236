"""The optimizer holds other parameters than the ones that are being trained.

## What it finds

An optimizer whose parameters never get a gradient, while backward reaches parameters of the same
shapes or names that no optimizer holds: the model, or a layer of it, was copied, rebuilt or
replaced after the optimizer took its parameters.

## Why it matters

`step()` runs without complaint and updates tensors that the model no longer uses.

## Example

```diff
-model[2] = nn.Linear(16, 4)  # found here
+model[2] = nn.Linear(16, 4)
+optimizer = torch.optim.Adam(model.parameters())
 for step in range(10):
     update(F.cross_entropy(model(x), y))
```

## Lookalikes

Master copies and meta-learning, where the script hands the gradients over, are quiet: the
optimizer's parameters do get gradients.
"""

from stepdoctor.facts import Backward, Optimizer, Review, Weight
from stepdoctor.rules.rule import Diagnosis, Rule, Says
from stepdoctor.rules.standing import Outsiders
from stepdoctor.rules.wording import count, names


class StaleOptimizer(Rule):
    explains = ("not-in-optimizer", "missing-step", "ineffective-clipping", "missing-zero-grad")

    def __init__(self) -> None:
        self._outsiders = Outsiders()

    def on_backward(self, backward: Backward) -> None:
        self._outsiders.note(backward)

    def on_review(self, review: Review) -> Says:
        outside = list(self._outsiders.unmoved())
        for optimizer in review.optimizers:
            if not outside or optimizer.steps < 2:
                continue
            trainable = [weight for weight in optimizer.weights if weight.trainable]
            idle = [
                w
                for w in trainable
                if not w.steps_with_gradient or (w.silent_since is not None and w.gradient is None)
            ]
            is_wholly_idle = (
                all(not w.steps_with_gradient for w in trainable)
                or len(idle) == len(trainable)
                and all(w.silent_since is not None for w in idle)
            )
            newer = [
                w
                for w in outside
                if w.layer and w.layer.serial > optimizer.serial > 0 and _replaces(w, idle)
            ]
            if trainable and (is_wholly_idle or newer):
                yield _diagnose(optimizer, idle, newer or outside, is_wholly_idle)
                return


def _replaces(new: Weight, idle: list[Weight]) -> bool:
    """It sits in the model where one of the idle weights sat."""
    return any(
        old.attribute == new.attribute
        and (old.layer is None or old.name == new.name or old.layer.parent is None)
        for old in idle
    ) or any(old.layer is None and len(old.shape) == len(new.shape) for old in idle)


def _diagnose(
    optimizer: Optimizer, idle: list[Weight], used: list[Weight], is_whole: bool
) -> Diagnosis:
    layer = used[0].layer
    top = layer.ancestry[-1] if layer and is_whole else layer
    made = top.place if top else used[0].place
    is_later = top is not None and top.serial > optimizer.serial
    verb = "copied" if top and top.copied else "built"
    owner = layer.ancestry[-1].name if layer else "model"
    return Diagnosis(
        "error" if is_whole else "warning",
        made if is_later else optimizer.place or made,
        f"`{optimizer.name}` holds parameters that the model does not use",
        f"{verb} after the optimizer" if is_later else "holds other parameters",
        [
            f"{len(idle)} of its {count(len(optimizer.weights), 'parameter')} get no gradient",
            f"{names(used)} get gradients, are in no optimizer, and never changed",
        ],
        f"build the optimizer from `{owner}.parameters()`, after the last copy or replacement",
        [
            (optimizer.place, "took its parameters here"),
            (made, f"the ones in use were {verb} here"),
        ],
        step=0,
    )
