"""A layer runs in training mode in one program, and in evaluation mode in the other.

## What it finds

Only `stepdoctor compare` reports this. A call of `train()` or `eval()` is missing or has moved. In
the example, A has the `+` lines and B the `-` lines.

## Why it matters

Dropout and batch norm compute something else in each mode.

## Example

```diff
 model.insert(2, nn.Dropout(0.5))
-model.eval()  # found here
 for step in range(3):
     update(F.cross_entropy(model(x), y))
```

## Lookalikes

A model with no layer that depends on the mode is quiet.
"""

from stepdoctor.rules.base import Rule


class ChangedMode(Rule):
    pass
