"""The GPU ran out of memory in an evaluation that records a graph.

## What it finds

A forward pass of a model in evaluation mode, or in a function named for evaluation, whose saved
activations fill the card.

## Why it matters

`eval()` does not switch gradients off. Every layer's output is kept for a backward call that never
comes, where `no_grad` would free each after the next layer.

## Example

Run with `--gpu 256KiB`.

```diff
 deep = nn.Sequential(*(nn.Linear(8, 8) for _ in range(16))).cuda().eval()
-scores = deep(torch.randn(1024, 8).cuda())  # found here
+with torch.no_grad():
+    scores = deep(torch.randn(1024, 8).cuda())
```

## Lookalikes

Saliency maps and attacks need gradients in evaluation mode. Nothing is said unless memory runs out;
then a smaller batch is their cure.
"""

from stepdoctor.facts import Crash, OomState
from stepdoctor.findings.units import size
from stepdoctor.rules.base import Diagnosis, Rule
from stepdoctor.rules.memory._edits import without_gradients
from stepdoctor.rules.memory._oom import Cause, OomHandler


class OomEvaluationWithGradients(OomHandler, Rule):
    def diagnose(self, crash: Crash, oom: OomState, cause: Cause) -> Diagnosis:
        scope = cause.location.scope if cause.location else None
        decorator = f", or put `@torch.no_grad()` on `{scope.name}`" if scope else ""
        return Diagnosis(
            "error",
            cause.location,
            message="evaluation runs with gradients on",
            label="records a graph",
            evidence=[f"{size(oom.graphs)} of activations are saved for backward"],
            fix=f"run this under `with torch.no_grad():`{decorator}; `eval()` leaves gradients on",
            edits=without_gradients(cause.location),
        )
