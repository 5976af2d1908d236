"""A parameter was cast, moved or scaled, and the module kept only the result.

## What it finds

`nn.Parameter(...).to(...)`, `.cuda()`, `.float()` or `* 0.01` at set-up, where the result is used
in step after step and the parameter behind it is in no optimizer. Also the crash
"can't optimize a non-leaf Tensor".

## Why it matters

The result is an ordinary tensor. The module does not register it, so it is never trained or saved.

## Example

```diff
-model.shift = nn.Parameter(torch.zeros(4, dtype=torch.float64)).float()  # found here
+model.shift = nn.Parameter(torch.zeros(4, dtype=torch.float64).float())
 optimizer = torch.optim.Adam(model.parameters())
 for step in range(10):
     update(F.cross_entropy(model(x) + model.shift, y))
```

## Lookalikes

Casting a registered parameter inside `forward` is quiet.
"""

from stepdoctor.facts import Backward, Crash, Review, Value
from stepdoctor.facts.lineage import graph_of
from stepdoctor.rules.rule import Diagnosis, Rule, Says


class ParameterLost(Rule):
    explains = ("not-in-optimizer", "backward-twice")

    def __init__(self) -> None:
        self._results: dict[Value, int] = {}

    def on_gradients(self, backward: Backward) -> None:
        if backward.root is not None:
            for value in graph_of(backward.root):
                if value.step < backward.step and _is_made_of_lost_parameter(value):
                    self._results[value] = backward.step

    def on_review(self, review: Review) -> Says:
        if any(optimizer.steps for optimizer in review.optimizers):
            for value in filter(_is_made_of_lost_parameter, self._results):
                yield _diagnose(
                    value, "it gets a gradient in every step, is in no optimizer and never changed"
                )

    def on_crash(self, crash: Crash) -> Says:
        if "non-leaf Tensor" in crash.message and crash.call:
            for value in crash.call.inputs:
                if value.tracked and not value.weight:
                    yield _diagnose(value, "an optimizer can only update leaf tensors")
                    return
        elif (
            crash.blocked
            and "second time" in crash.message
            and _is_made_of_lost_parameter(crash.blocked)
        ):
            yield _diagnose(crash.blocked, "its graph was freed by the first backward call")


def _is_made_of_lost_parameter(value: Value) -> bool:
    weights = [source.weight for source in value.inputs if source.tracked]
    if len(weights) != 1 or weights[0] is None or value.weight or value.callers:
        return False
    weight = weights[0]
    return weight.is_parameter and not (weight.optimized or weight.moved or weight.layer)


def _diagnose(value: Value, evidence: str) -> Diagnosis:
    name = (value.place and value.place.target()) or "the result"
    return Diagnosis(
        "error",
        value.place,
        f"`{name}` is not a parameter, but the result of `{value.op}` on one",
        "not a leaf, so not registered",
        [evidence],
        f"apply `{value.op}` first and wrap last: `nn.Parameter(tensor.to(...))`",
        step=0,
    )
