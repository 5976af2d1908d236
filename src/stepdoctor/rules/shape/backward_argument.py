"""`backward` is given a gradient of the wrong shape, or none for a loss that is not a scalar.

## What it finds

The cause of "Mismatch in shape: grad_output[0]" and of "grad can be implicitly created only for
scalar outputs". For a sum of terms, it names the one that was not reduced.

## Why it matters

The argument is not an option but the gradient to start from. Under `DataParallel` a loss comes back
with one entry for each card, and the workaround for that breaks as soon as the loss is reduced.

## Example

```diff
 loss = F.cross_entropy(model(x), y)
-loss.backward(torch.ones(2))  # found here
+loss.backward()
```

## Lookalikes

A vector-Jacobian product, with a gradient of the output's shape, is quiet.
"""

from stepdoctor.analysis.wording import is_layers_own, made_at, receiver
from stepdoctor.editing import RemoveArgument, Replace, part
from stepdoctor.facts import Crash, TracedTensor, ops
from stepdoctor.rules.base import Diagnosis, Rule, RuleOutput
from stepdoctor.rules.written import callee_of, result_at

_SUMS, _SCALINGS = ops.group("add sub"), ops.group("mul div neg")


class BackwardArgument(Rule):
    def on_crash(self, crash: Crash) -> RuleOutput:
        call = crash.call
        if call is None or call.op != "backward":
            return
        loss, seed = call.inputs[0], call.operand("gradient")
        is_method = crash.location and ".backward" in crash.location.code
        name = receiver(crash, "loss") if is_method else "loss"
        if "only for scalar outputs" in crash.message:
            yield _not_reduced(loss, name, crash)
        elif seed is not None and seed.shape != loss.shape:
            what = "a loss that is already a scalar"
            fix = f"call `{name}.backward()` with no argument"
            at = crash.location
            if loss.numel != 1:
                what, at = f"an output of shape {loss.shape}", None
                fix = f"pass `torch.ones_like({name})`, or reduce it to a scalar"
            yield Diagnosis(
                "error",
                crash.location,
                message=f"backward is given a gradient of shape {seed.shape} for {what}",
                label="the shapes must be equal",
                evidence=[f"`{name}` has shape {loss.shape}"],
                fix=fix,
                related=[(made_at(each), f"has shape {each.shape}") for each in (loss, seed)],
                edits=[RemoveArgument(at, "gradient", 0)] if is_method else [],
            )


def _not_reduced(loss: TracedTensor, name: str, crash: Crash) -> Diagnosis:
    term = _unreduced_term(loss)
    whole = part(crash.location, "input") if callee_of(crash.location) == "backward" else None
    location, fix = crash.location, f"call `{name}.mean().backward()`"
    why = f"it holds {loss.numel} numbers, as with `reduction='none'` or one loss for each replica"
    if term:
        location, fix = made_at(term), "reduce this term with `.mean()`"
        why = f"this term has shape {term.shape}, and the one that it is added to is a scalar"
    elif loss.op in ops.LOSSES and is_layers_own(loss) and loss.module:
        location, fix = loss.module.location, f"drop `reduction='none'`, or {fix}"
    elif loss.inputs and not loss.by_library and not loss.callers and not loss.function:
        location, fix = made_at(loss), f"reduce it here with `.mean()`, or {fix}"
    return Diagnosis(
        "error",
        location or crash.location,
        message=f"backward needs a scalar, and `{name}` has shape {loss.shape}",
        label="not reduced",
        evidence=[why],
        fix=fix,
        related=[(made_at(loss), f"has shape {loss.shape}"), (crash.location, "fails here")],
        edits=[Replace(at, "$it.mean()") for at in (result_at(term or loss), whole)],
    )


def _unreduced_term(loss: TracedTensor) -> TracedTensor | None:
    """The term that is still one number a sample, where it is added to a term that is not."""
    value, is_beside_scalar = loss, False
    while value.op in _SUMS | _SCALINGS:
        wide = [source for source in value.inputs if source.numel > 1]
        if len(wide) != 1 or (value.op in _SCALINGS and not wide[0].requires_grad):
            break
        scalars = (source for source in value.inputs if source.numel == 1)
        is_beside_scalar |= value.op in _SUMS and any(s.requires_grad for s in scalars)
        value = wide[0]
    return value if is_beside_scalar and value.inputs and not value.by_library else None
