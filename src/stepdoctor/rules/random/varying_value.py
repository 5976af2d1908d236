"""A value that no seed fixes decides a result, so two runs of one command differ.

## What it finds

Only `stepdoctor compare` reports this. The value is the order of a set, a string's `hash()`, the
time, a process's id, the order of a listing or of threads, or uninitialised memory.

## Why it matters

Every generator may be seeded, and still no result can be repeated.

## Example

```diff
 import time
-seed = time.time_ns()  # found here
+seed = 0
 torch.manual_seed(seed)
 for step in range(3):
     update(F.cross_entropy(model(x + torch.randn_like(x)), y))
```

## Lookalikes

A set that is sorted before its use is quiet, and so is a time that is only logged.
"""

from stepdoctor.rules.base import Rule


class VaryingValue(Rule):
    pass
