"""Several processes do not make the update that one process makes.

## What it finds

Only `stepdoctor compare` reports this. The ranks train on the same rows or on more, do not average
their gradients, scale them twice, or have a layer that sees only its own share of the batch.

## Why it matters

The result depends on the number of devices, so settings that were tuned on one don't carry over.

## Example

```diff
 import os
 rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
 if ranks > 1:
     torch.distributed.init_process_group("gloo")
     model = nn.parallel.DistributedDataParallel(model)
 for step in range(3):
     loss = F.cross_entropy(model(x[rank::ranks]), y[rank::ranks])
-    update(loss / ranks)  # found here
+    update(loss)
```

## Lookalikes

Ranks that add up the same batch in another order differ by rounding only, which is a note.
"""

from stepdoctor.rules.base import Rule


class ChangedByRanks(Rule):
    pass
