"""The GPU ran out of memory because the graphs of earlier batches are still alive.

## What it finds

The line that sums or stores a loss or an output with its graph, or that carries a recurrent state
from step to step under `retain_graph=True`, and the bytes of activations that this holds.

## Why it matters

Until backward runs through it, a tensor of four bytes keeps every activation of its batch.

## Example

Run with `--gpu 64KiB`.

```diff
 model, x, y, total = model.cuda(), x.cuda(), y.cuda(), 0
 for batch in range(200):
-    total += F.cross_entropy(model(x), y)  # found here
+    total += F.cross_entropy(model(x), y).item()
```

## Lookalikes

A sum of losses for one later backward call is correct. It is named only if it is what filled the
card.
"""

import ast

from stepdoctor.facts import Crash, Place
from stepdoctor.findings.units import size
from stepdoctor.rules.keeping import statements_near, words_in
from stepdoctor.rules.rule import Rule, Says
from stepdoctor.rules.shortages import CONSEQUENCES, cause_of, diagnosis, is_evaluating


class OomKeptGraphs(Rule):
    explains = CONSEQUENCES

    def on_crash(self, crash: Crash) -> Says:
        cause = cause_of(crash)
        if cause is None or cause.kind != "graphs" or not cause.holder or not cause.place:
            return
        holder, place, name = cause.holder, cause.place, cause.holder.name
        backwards = [p for p in statements_near([place, *crash.stack]) if _is_backward(p)]
        retained = next((p for p in backwards if "retain_graph=True" in p.code), None)
        is_number = holder.shape in ((), (1,))
        fix = f"keep `{'.item()' if is_number else '.detach().cpu()'}` of it instead"
        why = ""
        if retained and holder.old_graph_bytes:
            why = "`retain_graph=True` stops backward from freeing them"
            if not is_number and isinstance(place.node, ast.Assign):
                fix = f"detach `{name}` between steps"
            fix += ", and remove `retain_graph=True`"
        elif any(name in words_in(p.node) and p.scope is place.scope for p in backwards):
            why = "they wait for one backward call"
            fix = "call `backward()` on each term inside the loop: the gradients add up to the same"
        elif is_evaluating(crash, cause.shortage):
            why = "evaluation runs with gradients on, and no backward call frees them"
            fix = f"evaluate under `torch.no_grad()`, and {fix}"
        yield diagnosis(
            crash,
            cause.shortage,
            place,
            f"`{name}` keeps the graphs of earlier batches alive",
            "keeps each batch's graph",
            [f"their activations take {size(holder.graph_bytes)}", why],
            fix,
            [(retained if holder.old_graph_bytes else None, "keeps the activations")],
        )


def _is_backward(place: Place) -> bool:
    return isinstance(place.statement, ast.Expr) and "backward" in words_in(place.node)
