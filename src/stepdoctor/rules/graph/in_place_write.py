"""A tensor that backward needs was overwritten in place.

## What it finds

The write behind "one of the variables needed for gradient computation has been modified by an
inplace operation": `+=`, a subscript assignment, `copy_`, `inplace=True`, or an optimizer's step
between a forward pass and its backward.

## Why it matters

The error is raised at `backward`, far from the write, and names neither line.

## Example

```diff
 hidden = model[1](model[0](x))
-hidden += 1  # found here
+hidden = hidden + 1
 update(F.cross_entropy(model[2](hidden), y))
```

## Lookalikes

In-place writes to tensors that backward does not need are legal, and quiet. Writes through `.data`
and by fused optimizers raise no error in torch, and are not found.
"""

import re

from stepdoctor.facts import Crash, Step, Value
from stepdoctor.facts.lineage import within_step
from stepdoctor.rules.rule import Diagnosis, Rule, Says
from stepdoctor.rules.terms import applies_weights
from stepdoctor.rules.wording import called, is_layers_own, rerun, written_at


class InPlaceWrite(Rule):
    def on_crash(self, crash: Crash) -> Says:
        if "modified by an inplace operation" not in crash.message:
            return
        saver, write = crash.blocked, crash.write
        versions = re.search(r"is at version (\d+); expected version (\d+)", crash.message)
        needs = f"the backward of {called(saver)}" if saver else "backward"
        evidence = [
            f"{needs} needs it as it was at version {versions[2]}, and it is at version"
            f" {versions[1]}"
            if versions
            else ""
        ]
        related = [
            (saver.place if saver else None, "saved it for backward"),
            (crash.place, "fails here"),
        ]
        if isinstance(write, Step):
            yield _stepped(write, crash, evidence)
        elif isinstance(write, Value):
            yield Diagnosis(
                "error",
                written_at(write),
                "this in-place write changes a tensor that backward still needs",
                f"{write.op}_ overwrites a tensor of shape {write.shape}",
                evidence,
                _repair(write),
                related,
            )
        else:
            yield Diagnosis(
                "error",
                saver.place if saver else crash.place,
                "a tensor that this call saved for backward was overwritten in place",
                "its input or result is changed later",
                [*evidence, "the write happened outside the traced steps"],
                "use the out-of-place form of the write. To have it named, use"
                f" {rerun(crash.step)}",
                related,
            )


def _stepped(step: Step, crash: Crash, evidence: list[str]) -> Diagnosis:
    saver, previous = crash.blocked, crash.previous_backward
    update = f"{step.optimizer.name}.step()"
    loss = crash.call.inputs[0] if crash.call and crash.call.inputs else None
    # With no new forward pass, it is one pass that serves several updates.
    has_new_pass = loss is None or any(map(applies_weights, within_step(loss)))
    is_carried = previous is not None and previous.place == crash.place and has_new_pass
    if saver and is_carried and saver.step < crash.step:
        return Diagnosis(
            "error",
            saver.place,
            "a graph from an earlier step is used again, after its weights were updated in place",
            f"computed in step {saver.step}, and still part of the loss",
            evidence,
            "detach what is carried from step to step, or recompute it; then drop"
            " `retain_graph=True`",
            [(step.place, f"{update} changes the weights in place"), (crash.place, "fails here")],
        )
    return Diagnosis(
        "error",
        step.place,
        f"{update} changes weights in place that a later backward call still needs",
        "updates the weights",
        evidence,
        f"compute the second loss after {update}, or call both backward passes before either step",
        [
            (saver.place if saver else None, "used the old weights"),
            (crash.place, "needs them here"),
        ],
    )


def _repair(write: Value) -> str:
    if is_layers_own(write) or write.kwargs.get("inplace"):
        return "pass `inplace=False`"
    symbol = {"add": "+", "sub": "-", "mul": "*", "div": "/"}.get(write.op)
    if (
        symbol
        and write.place
        and (name := write.place.target())
        and f"{symbol}=" in write.place.text
    ):
        return f"write `{name} = {name} {symbol} ...`, which makes a new tensor"
    return (
        "write to a `.clone()`, use the out-of-place form, or move the write to after `backward()`"
    )
