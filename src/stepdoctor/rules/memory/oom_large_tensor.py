"""The GPU ran out of memory because one tensor takes half of it or more.

## What it finds

The line of the script's own that makes it: a broadcast of all pairs, or a whole data set moved to
the card.

## Why it matters

Such a tensor is rarely needed all at once.

## Example

Run with `--gpu 256KiB`.

```diff
 points = torch.randn(128, 8).cuda()
-distances = (points[:, None] - points[None]).norm(dim=-1)  # found here
+distances = torch.cdist(points, points)
```

## Lookalikes

A layer's output grows with the batch, and is put down to the batch's size.
"""

from stepdoctor.facts import Crash, OomState
from stepdoctor.findings.units import size
from stepdoctor.rules.base import Diagnosis, Rule
from stepdoctor.rules.memory._edits import with_cdist
from stepdoctor.rules.memory._oom import Cause, OomHandler


class OomLargeTensor(OomHandler, Rule):
    def diagnose(self, crash: Crash, oom: OomState, cause: Cause) -> Diagnosis:
        retainer, call = cause.retainer, crash.call
        if retainer:
            message = f"`{retainer.name}` alone takes {size(retainer.own_bytes)}"
            evidence = f"it has shape {retainer.shape}"
        else:
            message = f"this line makes one tensor of {size(oom.asked)}"
            shapes = " and ".join(str(value.shape) for value in call.inputs[:3]) if call else ""
            evidence = f"{call.op} is given {shapes}" if call and shapes else ""
        fix = (
            "compute it in chunks or for a smaller batch, or use a form that does not broadcast "
            "all pairs, such as `torch.cdist` or a matrix product"
        )
        if retainer or (call and call.op in ("to", "cuda")):
            where = "on the CPU, and move" if oom.is_gpu else "on disk, and load"
            fix = f"keep it {where} one batch at a time"
        return Diagnosis(
            "error",
            cause.location,
            message=message,
            label="made here",
            evidence=[evidence],
            fix=fix,
            edits=[with_cdist(cause.location)],
        )
