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

from stepdoctor.facts import Crash
from stepdoctor.facts.lineage import COPIES, source_of
from stepdoctor.rules.keeping import statements_near
from stepdoctor.rules.rule import Diagnosis, Rule, Says
from stepdoctor.rules.strays import LOOKALIKES

_LENGTHS = re.compile(r"'lengths' argument should be a 1D CPU int64 tensor, but got 1D cuda")
_GENERATOR = re.compile(r"Expected a '(\w+)' device type for generator but found '(\w+)'")


class HostOnlyArgument(Rule):
    explains = LOOKALIKES

    def on_crash(self, crash: Crash) -> Says:
        if _LENGTHS.search(crash.message):
            operands = crash.devices.operands if crash.devices else []
            lengths = next((v for v in operands if v.dtype == "int64" and len(v.shape) == 1), None)
            is_moved = lengths is not None and source_of(lengths, COPIES).device == "cpu"
            yield Diagnosis(
                "error",
                lengths.place if lengths and is_moved else crash.place,
                "the lengths of packed sequences are on the GPU device, and must be on the CPU",
                "puts the lengths on the GPU" if is_moved else "needs them on the CPU",
                ["torch reads them on the host, wherever the sequences are"],
                "leave `lengths` on the CPU, or pass `lengths.cpu()`",
                [(crash.place, "fails here")],
            )
        elif clash := _GENERATOR.search(crash.message):
            simple = [p for p in statements_near(crash.stack) if not hasattr(p.statement, "body")]
            causes = (
                p for word in ("Generator(", "set_default_") for p in simple if word in p.text
            )
            cause = next(causes, None)
            is_default = cause is not None and "set_default_" in cause.text
            yield Diagnosis(
                "error",
                cause or crash.place,
                f"a generator of the {clash[2]} device is asked for numbers on {clash[1]}",
                "samplers now draw on the GPU" if is_default else f"a {clash[2]} generator",
                ["a generator serves only the kind of device that it was made for"],
                f'pass `generator=torch.Generator("{clash[1]}")`'
                + " to the loader, or set no default device" * is_default,
                [(crash.place, "fails here")],
            )
