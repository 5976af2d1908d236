"""The graph is cut between some weights and the loss, so they get no gradient.

## What it finds

A weight that its optimizer steps has never had a gradient, though the loss is computed from it:
on the way, the value went through `detach`, `.data`, `.item()`, NumPy, a new tensor, a comparison,
`argmax`, `no_grad` or a reentrant checkpoint. Also the crash that the same cut gives,
"element 0 of tensors does not require grad".

## Why it matters

Backward stops at the cut. Calling `requires_grad_()` after it silences the error and trains
nothing.

## Example

```diff
 for step in range(10):
     loss = F.cross_entropy(model(x), y)
-    update(loss.detach().requires_grad_())  # found here
+    update(loss)
```

## Lookalikes

Targets, teachers and straight-through estimators are quiet, as their weights are trained by another
path or by none. Part of a model that runs under `no_grad` or in eval mode is taken as frozen on
purpose, and gets a note.
"""

from itertools import islice

from stepdoctor.facts import Backward, Crash, Review, Step, Trace, Value, Weight
from stepdoctor.facts.lineage import ancestors, parameters_behind
from stepdoctor.rules.cuts import cuts_behind, explain, is_without_gradients
from stepdoctor.rules.rule import Diagnosis, Rule, Says
from stepdoctor.rules.standing import frozen_near, never_had_gradient
from stepdoctor.rules.wording import count, names

_MOST_CUTS = 40


class GraphCut(Rule):
    explains = (
        "detached-term",
        "misdirected-term",
        "missing-step",
        "stale-optimizer",
        "not-in-optimizer",
        "ineffective-clipping",
    )

    def __init__(self) -> None:
        self._suspects: dict[object, tuple[Value, list[Weight], Step, Backward]] = {}
        self._whole: dict[object, tuple[Value, Backward, list[Weight]]] = {}

    def on_trace(self, trace: Trace) -> Says:
        for index, step in enumerate(trace.events):
            if isinstance(step, Step) and step.gradients is not None:
                earlier = [e for e in trace.events[:index] if isinstance(e, Backward)]
                yield from self._judge_step(step, earlier[::-1])
        if not any(isinstance(event, Step) for event in trace.events):
            for backward in trace.backwards[:1]:
                yield from self._judge_without_optimizer(backward)

    def _judge_step(self, step: Step, backwards: list[Backward]) -> Says:
        trainable = [weight for weight in step.optimizer.weights if weight.trainable]
        is_total = not any(map((step.gradients or {}).get, trainable))
        starved = {w for w in trainable if never_had_gradient(w) and not w.steps_with_gradient}
        for backward in backwards[:2]:
            if backward.root is None:
                continue
            is_lost = is_total and not _reaches_a_weight(backward)
            unreached = set(trainable) if is_lost else starved - set(backward.reached or ())
            for cut in islice(cuts_behind(backward.root), _MOST_CUTS if unreached else 0):
                victims = [weight for weight in parameters_behind(cut) if weight in unreached]
                if victims and is_lost:
                    # Once is a placeholder for a batch with nothing to learn from.
                    since = max(weight.silent_since or 0 for weight in trainable)
                    if backward.loss != 0 and (len(starved) == len(trainable) or since < step.step):
                        self._whole.setdefault(cut.place, (cut, backward, trainable))
                        yield _whole_loss(cut, backward, trainable)
                    return
                if victims:
                    unreached -= set(victims)
                    key = explain(cut).place
                    known = self._suspects.setdefault(key, (cut, [], step, backward))[1]
                    known += [weight for weight in victims if weight not in known]

    def _judge_without_optimizer(self, backward: Backward) -> Says:
        reached = backward.reached or []
        if backward.root and reached and all(w.shape in ((), (1,)) for w in reached):
            for cut in cuts_behind(backward.root):
                lost = [v.weight for v in ancestors(cut) if v.weight and v.weight not in reached]
                if lost and not any(w.optimized or w.is_parameter or w.moved for w in reached):
                    yield _whole_loss(cut, backward, lost)
                    return

    def on_review(self, review: Review) -> Says:
        for cut, backward, weights in self._whole.values():
            if not any(weight.moved or weight.steps_with_signal for weight in weights):
                diagnosis = _whole_loss(cut, backward, weights)
                diagnosis.count = weights[0].steps_measured
                unchanged = f"{names(weights)} did not change in {count(review.step, 'step')}"
                diagnosis.evidence = [diagnosis.evidence[0], unchanged]
                yield diagnosis
        for cut, victims, step, backward in self._suspects.values():
            starved = [w for w in victims if never_had_gradient(w) and not w.moved]
            if not starved or starved[0].steps_measured < 2:
                continue
            if all(
                weight.layer and weight.layer.copied for weight in starved
            ) and is_without_gradients(cut):
                continue  # A target network.
            why = explain(cut)
            is_all = all(never_had_gradient(w) or not w.trainable for w in step.optimizer.weights)
            yield Diagnosis(
                "note" if _looks_frozen_on_purpose(cut, starved) and not is_all else "warning",
                why.place,
                f"no gradient reaches {names(starved)}",
                "the graph ends here",
                [
                    why.how,
                    f"the loss is computed from them, and `{step.optimizer.name}` holds them, but"
                    " they"
                    f" had no gradient in {count(starved[0].steps_measured, 'step')} and did not"
                    " change",
                ],
                f"{why.fix}. To freeze them, say so with `requires_grad_(False)`",
                [(backward.place, "does not reach them")],
                step=cut.step,
                count=starved[0].steps_measured,
            )

    def on_crash(self, crash: Crash) -> Says:
        if "does not require grad" in crash.message and crash.call and crash.call.inputs:
            cut = next(cuts_behind(crash.call.inputs[0]), None)
            if cut and not crash.grad_disabled_at and not frozen_near(crash.call.inputs[0]):
                why = explain(cut)
                behind = parameters_behind(crash.call.inputs[0])
                yield Diagnosis(
                    "error",
                    why.place,
                    "the loss has no graph to go back through",
                    "the graph ends here",
                    [why.how, f"no gradient can reach {names(behind)}" if behind else ""],
                    why.fix,
                    [
                        (crash.place, "fails: the loss does not require grad"),
                        (cut.place, "computed here"),
                    ],
                )


def _reaches_a_weight(backward: Backward) -> bool:
    return any(weight.is_parameter or weight.optimized for weight in backward.reached or ())


def _looks_frozen_on_purpose(cut: Value, weights: list[Weight]) -> bool:
    if cut.function == "checkpoint":
        return False
    uses = (v for v in ancestors(cut) if any(source.weight in weights for source in v.inputs))
    in_eval_mode = any(use.callers and not use.callers[0][1] for use in uses)
    is_copy = all(w.layer and w.layer.copied for w in weights)
    return is_without_gradients(cut) or in_eval_mode or is_copy


def _whole_loss(cut: Value, backward: Backward, weights: list[Weight]) -> Diagnosis:
    why = explain(cut)
    return Diagnosis(
        "error",
        why.place,
        "the loss does not depend on any weight",
        "the graph ends here",
        [why.how, f"{names(weights)} got no gradient"],
        why.fix,
        [(backward.place, f"reaches 0 of {count(len(weights), 'parameter')}")],
        step=backward.step,
    )
