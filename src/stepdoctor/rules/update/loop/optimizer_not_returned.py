"""An optimizer is built, and the framework never gets it and trains without one.

## What it finds

A `configure_optimizers` that builds an optimizer and returns nothing.

## Why it matters

The framework steps an empty optimizer in its place. The run ends with the weights that it began
with.

## Example

```diff
 import lightning as L
 class Task(L.LightningModule):
     def training_step(self, batch):
         return F.cross_entropy(self.net(x), y)
     def configure_optimizers(self):
-        adam = torch.optim.Adam(self.parameters())  # found here
+        return torch.optim.Adam(self.parameters())
 task = Task()
 task.net = copy.deepcopy(model)
 L.Trainer(max_epochs=1, barebones=True, accelerator="cpu").fit(task, range(8))
```

## Lookalikes

A module that builds no optimizer is quiet, and so is one that steps its own.
"""

from stepdoctor.analysis.wording import count
from stepdoctor.editing import Code, Insert, function, part
from stepdoctor.facts import RunSummary, TracedBackward
from stepdoctor.rules.base import Diagnosis, Rule, RuleOutput


class OptimizerNotReturned(Rule):
    explains = ("missing-step", "missing-zero-grad", "update-too-small", "schedule-mismatch")
    _backward: TracedBackward | None = None

    def on_backward(self, backward: TracedBackward) -> None:
        self._backward = backward

    def on_summary(self, summary: RunSummary) -> RuleOutput:
        stepping = [each for each in summary.optimizers if each.steps]
        reached = set(self._backward.reached if self._backward else ())
        if not stepping or any(each.parameters for each in stepping):
            return
        for optimizer in summary.optimizers:
            held = optimizer.parameters
            if not reached.isdisjoint(held) and not any(p.moved for p in held):
                yield Diagnosis(
                    "error",
                    optimizer.location,
                    message=f"`{optimizer.name}` is never handed over, so nothing is trained",
                    label="built, and not returned",
                    evidence=[f"an empty optimizer made {count(stepping[0].steps, 'update')}"],
                    fix=f"return `{optimizer.name}` from the function that builds it",
                    step=0,
                    subjects=held,
                    edits=[
                        Insert(
                            Code("return $optimizer", optimizer=part(optimizer.location, "target")),
                            last_in=function(optimizer.location),
                        )
                    ],
                )
                return
