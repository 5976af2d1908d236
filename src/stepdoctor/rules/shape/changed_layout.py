"""Two programs arrange the same numbers in another order.

## What it finds

Only `stepdoctor compare` reports this. A `view`, `reshape` or `transpose` differs, and the
operation after it is the same. In the example, A has the `+` lines and B the `-` lines.

## Why it matters

A reshape in place of a transpose keeps the shape and mixes the axes, so nothing fails.

## Example

```diff
 mix = torch.randn(4, 4)
 for step in range(3):
     hidden = model[0](x).view(32, 4, 4)
-    hidden = hidden.reshape(32, 4, 4).permute(0, 2, 1)  # found here
+    hidden = hidden.permute(1, 0, 2).reshape(32, 4, 4)
     update(F.cross_entropy(model[2]((hidden @ mix).flatten(1)), y))
```

## Lookalikes

Another layout that a later operation undoes is quiet.
"""

from stepdoctor.rules.base import Rule


class ChangedLayout(Rule):
    pass
