"""Two programs give the model other data.

## What it finds

Only `stepdoctor compare` reports this. The batches have other rows, another order or another
preparation. In the example, A has the `+` lines and B the `-` lines.

## Why it matters

Every later number differs, so the change is easily blamed on the model.

## Example

```diff
-inputs = (x - x.mean()) / x.std()  # found here
+inputs = (x - x.mean(0)) / x.std(0)
 for step in range(3):
     update(F.cross_entropy(model(inputs), y))
```

## Lookalikes

A change that is meant is reported too: the command says where the runs part, and not which one is
right.
"""

from stepdoctor.rules.base import Rule


class ChangedData(Rule):
    pass
