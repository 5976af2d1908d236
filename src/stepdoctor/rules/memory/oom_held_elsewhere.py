"""The GPU ran out of memory, and much of it is not this script's.

## What it finds

An out-of-memory error where a fifth of the card or more is held outside torch's allocator, and the
model would fit on the whole card. That includes an error of the driver, cuBLAS or cuDNN while this
process holds little.

## Why it matters

A smaller model or batch is the wrong cure. The memory usually belongs to another job, to an earlier
run that has not ended, or to an idle notebook.

## Example

Run with `--gpu t4`. The first line stands for a driver that has no room for one more process.

```diff
-raise RuntimeError("CUDA error: out of memory")  # found here
+model.cuda()
```

## Lookalikes

Memory that torch has cached for this process is not counted. A collection that has grown to a
quarter of what others hold is reported instead.
"""

from stepdoctor.facts import Crash, OomState
from stepdoctor.findings.units import size
from stepdoctor.rules.base import Diagnosis, Rule
from stepdoctor.rules.memory._oom import Cause, OomHandler, process_lister


class OomHeldElsewhere(OomHandler, Rule):
    def diagnose(self, crash: Crash, oom: OomState, cause: Cause) -> Diagnosis:
        message = f"{size(oom.elsewhere)} of the GPU is held outside this script's tensors"
        evidence = "that is other processes' memory, the device's context, and other libraries'"
        if not oom.asked:
            message = "the GPU has no room, though this script holds little of it"
            evidence = "the error gives no sizes: it comes from the driver or a library"
        return Diagnosis(
            "error",
            crash.location,
            message=message,
            label="finds too little free memory",
            evidence=[evidence],
            fix=f"look for other processes with {process_lister(oom)}, such as an earlier run or"
            " a notebook; end them, or choose a free device. TensorFlow and JAX take most of a"
            " GPU at their first use, also inside this process",
            no_edit="the memory is held outside this script's tensors",
        )
