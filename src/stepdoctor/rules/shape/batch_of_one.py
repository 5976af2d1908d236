"""A batch of one sample, usually an epoch's last, breaks code that works for all others.

## What it finds

Batch norm in training mode on a single sample; and a `squeeze()` with no dimension that removes the
batch dimension along with the ones that were meant.

## Why it matters

The crash comes at the end of an epoch, and only for some sizes of data set.

## Example

```diff
 for rows in torch.arange(9).split(4):
-    scores = model(x[rows])[:, :, None].squeeze()  # found here
+    scores = model(x[rows])[:, :, None].squeeze(2)
     update(F.nll_loss(scores.log_softmax(1), y[rows]))
```

## Lookalikes

None: it speaks only after a crash.
"""

from stepdoctor.facts import Crash, Value
from stepdoctor.facts.lineage import ancestors, within_step
from stepdoctor.rules.axes import as_drawn
from stepdoctor.rules.rule import Diagnosis, Rule, Says


class BatchOfOne(Rule):
    explains = ("shape-mismatch",)

    def on_crash(self, crash: Crash) -> Says:
        call = crash.call
        if call is None or not call.inputs:
            return
        if "more than 1 value per channel" in crash.message:
            yield _batch_norm(call, crash)
        elif squeeze := _greedy_squeeze(call, crash):
            yield Diagnosis(
                "error",
                squeeze.place,
                "this squeeze also removes the batch dimension when a batch has size 1",
                "removes every dimension of size 1",
                [
                    f"{call.op} then got "
                    + " and ".join(f"shape {value.shape}" for value in call.inputs[:2])
                ],
                "name the dimension, as in `.squeeze(-1)`, or use `.flatten(1)`",
                [(crash.place, "fails here")],
            )


def _batch_norm(call: Value, crash: Crash) -> Diagnosis:
    given, loader = call.inputs[0], crash.loader
    data = [value for value in ancestors(given) if not value.tracked and len(value.shape) > 1]
    drawn = as_drawn(data[0]) if data else None
    rows = drawn.operand(1) if drawn and drawn.op == "getitem" else None
    split = rows if rows and rows.op in ("split", "chunk") else drawn
    is_last = crash.usual is not None
    return Diagnosis(
        "error",
        (loader.place if loader else None) or (split.place if split else None) or crash.place,
        f"{'the last batch' if is_last else 'a batch'} has one sample, and batch norm can't"
        " train on it",
        "gives a batch of one",
        [
            f"batch norm got shape {given.shape}"
            + (f", where it usually gets {crash.usual.inputs[0].shape}" if crash.usual else "")
        ],
        (
            "pass `drop_last=True` to the training loader"
            if loader
            else "skip a last batch of one, as `drop_last` does"
        )
        if is_last
        else "use larger batches or `GroupNorm`; to predict, call `.eval()` first",
        [(crash.place, "fails here")],
    )


def _greedy_squeeze(call: Value, crash: Crash) -> Value | None:
    """A bare `squeeze` behind an operand that has lost a dimension."""
    for operand in call.inputs:
        lineage = within_step(operand)
        squeezes = [v for v in lineage if v.op == "squeeze" and len(v.args) == 1 and not v.kwargs]
        usual = (
            next((v for v in crash.usual.inputs if v.place == operand.place), None)
            if crash.usual
            else None
        )
        has_one_row = any(other.shape[:1] == (1,) for other in call.inputs if not other.weight)
        has_shrunk = usual is not None and (
            len(operand.shape) < len(usual.shape) or (has_one_row and operand.shape[:1] != (1,))
        )
        for squeeze in squeezes:
            if has_shrunk or (squeeze.inputs[0].shape[:1] == (1,) and squeeze.step == crash.step):
                return squeeze
    return None
