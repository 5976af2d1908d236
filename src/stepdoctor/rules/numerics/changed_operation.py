"""An operation in the model differs between two programs.

## What it finds

Only `stepdoctor compare` reports this. It has another argument or default, is another function, or
is missing from one of them. In the example, A has the `+` lines and B the `-` lines.

## Why it matters

A rewrite that was meant to keep the results has changed the model.

## Example

```diff
-model[1] = nn.GELU(approximate="tanh")  # found here
+model[1] = nn.GELU()
 for step in range(3):
     update(F.cross_entropy(model(x), y))
```

## Lookalikes

Other operations that come to the same values, up to rounding, are quiet.
"""

from stepdoctor.rules.base import Rule


class ChangedOperation(Rule):
    pass
