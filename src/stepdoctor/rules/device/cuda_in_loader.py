"""A data set holds or makes GPU tensors, and its loader pins memory or has workers.

## What it finds

The loader that asks for it, or the line of the data set that uses the GPU in a worker.

## Why it matters

Only CPU tensors can be pinned, and a forked worker can't use CUDA. The errors speak of neither the
loader nor the data set.

## Example

Run with `--gpu t4`.

```diff
 data = TensorDataset(x.cuda(), y.cuda())
-loader = DataLoader(data, batch_size=8, pin_memory=True)  # found here
+loader = DataLoader(data, batch_size=8)
 next(iter(loader))
```

## Lookalikes

A small data set may live on the GPU, under a loader with no workers and no pinning.
"""

import re

from stepdoctor.analysis.syntax import statements_near
from stepdoctor.editing import (
    RemoveArgument,
    part,
)
from stepdoctor.facts import Crash, Location
from stepdoctor.rules.base import Diagnosis, Rule, RuleOutput
from stepdoctor.rules.written import (
    calls_named,
)

_PINNED = re.compile(r"cannot pin 'torch\.cuda")
_FORKED = re.compile(r"(?s)DataLoader worker.*(re-initialize CUDA|CUDA error: initialization)")
_MOVES = re.compile(r"\.cuda\(|\.to\(|device=")


class CudaInLoader(Rule):
    def on_crash(self, crash: Crash) -> RuleOutput:
        is_forked = bool(_FORKED.search(crash.message))
        if not is_forked and not _PINNED.search(crash.message):
            return
        option = "num_workers" if is_forked else "pin_memory"
        statements = [p for p in statements_near(crash.stack) if not hasattr(p.statement, "body")]
        loader = next((p for p in statements if f"{option}=" in "".join(p.statement_lines())), None)
        move = next(filter(_moves_a_sample, statements), None)
        why = "a forked worker can't use CUDA" if is_forked else "only CPU tensors can be pinned"
        loaders = [at for at in calls_named(loader, "DataLoader") if part(at, option)]
        yield Diagnosis(
            "error",
            move or loader or crash.location,
            message=f"the data set's tensors are on the GPU, and its loader has `{option}` set",
            label="puts a sample on the GPU" if move else f"`{option}` needs CPU tensors",
            evidence=[why],
            fix="keep the data set on the CPU and move each batch in the training loop, or remove "
            f"`{option}`",
            related=[(loader, "the loader"), (crash.location, "fails here")],
            edits=[[RemoveArgument(at, option) for at in loaders]],
        )


def _moves_a_sample(location: Location) -> bool:
    function = location.scope.name if location.scope else ""
    is_loaders = function in ("__getitem__", "__iter__") or "collate" in function
    return is_loaders and _MOVES.search(location.text) is not None
