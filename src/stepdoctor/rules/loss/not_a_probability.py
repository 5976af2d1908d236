"""`binary_cross_entropy` is given numbers outside [0, 1].

## What it finds

The line that made an input or a target that is no probability: raw scores with no sigmoid, a sum of
probabilities, labels of -1 or 255.

## Why it matters

On a CPU the error names no value. On a GPU it is a device-side assert that kills the process.

## Example

```diff
-chance = model(x).sigmoid().sum(1)  # found here
+chance = model(x).sigmoid().mean(1)
 update(F.binary_cross_entropy(chance, (y > 1).float()))
```

## Lookalikes

None: torch itself refuses the call. A NaN fails the same check, and is traced to its own origin.
"""

from stepdoctor.analysis.calls import applies_parameters
from stepdoctor.analysis.wording import called, quoted, value_range, written_at
from stepdoctor.editing import Alternative, Replace, SetCallee
from stepdoctor.facts import Crash, TracedTensor, source_of
from stepdoctor.rules.base import Diagnosis, Rule, RuleOutput
from stepdoctor.rules.written import call_at, operand_at, result_at, set_operation

_TO_UNIT_RANGE: dict[object, str] = {(-1, 1): "($it + 1) / 2", (0, 255): "$it / 255"}


class NotAProbability(Rule):
    def on_crash(self, crash: Crash) -> RuleOutput:
        call = crash.call
        if call is None or call.op != "binary_cross_entropy":
            return
        for position, role in enumerate(("input", "target")):
            given = call.operand(role)
            if not given or given.min is None or given.max is None:
                continue
            if given.min >= 0 and given.max <= 1:
                continue
            source = source_of(given)
            is_raw = role == "input" and applies_parameters(source)
            if role == "target":
                fix = "scale the targets to [0, 1]"
            elif is_raw:
                fix = (
                    "these are logits: use `binary_cross_entropy_with_logits` or"
                    " `nn.BCEWithLogitsLoss`"
                )
            else:
                fix = (
                    "combine probabilities in a way that stays in range, such as a mean, a"
                    " maximum or `1 - (1 - p).prod()`"
                )
            yield Diagnosis(
                "error",
                call.location if is_raw or source.op == "unknown" else written_at(source),
                message=f"the {role} of binary_cross_entropy is not a probability between 0 and 1",
                label="expects probabilities" if is_raw else f"{called(source)} leaves the range",
                evidence=[f"{quoted(call, position, 'it')} runs {value_range(given)}"],
                fix=fix,
                related=[(call.location, "fails here"), (written_at(source), "made here")],
                edits=_edits(call, given, role, source),
            )
            return


def _edits(
    call: TracedTensor, given: TracedTensor, role: str, source: TracedTensor
) -> list[Alternative]:
    if role == "target":
        code = _TO_UNIT_RANGE.get((given.min, given.max), "")
        return [Replace(at, code) for at in (result_at(source), operand_at(call, 1)) if code]
    if applies_parameters(source):
        return [
            set_operation(call, "binary_cross_entropy_with_logits", "BCEWithLogitsLoss"),
            Replace(result_at(source), "$it.sigmoid()"),
        ]
    at, are_chances = call_at(source), (source_of(v).op == "sigmoid" for v in source.inputs)
    if source.op == "sum" and all(are_chances):
        return [Replace(at, "1 - (1 - $input).prod($rest)"), SetCallee(at, "mean")]
    return []
