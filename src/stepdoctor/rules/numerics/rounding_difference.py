"""Two runs differ by rounding only.

## What it finds

Only `stepdoctor compare` reports this. It is a note, and the exit status is 0. It names the first
operation whose bits differ. In the example, A has the `+` lines and B the `-` lines.

## Why it matters

Training can amplify rounding until the printed numbers differ, although the programs compute the
same.

## Example

```diff
 for step in range(3):
     logits = model(x)
-    update((logits.logsumexp(1) - logits[range(32), y]).mean())  # found here
+    update(F.cross_entropy(logits, y))
```

## Lookalikes

A changed number with a tiny effect, such as a layer's `eps`, is a real change and gets a warning.
"""

from stepdoctor.rules.base import Rule


class RoundingDifference(Rule):
    pass
