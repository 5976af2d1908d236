"""Every weight behind the loss is frozen, or gradients were left switched off.

## What it finds

The cause of "element 0 of tensors does not require grad" when no value was cut from the graph:
the line that set `requires_grad` to False, or the `set_grad_enabled(False)` that was never undone.

## Why it matters

There is nothing to differentiate. The usual advice, `loss.requires_grad = True`, hides the error
and trains nothing.

## Example

```diff
-for parameter in model.parameters():
-    parameter.requires_grad = False  # found here
+for parameter in model[0].parameters():
+    parameter.requires_grad = False
 update(F.cross_entropy(model(x), y))
```

## Lookalikes

Freezing part of a model is quiet.
"""

from stepdoctor.facts import Crash, Weight
from stepdoctor.facts.lineage import ancestors, parameters_behind
from stepdoctor.rules.cuts import cuts_behind
from stepdoctor.rules.rule import Diagnosis, Rule, Says
from stepdoctor.rules.standing import frozen_near
from stepdoctor.rules.wording import count, made_at, names


class NothingToTrain(Rule):
    def on_crash(self, crash: Crash) -> Says:
        if "does not require grad" not in crash.message or not (crash.call and crash.call.inputs):
            return
        loss = crash.call.inputs[0]
        failure = (crash.place, "fails: the loss does not require grad")
        if crash.grad_disabled_at:
            yield Diagnosis(
                "error",
                crash.grad_disabled_at,
                "gradients were switched off, and are still off in training",
                "grad mode is disabled from here on",
                ["like no_grad, it records no graph, but it lasts until it is switched back"],
                "use `with torch.no_grad():` around the evaluation, or call"
                " `torch.set_grad_enabled(True)` before training",
                [failure],
            )
        elif frozen := frozen_near(loss):
            yield _frozen(frozen, crash)
        elif next(cuts_behind(loss), None) is None and not loss.tracked:
            weights = parameters_behind(loss)
            if weights:
                yield _frozen(weights, crash)
            elif not any(value.op == "unknown" for value in ancestors(loss)):
                yield Diagnosis(
                    "error",
                    made_at(loss),
                    "the loss is computed from no tensor that requires a gradient",
                    "has no graph",
                    ["no parameter, and no tensor with requires_grad=True, takes part in it"],
                    "compute it from the model's output, or make what is to be learnt an"
                    " `nn.Parameter`",
                    [failure],
                )


def _frozen(weights: list[Weight], crash: Crash) -> Diagnosis:
    # The weights nearest the loss are the likeliest to have been meant for training.
    meant = [weight for weight in weights if weight.optimized] or weights
    return Diagnosis(
        "error",
        meant[0].frozen_at or meant[0].place or crash.place,
        "every weight that the loss depends on is frozen",
        f"freezes {meant[0].name} too",
        [f"requires_grad is False for all {count(len(weights), 'parameter')}: {names(weights)}"],
        "freeze only what must stay fixed, or call"
        f" `{(meant[0].layer or meant[0]).name}.requires_grad_(True)` after",
        [(crash.place, "fails: the loss does not require grad")],
    )
