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

None: it is reported only after a crash.
"""

from stepdoctor.analysis.axes import as_drawn
from stepdoctor.analysis.model_calls import model_call
from stepdoctor.analysis.wording import location_of
from stepdoctor.editing import Change, Code, Insert, Replace, SetArgument
from stepdoctor.facts import Crash, TracedTensor, ancestors, ops, within_step
from stepdoctor.rules.base import Diagnosis, Rule, RuleOutput
from stepdoctor.rules.written import batch_at, call_at


class BatchOfOne(Rule):
    explains = ("shape-mismatch",)

    def on_crash(self, crash: Crash) -> RuleOutput:
        call = crash.call
        if call is None or not call.inputs:
            return
        if "more than 1 value per channel" in crash.message:
            yield _batch_norm(call, crash)
        elif squeeze := _bare_squeeze(call, crash):
            shapes = " and ".join(f"shape {value.shape}" for value in call.inputs[:2])
            yield Diagnosis(
                "error",
                squeeze.location,
                message="this squeeze also removes the batch dimension when a batch has size 1",
                label="removes every dimension of size 1",
                evidence=[f"{call.op} then got {shapes}"],
                fix="name the dimension, as in `.squeeze(-1)`, or use `.flatten(1)`",
                related=[(crash.location, "fails here")],
                edits=[_named_dims(squeeze, crash)],
            )


def _batch_norm(call: TracedTensor, crash: Crash) -> Diagnosis:
    given, loader = call.inputs[0], crash.loader
    data = [value for value in ancestors(given) if not value.requires_grad and len(value.shape) > 1]
    drawn = as_drawn(data[0]) if data else None
    rows = drawn.operand("index") if drawn and drawn.op == "getitem" else None
    split = rows if rows and rows.op in ("split", "chunk") else drawn
    which, usually = "a batch", ""
    fix = "use larger batches or `GroupNorm`; to predict, call `.eval()` first"
    at = model_call(call)
    edits: list[Change] = []
    if not call.grad_enabled:
        fix = "call `.eval()` on the model before it predicts"
        edits = [Insert("$callee.eval()", before=at)]
    elif crash.usual:
        which, usually = "the last batch", f", where it usually gets {crash.usual.inputs[0].shape}"
        fix = "skip a last batch of one, as `drop_last` does"
        skip = Code("if len($x) == 1:\n    continue", x=batch_at(call))
        edits = [Insert(skip, before=at)]
        if loader:
            edits.insert(0, SetArgument(loader.location, "drop_last", "True"))
            fix = "pass `drop_last=True` to the training loader"
    return Diagnosis(
        "error",
        location_of(loader, split, crash),
        message=f"{which} has one sample, and batch norm can't train on it",
        label="gives a batch of one",
        evidence=[f"batch norm got shape {given.shape}{usually}"],
        fix=fix,
        edits=edits,
        related=[(crash.location, "fails here")],
    )


def _bare_squeeze(call: TracedTensor, crash: Crash) -> TracedTensor | None:
    """A `squeeze` without a dimension, behind an operand that has lost one."""
    has_one_row = any(other.shape[:1] == (1,) for other in call.inputs if not other.parameter)
    usual_inputs = crash.usual.inputs if crash.usual else ()
    for operand in call.inputs:
        squeezes = (v for v in within_step(operand) if v.op == "squeeze" and v.arg("dim") is None)
        usual = next((v for v in usual_inputs if v.location == operand.location), None)
        has_shrunk = usual is not None and (
            len(operand.shape) < len(usual.shape) or (has_one_row and operand.shape[:1] != (1,))
        )
        for squeeze in squeezes:
            if has_shrunk or (squeeze.inputs[0].shape[:1] == (1,) and squeeze.step == crash.step):
                return squeeze
    return None


def _named_dims(squeeze: TracedTensor, crash: Crash) -> Change:
    """Those that have size 1 in a full batch too. Without one, all but the batch's."""
    earlier = within_step(crash.usual) if crash.usual else ()
    full = next((value for value in earlier if value.site == squeeze.site), None)
    dims = [dim for dim, size in enumerate((full or squeeze).inputs[0].shape) if size == 1]
    if full is None:
        is_state = squeeze.inputs[0].op in ops.RECURRENT and squeeze.inputs[0].output > 0
        dims = [dim for dim in dims if dim != is_state]  # A state has its layers first.
    code = f".squeeze({dims[0] if len(dims) == 1 else tuple(dims)})" if dims else ""
    return Replace(call_at(squeeze), f"$input{code}")
