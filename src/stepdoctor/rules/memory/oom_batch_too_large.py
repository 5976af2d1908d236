"""The GPU ran out of memory on the activations of a single batch.

## What it finds

An out-of-memory error with nothing kept from earlier batches, at the line that sets the batch's
size. The fix is written in the script's own names.

## Why it matters

Halving the batch changes the training. `stepdoctor.SplitBackward` runs it in pieces that fit, and
gives the whole batch's gradient.

## Example

Run with `--gpu 256KiB`.

```diff
 data = TensorDataset(torch.randn(2048, 8), torch.randint(4, (2048,)))
 model.cuda()
-for x, y in DataLoader(data, batch_size=2048):  # found here
+for x, y in DataLoader(data, batch_size=256):
     x, y = x.cuda(), y.cuda()
     loss = F.cross_entropy(model(x), y)
     update(loss)
```

## Lookalikes

None: it speaks only after a crash, and only when no other cause holds the memory.
"""

import ast
import re

from stepdoctor.analysis.syntax import assigned_by, statements_near
from stepdoctor.editing import Alternative, SetArgument
from stepdoctor.facts import Crash, Location, OomState
from stepdoctor.findings.units import size
from stepdoctor.rules.base import Diagnosis, Rule
from stepdoctor.rules.memory._oom import (
    REFUSED_SPLIT,
    SETTLED_STEP,
    Cause,
    OomHandler,
    is_evaluating,
    too_large,
)
from stepdoctor.rules.memory._split_advice import split_backward_for

_BATCH_SIZE = re.compile(r"batch|^(bs|bsz|b)$", re.IGNORECASE)
_SMALLER = 4, 32  # An evaluation gives the same result in any size, so few tries are enough.


class OomBatchTooLarge(OomHandler, Rule):
    def diagnose(self, crash: Crash, oom: OomState, cause: Cause) -> Diagnosis:
        location, rows = _size_set_at(crash, oom)
        edits: list[Alternative] = []
        if is_evaluating(crash, oom):
            fix = "evaluate in smaller batches, under `torch.no_grad()`"
            if (loader := crash.loader) and "train" not in loader.assigned_name(""):
                sizes = (max(1, (rows or 0) // part) for part in _SMALLER)
                edits += [SetArgument(loader.location, "batch_size", str(n), 1) for n in sizes]
        elif crash.kind == REFUSED_SPLIT:
            fix = "lower the batch size, or change what the error names, so that the step splits"
        elif "SplitBackward" in crash.message:
            fix = "shorten or shrink each sample, use `torch.autocast`, or checkpoint activations"
        else:
            advice, edit = split_backward_for(crash, oom)
            edits.append(edit)
            fix = f"lower the batch size, or keep its gradient and run it in pieces: {advice}"
        taken = size(oom.used - oom.model_bytes)
        fitted = "earlier steps fitted, so this batch may be larger or longer than theirs"
        return Diagnosis(
            "error",
            location or oom.forward_at,
            message=f"a batch{f' of {rows:,} rows' if rows else ''} {too_large(oom)}",
            label="sets the batch size" if location else "runs the whole batch at once",
            evidence=[
                f"the batch and its activations had reached {taken} in the {oom.phase} phase",
                fitted if crash.step >= SETTLED_STEP else "",
            ],
            fix=fix,
            related=[(oom.forward_at, "the forward pass")],
            edits=edits,
        )


def _size_set_at(crash: Crash, oom: OomState) -> tuple[Location | None, int | None]:
    loader, rows = crash.loader, oom.rows
    is_loaders = loader is not None and (rows or 0) <= (loader.batch_size or 0)
    if loader and (built := loader.location) and (is_loaders or not is_evaluating(crash, oom)):
        given = [k.value for k in getattr(built.node, "keywords", ()) if k.arg == "batch_size"]
        constant = built.definition(ast.unparse(given[0])) if given else None
        return constant or built, loader.batch_size or rows
    for location in statements_near(crash.stack):
        if isinstance(location.node, ast.Assign):
            values = getattr(location.node.value, "elts", [location.node.value])
            for name, value in zip(assigned_by(location.node), values, strict=False):
                number = value.value if isinstance(value, ast.Constant) else None
                is_named = _BATCH_SIZE.search(ast.unparse(name))
                if is_named and type(number) is int and rows in (None, number):
                    return location.of(value), number
    return None, rows
