"""A backward call that is meant for the inputs also adds to every weight's gradient.

## What it finds

`backward` is called to get an input's gradient, that gradient becomes a penalty in the loss, and
the weights' gradients are not cleared before the loss's own backward call.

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

Adversarial training, where the input's gradient makes a new input, is quiet. So is a call with
`inputs=`, or one after which the gradients are cleared.
"""

from itertools import pairwise

from stepdoctor.facts import Trace
from stepdoctor.facts.lineage import ancestors
from stepdoctor.rules.rule import Diagnosis, Rule, Says
from stepdoctor.rules.terms import applies_weights
from stepdoctor.rules.wording import names


class StrayBackward(Rule):
    explains = ("detached-term",)

    def on_trace(self, trace: Trace) -> Says:
        for inner, outer in pairwise(trace.backwards):
            if inner.root is None or outer.root is None:
                continue
            lineage = ancestors(outer.root, lambda value: not applies_weights(value))
            reads = [v for v in lineage if v.op == "grad" and inner.root in v.inputs]
            reads = [v for v in reads if v.inputs[0].weight and not v.inputs[0].weight.is_parameter]
            polluted = [
                weight
                for weight, norm in inner.after.items()
                if weight.optimized
                and norm
                and inner.before[weight] != norm == outer.before.get(weight)
            ]
            if reads and polluted and inner.place:
                outputs = inner.place.receiver("outputs")
                inputs = reads[0].place.receiver("inputs") if reads[0].place else "inputs"
                yield Diagnosis(
                    "warning",
                    inner.place,
                    "this backward call adds stray gradients to the weights",
                    f"meant for `{inputs}`, but reaches the weights too",
                    [
                        f"the gradients that it gave {names(polluted)} were still there at the loss's backward",
                        ""
                        if inner.create_graph
                        else "without create_graph, the penalty is a constant",
                    ],
                    f"use `torch.autograd.grad({outputs}, {inputs}, ..., create_graph=True)`,"
                    " which touches no `.grad`; or `stepdoctor.losses.jacobian_penalty`",
                    [
                        (reads[0].place, "the only gradient that is wanted"),
                        (outer.place, "adds to the strays"),
                    ],
                )
