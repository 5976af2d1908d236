"""A random draw has no fixed seed, so two runs of one command differ.

## What it finds

Only `stepdoctor compare` reports this. The draw comes from a global generator that is not seeded,
or not yet, or from a generator that takes its seed from the operating system.

## Why it matters

No result can be repeated, and the effect of a change can't be told from chance.

## Example

```diff
 import numpy as np
-generator = np.random.default_rng()  # found here
+generator = np.random.default_rng(0)
 for step in range(3):
     rows = generator.permutation(32)[:8]
     update(F.cross_entropy(model(x[rows]), y[rows]))
```

## Lookalikes

A draw that changes no result, such as one for a run's name, is quiet.
"""

from stepdoctor.rules.base import Rule


class UnseededDraw(Rule):
    pass
