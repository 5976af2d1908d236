"""An argument has a device of its own to keep to: a generator, or the lengths of packed sequences.

## What it finds

The line that moved `lengths` to the GPU, or that made a generator for another device than the one
that draws from it.

## Why it matters

Moving everything to the GPU is right for all other arguments, and the same script works on a CPU.

## Example

Run with `--gpu t4`.

```diff
-lengths = torch.tensor([8, 5]).cuda()  # found here
+lengths = torch.tensor([8, 5])
 nn.utils.rnn.pack_padded_sequence(x[:2, :, None].cuda(), lengths, batch_first=True)
```

## Lookalikes

None: it speaks only after a crash.
"""

import re

from stepdoctor.analysis.syntax import statements_near
from stepdoctor.editing import (
    SetArgument,
)
from stepdoctor.facts import Crash, ops, source_of
from stepdoctor.rules.base import Diagnosis, Rule, RuleOutput
from stepdoctor.rules.device._misplaced import LOOKALIKES
from stepdoctor.rules.written import (
    callee_of,
    calls_named,
    is_inside,
)

_LENGTHS = re.compile(r"'lengths' argument should be a 1D CPU int64 tensor, but got 1D \w+:\d")
_GENERATOR = re.compile(r"Expected a '(\w+)' device type for generator but found '(\w+)'")


class HostOnlyArgument(Rule):
    explains = LOOKALIKES

    def on_crash(self, crash: Crash) -> RuleOutput:
        if _LENGTHS.search(crash.message):
            operands = crash.devices.operands if crash.devices else []
            lengths = next((v for v in operands if v.dtype == "int64" and len(v.shape) == 1), None)
            packing = crash.location if callee_of(crash.location).startswith("pack_") else None
            is_moved = lengths is not None and source_of(lengths, ops.COPIES).device == "cpu"
            yield Diagnosis(
                "error",
                lengths.location if lengths and is_moved else crash.location,
                message="the lengths of packed sequences are on the GPU, which is the wrong device",
                label="puts the lengths on the GPU" if is_moved else "needs them on the CPU",
                evidence=["torch reads them on the host, wherever the sequences are"],
                fix="leave `lengths` on the CPU, or pass `lengths.cpu()`",
                edits=[SetArgument(packing, "lengths", "$it.cpu()", 1)],
                related=[(crash.location, "fails here")],
            )
        elif clash := _GENERATOR.search(crash.message):
            simple = [p for p in statements_near(crash.stack) if not hasattr(p.statement, "body")]
            words = "Generator(", "set_default_"
            cause = next((p for word in words for p in simple if word in p.text), None)
            is_default = cause is not None and "set_default_" in cause.text
            yield Diagnosis(
                "error",
                cause or crash.location,
                message=f"a generator of the {clash[2]} device is asked for numbers on {clash[1]}",
                label="samplers now draw on the GPU" if is_default else f"a {clash[2]} generator",
                evidence=["a generator serves only the kind of device that it was made for"],
                fix=f'pass `generator=torch.Generator("{clash[1]}")`'
                + (" to the loader, or set no default device" if is_default else ""),
                edits=[
                    SetArgument(at, "device", f'"{clash[1]}"', 0)
                    for at in calls_named(cause, "Generator")
                    if is_inside(at, cause)
                ],
                related=[(crash.location, "fails here")],
            )
