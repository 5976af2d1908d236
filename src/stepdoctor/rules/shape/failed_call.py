"""A torch call failed in a way that no other rule knows.

## What it finds

The failing call's tensors: the shape, dtype, device and origin of each. For a misspelt name, such
as `torch.NaN`, the name that exists.

## Why it matters

Those are the first things that anyone would ask for, and the traceback has none of them.

## Example

```diff
-model(x).gather(1, y)  # found here
+model(x).gather(1, y[:, None])
```

## Lookalikes

An exception that the script catches and trains on after is quiet, and so is one that has nothing
to do with torch.
"""

import ast

from stepdoctor.analysis.wording import describe, made_at, rerun
from stepdoctor.editing import Replace
from stepdoctor.facts import UnexplainedCrash
from stepdoctor.rules.base import Diagnosis, Rule, RuleOutput
from stepdoctor.rules.written import callee_of

_MOST_TENSORS, _LONGEST_MESSAGE = 4, 200  # More would bury the finding.
_MECHANICAL = {
    "view size is not compatible": ("view", "use `reshape`, which copies", "$input.reshape($rest)"),
    "numpy() on Tensor that requires grad": (
        "numpy",
        "call `detach()` first",
        "$input.detach().numpy()",
    ),
}
"""By the words of an error that has one repair: the failing method, the advice and the new code."""
_SURELY_TRACED = 3  # The first steps, which another run would show no better.


class FailedCall(Rule):
    def on_crash(self, unexplained: UnexplainedCrash) -> RuleOutput:
        crash = unexplained.crash
        if not crash.in_torch or crash.location is None or crash.rejection:
            return
        at, headline = crash.location, crash.message.strip().partition("\n")[0]
        if crash.meant_name:
            is_attribute = isinstance(at.node, ast.Attribute)
            yield Diagnosis(
                "error",
                crash.location,
                message=headline,
                label="no such name",
                evidence=[f"`{crash.meant_name}` exists"],
                fix=f"write `{crash.meant_name}`",
                edits=[Replace(at, f"$receiver.{crash.meant_name}")] if is_attribute else [],
            )
            return
        call, usual = crash.call, crash.usual
        tensors = dict(enumerate(call.inputs[:_MOST_TENSORS] if call else (), 1))
        evidence = [f"tensor {index}: {describe(value)}" for index, value in tensors.items()]
        shapes = [value.shape for value in usual.inputs[:_MOST_TENSORS]] if usual else []
        if usual and shapes != [value.shape for value in tensors.values()]:
            listed = ", ".join(map(str, shapes))
            evidence.append(f"in step {usual.step} the same call worked, on shapes {listed}")
        fix = "check each tensor at the line where it was made"
        if not tensors:
            fix = "check this call's arguments"
        is_unsure = any(value.is_stale for value in tensors.values()) or (call and not tensors)
        if is_unsure and crash.step >= _SURELY_TRACED:
            fix += f". For all their shapes at the failure, use {rerun(crash.step)}"
        edits = []
        for words, (method, advice, code) in _MECHANICAL.items():
            if words in crash.message and callee_of(at) == method:
                fix, edits = advice, [Replace(at, code)]
        yield Diagnosis(
            "error",
            crash.location,
            message=f"{crash.kind}: {headline[:_LONGEST_MESSAGE]}",
            label=f"{call.op} fails here" if call else "fails here",
            evidence=evidence,
            fix=fix,
            edits=edits,
            related=[(made_at(v), f"tensor {n}, of shape {v.shape}") for n, v in tensors.items()],
        )
