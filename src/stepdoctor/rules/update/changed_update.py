"""Two programs update the weights in another way.

## What it finds

Only `stepdoctor compare` reports this. They differ in the optimizer, its settings or parameters,
the schedule, clipping, the clearing of gradients, or the scale of accumulated ones. In the example,
A has the `+` lines and B the `-` lines.

## Why it matters

Such a change often comes with another default, and shows only slowly in the loss.

## Example

```diff
-optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)  # found here
+optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
 for step in range(3):
     update(F.cross_entropy(model(x), y))
```

## Lookalikes

Other settings that give the same weights, such as a doubled loss at half the rate, are quiet.
"""

from stepdoctor.rules.base import Rule


class ChangedUpdate(Rule):
    pass
