"""The loss's memory grows faster than its input.

## What it finds

In `stepdoctor.check_loss`: peak memory that more than triples when the rows double, and the line
that allocates most. Usually that line subtracts every row from every other.

## Why it matters

The loss fits in a test, and runs out of memory on a real batch or point cloud.

## Example

```diff
 def nearest(points, cloud):
-    gaps = (points[:, None] - cloud[None]).square().sum(2)  # found here
-    return gaps.amin(1).mean()
+    return stepdoctor.losses.nearest_neighbor_loss(points, cloud, squared=True)

 import stepdoctor
 report = stepdoctor.check_loss(nearest, x[:16], x[16:])
```

## Lookalikes

One number for each pair, as in a contrastive loss or `torch.cdist`, is often affordable, and gets a
note. A whole row for each pair, or a number for each triple, gets a warning. Inside a library's
loss, which is written that way on purpose, these are notes too.
"""

import math

from stepdoctor.facts import Audit
from stepdoctor.findings.units import size
from stepdoctor.rules.base import Diagnosis, Rule, RuleOutput
from stepdoctor.rules.memory._edits import with_cdist

_CUBIC = 2.6
"""A measured power falls short of the true one, as the smaller terms still count."""
_EXTRAPOLATION = 16
"""From the rows that were measured to those of a real batch."""


class PairwiseMemory(Rule):
    def on_audit(self, audit: Audit) -> RuleOutput:
        growth = audit.growth
        if growth is None:
            return
        (fewer, rows), (smaller, peak), shape = growth.rows, growth.peaks, growth.shape
        is_cubic = growth.power > _CUBIC or shape.count(rows) > 2
        width = math.prod(growth.row_shape)
        has_rows = shape.count(rows) == 2 and width > 1 and _after_pairs(shape, rows) == width
        later = peak * _EXTRAPOLATION ** (3 if is_cubic else 2)
        rate = "cubically" if is_cubic else "quadratically"
        fix = (
            "find each row's partner in blocks under `no_grad`, and compute only those pairs, as"
            " `stepdoctor.losses.chamfer_loss` and `batch_hard_triplet_loss` do"
        )
        if has_rows:
            fix = f"get distances from `torch.cdist`, not by broadcasting; or {fix}"
        yield Diagnosis(
            "warning" if (is_cubic or has_rows) and not growth.by_library else "note",
            growth.location,
            message=f"memory grows {rate} with the number of rows",
            label=f"makes a tensor of shape {shape}" if shape.count(rows) > 1 else "allocates most",
            evidence=[
                f"the peak is {size(smaller)} for {fewer:,} rows and {size(peak)} for {rows:,};"
                f" at that rate, {rows * _EXTRAPOLATION:,} need {size(later)}"
            ],
            fix=fix,
            edits=[with_cdist(growth.location)],
        )


def _after_pairs(shape: tuple[int, ...], rows: int) -> int:
    """How many numbers there are for each pair."""
    return math.prod(shape[len(shape) - shape[::-1].index(rows) :])
