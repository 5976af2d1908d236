"""Two programs draw other random numbers under the same seed.

## What it finds

Only `stepdoctor compare` reports this. One of them makes a draw more, makes its draws in another
order, or sets another seed. In the example, A has the `+` lines and B the `-` lines.

## Why it matters

All draws from a generator share one stream. One more shifts every later initialisation, shuffle and
dropout mask.

## Example

```diff
-unused = nn.Linear(4, 4)  # found here
 for step in range(3):
     rows = torch.randperm(32)[:8]
     update(F.cross_entropy(model(x[rows]), y[rows]))
```

## Lookalikes

Both programs may be right. To compare the rest of them, seed again after the draws that differ.
"""

from stepdoctor.rules.base import Rule


class ChangedDraws(Rule):
    pass
