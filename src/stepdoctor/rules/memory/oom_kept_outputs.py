"""The GPU ran out of memory because results are collected on it.

## What it finds

The line that appends, caches or concatenates device tensors batch after batch, with their count
and their bytes.

## Why it matters

Memory grows with every batch, and runs out at whichever line allocates next. `detach()` frees the
graph and not the tensor, and a slice keeps the whole of what it was cut from.

## Example

Run with `--gpu 64KiB`.

```diff
 model, x, seen = model.cuda(), x.cuda(), []
 for step in range(200):
     scores = model(x)
     update(F.cross_entropy(scores, y.cuda()))
-    seen.append(scores.detach())  # found here
+    seen.append(scores.detach().cpu())
```

## Lookalikes

A list inside a forward pass, such as skip connections, is part of the batch's cost and is not
blamed.
"""

import ast

from stepdoctor.analysis.syntax import loop_around, stored_in
from stepdoctor.analysis.wording import count
from stepdoctor.editing import Alternative
from stepdoctor.facts import Crash, Location, OomState
from stepdoctor.findings.units import size
from stepdoctor.rules.base import Diagnosis, Rule
from stepdoctor.rules.memory._edits import kept_as
from stepdoctor.rules.memory._oom import (
    Cause,
    OomHandler,
)


class OomKeptOutputs(OomHandler, Rule):
    def diagnose(self, crash: Crash, oom: OomState, cause: Cause) -> Diagnosis:
        kept, where = cause.retainer, "on the GPU" if oom.is_gpu else "in the CPU's memory"
        fix = "only what you need of it, such as its `argmax` or a running sum of `.item()`"
        fix = (
            f"keep `.detach().cpu()` of each and of what it is compared with, or {fix}"
            if oom.is_gpu
            else f"keep {fix}"
        )
        edits = _on_host(cause.location) if oom.is_gpu and cause.location else []
        evidence = []
        if kept is None:
            message = f"the results that this line collects keep {size(oom.unreachable)} {where}"
            if oom.graphs:
                fix += "; if no backward follows, compute them under `torch.no_grad()`"
        else:
            message = f"`{kept.name}` keeps {size(kept.nbytes)} of results {where}, and grows"
            holds = f"it holds {count(kept.items, 'item')}; the largest tensor has"
            subject = holds if kept.kind == "collection" else "it has reached"
            evidence.append(f"{subject} shape {kept.shape}")
            if kept.visible_bytes < kept.own_bytes / 2:
                evidence.append(
                    f"they are views of {size(kept.visible_bytes)}, and each keeps the whole "
                    "tensor that it was cut from, unless you `.clone()` it"
                )
                edits.insert(0, kept_as(cause.location, ".detach().clone()"))
            if kept.graph_bytes:
                evidence.append(f"their graphs hold {size(kept.graph_bytes)} of that")
        return Diagnosis(
            "error",
            cause.location,
            message=message,
            label=f"kept {where}",
            evidence=evidence,
            fix=fix,
            related=[(kept.made_at if kept else None, "made here")],
            edits=edits,
        )


def _on_host(store: Location) -> list[Alternative]:
    """Then also what is collected beside it, such as the labels that it is compared with."""
    stores = store.nearby(lambda node: isinstance(node, ast.Expr) and bool(stored_in(node)))
    beside = (at for at in stores if loop_around(at) is loop_around(store))
    every = [change for at in beside for change in kept_as(at, ".detach().cpu()")]
    return [kept_as(store, ".detach().cpu()"), every]
