"""A batch holds NaN or infinity before the model has touched it.

## What it finds

A bad number that entered with the inputs or the targets, with the rows that hold it. Where the
data are prepared with torch, it names the operation that made the number; else the line that
delivered it.

## Why it matters

One bad sample in thousands turns every weight into NaN, at a step that depends on the shuffle.

## Example

```diff
 x[20] = 1.0
 for step in range(8):
     rows = x[4 * step : 4 * step + 4]
-    rows = (rows - rows.mean(1, keepdim=True)) / rows.std(1, keepdim=True)  # found here
+    rows = F.layer_norm(rows, (8,))
     update(F.cross_entropy(model(rows), y[:4]))
```

## Lookalikes

NaN that marks missing values is quiet when it is masked out before any arithmetic. A batch that the
script checks and skips gets a note at most.
"""

from stepdoctor.analysis.wording import defined_at, location_of, rerun
from stepdoctor.facts import NonFinite, TracedTensor, ancestors, ops, source_of
from stepdoctor.findings.selection import EVERYTHING_LATER
from stepdoctor.rules.base import Diagnosis, Rule, RuleOutput
from stepdoctor.rules.numerics._causes import CAUSES, affected_by, consequence, severity_of
from stepdoctor.rules.numerics._guards import safe_division

_GIVES = {
    **dict.fromkeys(("div", "rdiv"), ("NaN", "inf", "-inf")),
    **dict.fromkeys(ops.LOGARITHMS, ("NaN", "-inf")),
    **dict.fromkeys(("sqrt", "std", "var", "acos", "asin"), ("NaN",)),
    "exp": ("inf",),
}
_FIND = "find the samples with `~x.isfinite()`, and mend or drop them where the data are prepared"
_MOST_ROWS = 5  # To list: enough to find the samples by.


class BadSample(Rule):
    explains = (EVERYTHING_LATER,)

    def on_nonfinite(self, bad: NonFinite) -> RuleOutput:
        if bad.phase != "input":
            return
        evidence = []
        if bad.rows:
            rows = ", ".join(map(str, bad.rows[:_MOST_ROWS]))
            more = " and more" if len(bad.rows) > _MOST_ROWS else ""
            shape = bad.operands[0].shape
            evidence = [f"the {bad.result} is in row {rows}{more} of the batch, of shape {shape}"]
        location, label, fix = bad.location, "the loss is bad because its input is", _FIND
        value, edit = bad.value, None
        delivery = _delivery(value) if value else None
        if value and not value.is_nonfinite and (suspect := _only_suspect(value, bad.result)):
            why, fix = CAUSES[suspect.op]
            location, label = suspect.location, "the one step of the preparation that can do this"
            evidence.append(f"most likely, {why}. To be sure, use {rerun(bad.step)}")
            edit = safe_division(suspect) if suspect.op in ("div", "rdiv") else None
        elif delivery:
            location, label = defined_at(delivery), f"holds {bad.result}"
        yield Diagnosis(
            severity_of(bad),
            location,
            message=f"a sample holds {bad.result} before the model sees it",
            label=label,
            evidence=evidence,
            fix=fix,
            related=[
                (location_of(delivery), "delivers the batch"),
                (bad.location, "surfaces here"),
            ],
            step=bad.step,
            consequence=consequence(bad),
            affects=affected_by(bad),
            edits=[edit],
            no_edit=""
            if edit
            else "whether to drop such samples or fill them in depends on the data",
        )


def _delivery(value: TracedTensor) -> TracedTensor:
    """The loader's batch behind a model's input, or else the call that drew it from the data."""
    drawn = value if value.is_nonfinite else source_of(value, ops.REARRANGES - {"getitem"})
    return next((v for v in ancestors(value) if v.loader), drawn)


def _only_suspect(value: TracedTensor, result: str) -> TracedTensor | None:
    """Judging by an earlier step: the one call that prepares each batch and can give `result`."""
    floats = ancestors(value, lambda v: v.step == value.step and v.is_float)
    calls = [call for call in floats if call.step == value.step and _can_give(call, result)]
    # The std of one element is less likely than a division, which that std may also feed.
    calls = [call for call in calls if call.op not in ("std", "var")] or calls
    return calls[0] if len({call.location for call in calls}) == 1 else None


def _can_give(call: TracedTensor, result: str) -> bool:
    if result not in _GIVES.get(call.op, ()):
        return False
    risky = call.operand("other" if call.op == "div" else "input")
    has_epsilon = risky is not None and risky.op in ("add", "clamp") and len(risky.inputs) == 1
    is_fixed = risky is None or (call.op == "div" and risky.step != call.step)
    return not is_fixed and not (has_epsilon and call.op in ("div", "rdiv"))
