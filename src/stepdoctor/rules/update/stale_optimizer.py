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

from stepdoctor.facts import Optimizer, Review, Weight
from stepdoctor.rules.rule import Diagnosis, Rule, Says
from stepdoctor.rules.standing import outsiders
from stepdoctor.rules.wording import count, names


class StaleOptimizer(Rule):
    explains = ("not-in-optimizer", "missing-step", "ineffective-clipping", "missing-zero-grad")

    def on_review(self, review: Review) -> Says:
        outside = list(outsiders(review))[:256]
        for optimizer in review.optimizers:
            if not outside or optimizer.steps < 2:
                continue
            trainable = [weight for weight in optimizer.weights if weight.trainable]
            idle = [w for w in trainable if w.silent_since is not None and not w.gradient]
            is_whole = len(idle) == len(trainable)
            newer = [w for w in outside if any(_replaces(w, old, optimizer) for old in idle)]
            if trainable and (newer or (is_whole and not any(w.steps_with_gradient for w in idle))):
                yield _diagnose(optimizer, idle, newer or outside, is_whole)
                return


def _replaces(new: Weight, old: Weight, optimizer: Optimizer) -> bool:
    """It sits in the model where the old one sat, as far as the old one's place is still known."""
    is_newer = new.layer is not None and new.layer.serial > optimizer.serial > 0
    if old.layer is None:
        return old.is_parameter and (is_newer or old.shape == new.shape) and new.layer is not None
    if old.layer is new.layer or (old.layer.copied and old.shape == new.shape):
        return old.attribute == new.attribute
    return is_newer and (
        not old.layer.parent or old.name.partition(".")[2] == new.name.partition(".")[2]
    )


def _diagnose(
    optimizer: Optimizer, idle: list[Weight], used: list[Weight], is_whole: bool
) -> Diagnosis:
    layer = used[0].layer
    top = layer.ancestry[-1] if layer and is_whole else layer
    made = top.place if top else used[0].place
    is_later = top is not None and top.serial > optimizer.serial
    if (
        not is_later and any(old.layer in (None, layer) for old in idle) and not is_whole
    ):  # One parameter of an old layer was replaced.
        made, is_later = used[0].place, True
    verb = "copied" if top and top.copied else "built"
    root = layer.ancestry[-1] if layer else None
    owner = root.name if root and root.name != root.kind else "model"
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
