"""Two programs train alike, and print another result.

## What it finds

Only `stepdoctor compare` reports this. A line that both programs print in the same step has another
decimal number, though their weights are the same. In the example, A has the `+` lines and B the `-`
lines.

## Why it matters

The numbers of the two programs can't be compared, and one of them may be wrong.

## Example

```diff
 for step in range(3):
     update(F.cross_entropy(model(x), y))
 losses = F.cross_entropy(model(x), y, reduction="none").detach()
-score = sum(part.mean().item() for part in losses.split(24)) / 2  # found here
+score = losses.mean().item()
 print(f"validation loss {score:.4f}")
```

## Lookalikes

Times, speeds and sizes of memory are quiet, and so is any number that changes from run to run.
"""

from stepdoctor.rules.base import Rule


class ChangedMetric(Rule):
    pass
