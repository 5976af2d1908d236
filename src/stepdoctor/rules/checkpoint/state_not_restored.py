"""A resumed run does not go on as the unbroken run does.

## What it finds

Only `stepdoctor compare` reports this. The checkpoint or its load lacks a state: of the weights,
the buffers, the optimizer, the scheduler, the scaler, a generator, the position in the data, or a
variable such as the epoch.

## Why it matters

The result depends on when the job was interrupted, and a lost schedule or optimizer state can undo
much training.

## Example

```diff
 import sys
 first = 0
 if "--resume" in sys.argv:
-    state = torch.load("last.pt")  # found here
+    state = torch.load("last.pt")
+    optimizer.load_state_dict(state["optimizer"])
     model.load_state_dict(state["model"])
     first = 3
 for step in range(first, 6):
     update(F.cross_entropy(model(x), y))
     if step == 2:
         torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt")
```

## Lookalikes

A state that is lost and changes no result, such as a running total for a log, is quiet.
"""

from stepdoctor.rules.base import Rule


class StateNotRestored(Rule):
    pass
