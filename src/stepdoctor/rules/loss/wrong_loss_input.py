"""A loss is given probabilities where it expects logits, or the like.

## What it finds

| loss | expects | found when given |
| --- | --- | --- |
| `cross_entropy` | logits | a softmax or a sigmoid |
| `binary_cross_entropy_with_logits` | logits | a sigmoid or a softmax |
| `nll_loss`, `ctc_loss` | log-probabilities | probabilities or raw scores |
| `kl_div`, its input | log-probabilities | probabilities or raw scores |
| `kl_div`, its target | probabilities, unless `log_target` | log-probabilities, or the reverse |

## Why it matters

Nothing is raised and the loss still falls a little. But a softmax applied twice can never be
confident, and `nll_loss` on probabilities all but ignores the hardest samples.

## Example

```diff
 for step in range(10):
-    scores = model(x).softmax(dim=1)  # found here
+    scores = model(x)
     update(F.cross_entropy(scores, y))
```

## Lookalikes

`log_softmax` before `cross_entropy` is redundant but right, and quiet. So is `nll_loss` used only
to pick out entries, and a scaled sigmoid or cosine that serves as a logit.
"""

from stepdoctor.facts import Backward, Value
from stepdoctor.facts.lineage import REARRANGES, graph_of, source_of
from stepdoctor.rules.rule import Diagnosis, Rule, Says
from stepdoctor.rules.terms import applies_weights, loss_calls, terms_of
from stepdoctor.rules.wording import called, extent, quoted, written_at

LOGITS, LOGS, PROBABILITIES = "logits", "log-probabilities", "probabilities"

_EXPECTS = {
    "cross_entropy": LOGITS,
    "binary_cross_entropy_with_logits": LOGITS,
    "nll_loss": LOGS,
    "ctc_loss": LOGS,
    "kl_div": LOGS,
}
_UNCHANGED = (REARRANGES - {"cat", "stack"}) | {"dropout", "interpolate", "mean", "clamp"}


class WrongLossInput(Rule):
    explains = ("unbounded-loss", "divergence", "non-finite", "dead-activation")

    def on_loss(self, backward: Backward) -> Says:
        if backward.root is None:
            return
        for call in loss_calls(backward.root):
            expected = _EXPECTS.get(call.op)
            kind, source = _kind_of(call.inputs[0])
            if expected is None or (call.op == "nll_loss" and _only_picks(call, backward.root)):
                continue
            if kind not in (None, expected) and (kind, expected) != (LOGS, LOGITS):
                yield _diagnose(call, 0, kind, expected, source)
            elif call.op == "kl_div" and (target := call.operand(1, "target")):
                wanted = LOGS if call.kwargs.get("log_target") else PROBABILITIES
                kind, source = _kind_of(target)
                if kind not in (None, wanted):
                    yield _diagnose(call, 1, kind, wanted, source)
        for value in graph_of(backward.root):
            if (
                value.op == "log_softmax"
                and (first := source_of(value.inputs[0], _UNCHANGED)).op == "softmax"
            ):
                yield _diagnose(value, 0, PROBABILITIES, LOGITS, first)


def _kind_of(value: Value) -> tuple[str | None, Value]:
    source = source_of(value, _UNCHANGED)
    if source.op in ("cat", "stack"):
        parts = [_kind_of(part) for part in source.inputs[:8]]
        if len({kind for kind, _ in parts}) == 1 and parts[0][0]:
            return parts[0]
    if source.op in ("softmax", "sigmoid", "gumbel_softmax"):
        return PROBABILITIES, source
    if source.op == "log_softmax" or value.measures.get("log_probabilities"):
        return LOGS, source
    if value.measures.get("probabilities") and value.low != value.high:
        return PROBABILITIES, source
    is_tempered = source.op in ("div", "mul") and len(source.inputs) == 1
    is_raw = applies_weights(source_of(source.inputs[0]) if is_tempered else source)
    return (LOGITS if is_raw else None), source


def _only_picks(call: Value, loss: Value) -> bool:
    """Its results go on into more arithmetic, such as a logarithm."""
    is_term = any(term.value is call and term.sign > 0 for term in terms_of(loss)[0])
    return call.kwargs.get("reduction") == "none" and not is_term


def _diagnose(
    call: Value, position: int, kind: str | None, expected: str, source: Value
) -> Diagnosis:
    given = call.inputs[position]
    name = quoted(call, position, ("its input", "its target")[position])
    is_squashed = kind != LOGITS
    if position == 1:
        fix = "give the target as `softmax(...)`, or as `log_softmax(...)` with `log_target=True`"
    elif expected == LOGITS:
        fix = (
            "pass the raw logits: the loss applies its own"
            f" {'sigmoid' if 'binary' in call.op else 'softmax'}, so this is done twice"
        )
    elif call.op == "nll_loss":
        fix = "use `log_softmax` for the scores, or give the raw logits to `cross_entropy`"
    else:
        fix = "pass `log_softmax` of the scores"
    return Diagnosis(
        "error" if source.op in ("softmax", "log_softmax") else "warning",
        written_at(source) if is_squashed and position == 0 else call.place,
        f"{call.op} expects {expected}, and gets {kind}" + (" as its target" if position else ""),
        f"{called(source)} makes {kind}"
        if is_squashed and position == 0
        else f"expects {expected}",
        [
            f"{name} runs {extent(given)}"
            + (", and sums to 1" if given.measures.get("probabilities") else "")
        ],
        fix,
        [(call.place, f"expects {expected}"), (written_at(source), f"makes {kind}")],
    )
