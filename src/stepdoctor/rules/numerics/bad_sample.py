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

from stepdoctor.facts import BadNumber, Value
from stepdoctor.facts.lineage import REARRANGES, ancestors, source_of
from stepdoctor.findings.ledger import EVERYTHING_LATER
from stepdoctor.rules.causes import CAUSES
from stepdoctor.rules.outcomes import consequence, severity_of
from stepdoctor.rules.rule import Diagnosis, Rule, Says
from stepdoctor.rules.wording import defined_at, rerun

_GIVES = {
    **dict.fromkeys(("div", "rdiv"), ("NaN", "inf", "-inf")),
    **dict.fromkeys(("log", "log2", "log10", "log1p"), ("NaN", "-inf")),
    **dict.fromkeys(("sqrt", "std", "var", "acos", "asin"), ("NaN",)),
    "exp": ("inf",),
}
_FIND = "find the samples with `~x.isfinite()`, and mend or drop them where the data are prepared"


class BadSample(Rule):
    explains = (EVERYTHING_LATER,)

    def on_bad_number(self, bad: BadNumber) -> Says:
        if bad.phase != "input":
            return
        rows = bad.operands[0].measures.get("bad_rows") if bad.operands else None
        where = (
            f"in row {', '.join(map(str, rows[:5]))}{' and more' * (len(rows) > 5)} of the batch"
            if rows
            else ""
        )
        evidence = [
            f"the {bad.result} is {where}, of shape {bad.operands[0].shape}" if rows else ""
        ]
        place, label, fix = bad.place, "the loss is bad because its input is", _FIND
        delivery = _delivery(bad.value) if bad.value else None
        suspect = (
            _only_hazard(bad.value, bad.result) if bad.value and not bad.value.is_bad else None
        )
        if suspect:
            why, fix = CAUSES[suspect.op]
            place, label = suspect.place, "the one step of the preparation that can do this"
            evidence.append(f"most likely, {why}. To be sure, use {rerun(bad.step)}")
        elif delivery:
            place, label = defined_at(delivery), f"holds {bad.result}"
        yield Diagnosis(
            severity_of(bad),
            place,
            f"a sample holds {bad.result} before the model sees it",
            label,
            [*evidence, consequence(bad)],
            fix,
            [
                (delivery.place if delivery else None, "delivers the batch"),
                (bad.place, "surfaces here"),
            ],
            step=bad.step,
        )


def _delivery(value: Value) -> Value:
    """The loader's batch behind a model's input, or else the call that drew it from the data."""
    loaded = next((v for v in ancestors(value) if v.loader), None)
    return loaded or (value if value.is_bad else source_of(value, REARRANGES - {"getitem"}))


def _only_hazard(value: Value, result: str) -> Value | None:
    """Judging by an earlier step: the one call that prepares each batch and can give `result`."""
    floats = ancestors(value, lambda v: v.step == value.step and v.is_float)
    hazards = [call for call in floats if call.step == value.step and _can_give(call, result)]
    # A spread of one element is the lesser suspect beside a division that it may also spoil.
    hazards = [call for call in hazards if call.op not in ("std", "var")] or hazards
    return hazards[0] if len({call.place for call in hazards}) == 1 else None


def _can_give(call: Value, result: str) -> bool:
    if result not in _GIVES.get(call.op, ()):
        return False
    risky = call.operand(1 if call.op == "div" else 0)
    has_epsilon = risky is not None and risky.op in ("add", "clamp") and len(risky.inputs) == 1
    is_fixed = risky is None or (call.op == "div" and risky.step != call.step)
    return not is_fixed and not (has_epsilon and call.op in ("div", "rdiv"))
