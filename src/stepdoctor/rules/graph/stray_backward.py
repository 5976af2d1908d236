"""A backward call that is meant for the inputs also adds to every weight's gradient.

## What it finds

`backward` is called to get an input's gradient, for a penalty, a saliency map or the inner steps of
an attack, and the weights' gradients are not cleared before the loss's own backward call.

## Why it matters

The update then follows the gradient of the raw outputs as well as that of the loss. And without
`create_graph` the penalty is a constant.

## Example

```diff
 for step in range(10):
     optimizer.zero_grad()
     inputs = x.clone().requires_grad_()
     scores = model(inputs)
-    scores.sum().backward(retain_graph=True)  # found here
-    slope = inputs.grad
+    (slope,) = torch.autograd.grad(scores.sum(), inputs, create_graph=True)
     (F.cross_entropy(scores, y) + slope.norm()).backward()
     optimizer.step()
```

## Lookalikes

A loss whose one backward call serves both the weights and an adversarial example is quiet. So is a
call with `inputs=`, or one after which the gradients are cleared.
"""

from itertools import pairwise

from stepdoctor.facts import Backward, Trace, Value, Weight
from stepdoctor.facts.lineage import ancestors
from stepdoctor.rules.rule import Diagnosis, Rule, Says
from stepdoctor.rules.terms import LOSSES, applies_weights
from stepdoctor.rules.wording import names

_LOSS_LIKE = LOSSES | {
    "log",
    "log_softmax",
    "pow",
    "square",
    "abs",
    "softplus",
    "log_sigmoid",
    "norm",
}


class StrayBackward(Rule):
    explains = ("detached-term", "unbounded-loss")

    def on_trace(self, trace: Trace) -> Says:
        backwards = [backward for backward in trace.backwards if backward.root]
        reads = [value for value in trace.values if _is_gradient_of_input(value)]
        for index, inner in enumerate(backwards[:-1] if reads else ()):
            read = next((value for value in reads if inner.root in value.inputs), None)
            outer = next((b for b in backwards[index:] if b.place != inner.place), None)
            if read is None or outer is None or inner.root is None or outer.root is None:
                continue
            passes = backwards[index : backwards.index(outer) + 1]
            is_penalty = read in _after_last_layer(outer.root)
            is_loss = any(value.op in _LOSS_LIKE for value in _after_last_layer(inner.root))
            polluted = _never_cleared(passes)
            if polluted and (is_penalty or not is_loss or len(passes) > 2):
                yield _diagnose(inner, outer, read, polluted, is_penalty)
                return


def _is_gradient_of_input(value: Value) -> bool:
    leaf = value.inputs[0].weight if value.op == "grad" else None
    return leaf is not None and not leaf.is_parameter and not leaf.optimized


def _after_last_layer(root: Value) -> list[Value]:
    return list(ancestors(root, lambda value: not applies_weights(value)))


def _never_cleared(passes: list[Backward]) -> list[Weight]:
    """The weights that the first pass gave a gradient, which was still there at the last."""
    weights = [
        w for w, norm in passes[0].after.items() if w.optimized and norm != passes[0].before[w]
    ]
    for earlier, later in pairwise(passes):
        weights = [
            w for w in weights if later.before.get(w) and later.before[w] == earlier.after[w]
        ]
    return weights


def _diagnose(
    inner: Backward, outer: Backward, read: Value, polluted: list[Weight], is_penalty: bool
) -> Diagnosis:
    outputs = inner.place.receiver("outputs") if inner.place else "outputs"
    inputs = read.place.receiver("inputs") if read.place else "inputs"
    call = f"torch.autograd.grad({outputs}, {inputs}{', create_graph=True' * is_penalty})"
    is_constant = is_penalty and not inner.create_graph
    return Diagnosis(
        "warning",
        inner.place,
        "this backward call adds stray gradients to the weights",
        f"meant for `{inputs}`, but reaches the weights too",
        [
            f"what it gave {names(polluted)} was still there at the loss's backward",
            "without create_graph, the penalty is a constant" * is_constant,
        ],
        f"use `{call}`, which touches no `.grad`"
        + "; or `stepdoctor.losses.jacobian_penalty`" * is_penalty,
        [(read.place, "the only gradient that is wanted"), (outer.place, "adds to the strays")],
    )
