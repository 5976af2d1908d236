"""Two programs compute another loss from the same outputs.

## What it finds

Only `stepdoctor compare` reports this. The loss has another argument, reduction, term or weight. In
the example, A has the `+` lines and B the `-` lines.

## Why it matters

The programs optimise other objectives, and their losses can't be compared.

## Example

```diff
 for step in range(3):
-    update(F.cross_entropy(model(x), y, label_smoothing=0.1))  # found here
+    update(F.cross_entropy(model(x), y))
```

## Lookalikes

A loss that is written in another way and has the same gradients is quiet.
"""

from stepdoctor.rules.base import Rule


class ChangedLoss(Rule):
    pass
