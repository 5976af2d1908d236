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

from stepdoctor.facts import Crash
from stepdoctor.findings.units import size
from stepdoctor.rules.rule import Rule, Says
from stepdoctor.rules.shortages import CONSEQUENCES, cause_of, diagnosis
from stepdoctor.rules.wording import count


class OomKeptOutputs(Rule):
    explains = CONSEQUENCES

    def on_crash(self, crash: Crash) -> Says:
        cause = cause_of(crash)
        if cause is None or cause.kind != "outputs":
            return
        holder, shortage = cause.holder, cause.shortage
        fix = (
            "keep `.detach().cpu()` of each, or only what you need of it, such as its `argmax` or "
            "a running sum of `.item()`"
        )
        if holder is None:
            message = (
                f"the results that this line collects keep {size(shortage.unreachable)} on the GPU"
            )
            evidence = []
            fix += "; if no backward follows, compute them under `torch.no_grad()`" * bool(
                shortage.graphs
            )
        else:
            message = (
                f"`{holder.name}` keeps {size(holder.nbytes)} of results on the GPU, and grows"
            )
            is_views = holder.visible_bytes < holder.own_bytes / 2
            evidence = [
                f"it holds {count(holder.items, 'item')}; the largest tensor has shape "
                f"{holder.shape}"
                if holder.kind == "collection"
                else f"it has reached shape {holder.shape}",
                f"they are views of {size(holder.visible_bytes)}, and each keeps the whole tensor "
                "that it was cut from, unless you `.clone()` it" * is_views,
                f"their graphs hold {size(holder.graph_bytes)} of that" * bool(holder.graph_bytes),
            ]
        made = [(holder.made_at if holder else None, "made here")]
        yield diagnosis(
            crash, shortage, cause.place, message, "kept on the GPU", evidence, fix, made
        )
