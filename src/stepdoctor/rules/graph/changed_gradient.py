"""Two programs get other gradients from the same loss.

## What it finds

Only `stepdoctor compare` reports this. One of them detaches a value, or has another custom
`backward` or hook. In the example, A has the `+` lines and B the `-` lines.

## Why it matters

The first losses are equal, so a quick check passes, and the programs still learn something else.

## Example

```diff
 for step in range(3):
     logits = model(x)
-    penalty = logits.detach().square().mean()  # found here
+    penalty = logits.square().mean()
     update(F.cross_entropy(logits, y) + penalty)
```

## Lookalikes

A value that is detached only to be logged is quiet.
"""

from stepdoctor.rules.base import Rule


class ChangedGradient(Rule):
    pass
