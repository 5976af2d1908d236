"""Every weight behind the loss is frozen, or gradients were left switched off.

## What it finds

The cause of "element 0 of tensors does not require grad" when no value was cut from the graph:
the line that set `requires_grad` to False, or the `set_grad_enabled(False)` that was never undone.
Also an optimizer that steps while every parameter that it holds is frozen, or while it holds none.
No error is raised if some other tensor behind the loss requires a gradient.

## Why it matters

There is nothing to differentiate. The usual advice, `loss.requires_grad = True`, hides the error
and trains nothing.

## Example

```diff
-for parameter in model.parameters():
-    parameter.requires_grad = False  # found here
+for parameter in model[0].parameters():
+    parameter.requires_grad = False
 update(F.cross_entropy(model(x), y))
```

## Lookalikes

Freezing part of a model is quiet. So is an optimizer for a frozen part, beside one that trains.
"""

from stepdoctor.analysis.calls import first_input
from stepdoctor.analysis.graph_cuts import cuts_of_loss
from stepdoctor.analysis.stalled_parameters import (
    EMPTY_OPTIMIZER,
    frozen_near,
    written_parameters,
)
from stepdoctor.analysis.wording import count, location_of, made_at, names
from stepdoctor.editing import Alternative, Code, Insert, function, loop, part
from stepdoctor.editing.searching import after_loops, call_of, frame_beside, holds, with_module
from stepdoctor.facts import (
    Crash,
    Location,
    OptimizerInfo,
    ParameterInfo,
    RunSummary,
    Trace,
    TracedLoss,
    UpdatesBegun,
    ancestors,
    parameters_behind,
)
from stepdoctor.rules.base import Diagnosis, Rule, RuleOutput

_LEAST_UPDATES = 3  # A script may step once before it unfreezes anything.
_MOST_OPTIMIZERS = 8  # A script may make one for each step.
_UNFREEZE = (
    "freeze only what must stay fixed, or call `requires_grad_(True)` on what is to be trained,"
    " before the optimizer is built"
)


class NothingToTrain(Rule):
    explains = (
        "not-in-optimizer",
        "ineffective-clipping",
        "missing-zero-grad",
        "schedule-mismatch",
    )

    def __init__(self) -> None:
        self._behind: list[ParameterInfo] = []
        self._written: list[ParameterInfo] = []
        self._optimizers: list[OptimizerInfo] = []

    def on_optimizer(self, begun: UpdatesBegun) -> None:
        self._optimizers = [*self._optimizers, begun.history.optimizer][-_MOST_OPTIMIZERS:]

    def on_trace(self, trace: Trace) -> None:
        self._written = written_parameters(trace)

    def on_loss(self, loss: TracedLoss) -> None:
        self._behind = self._behind or parameters_behind(loss.root)

    def on_summary(self, summary: RunSummary) -> RuleOutput:
        held = [p for each in summary.optimizers if each.steps for p in each.parameters]
        optimizer = max(summary.optimizers, key=lambda each: each.steps, default=None)
        if optimizer is None or optimizer.steps < _LEAST_UPDATES:
            return
        if any(p.trainable or p.moved or p.steps_with_grad for p in held):
            return
        if held and not any(p.is_nn_parameter or p.frozen_at for p in held):
            yield Diagnosis(
                "error",
                optimizer.location,
                message=f"`{optimizer.name}` has nothing to train: its tensors need no gradient",
                label="holds nothing trainable",
                evidence=[f"none of them changed in {count(optimizer.steps, 'update')}"],
                fix="call `requires_grad_(True)` on what is to be optimised, before this line",
                step=0,
                subjects=held,
                edits=[
                    [
                        Insert(
                            Code("$tensor.requires_grad_(True)", tensor=each),
                            before=optimizer.location,
                        )
                        for each in _listed(part(optimizer.location, 0))
                    ]
                ],
                affects=[*held, *self._behind, *summary.unoptimized_parameters],
            )
            return
        frozen = [p for p in self._behind if not p.trainable and (p.optimized or not held)]
        if not frozen or any(p.moved for p in self._behind):
            return
        meant = frozen[0]  # The nearest to the loss.
        total = count(len(held or frozen), "parameter")
        yield Diagnosis(
            "error",
            meant.frozen_at or location_of(meant, optimizer),
            message=f"`{optimizer.name}` has nothing to train: "
            + ("every parameter that it holds is frozen" if held else "the whole model is frozen"),
            label=f"freezes {meant.name} too",
            evidence=[
                f"requires_grad is False for all {total}: {names(held or frozen)}",
                f"no weight changed in {count(optimizer.steps, 'update')}",
            ],
            fix=_UNFREEZE,
            edits=[_unfreeze(meant, optimizer)],
            related=[(optimizer.location, "holds nothing trainable")],
            step=0,
            subjects=frozen,
            affects=[*held, *self._behind, *summary.unoptimized_parameters],
        )

    def _judge_empty(self, crash: Crash) -> RuleOutput:
        frozen = [p for p in self._written if p.frozen_at and not p.trainable]
        if frozen and len(frozen) == len(self._written):
            yield Diagnosis(
                "error",
                frozen[-1].frozen_at,
                message="every parameter is frozen, so the optimizer gets none",
                label=f"freezes {frozen[-1].name} too",
                evidence=[f"requires_grad is False for all of them: {names(frozen)}"],
                fix=_UNFREEZE,
                edits=[_unfreeze(frozen[-1], None, crash.location)],
                related=[(crash.location, "fails: the list is empty")],
            )

    def on_crash(self, crash: Crash) -> RuleOutput:
        if EMPTY_OPTIMIZER in crash.message:
            yield from self._judge_empty(crash)
        loss = first_input(crash.call)
        if loss is None or "does not require grad" not in crash.message:
            return
        failure = (crash.location, "fails: the loss does not require grad")
        never_had_graph = not loss.requires_grad and next(cuts_of_loss(loss), None) is None
        if crash.grad_disabled_at:
            yield Diagnosis(
                "error",
                crash.grad_disabled_at,
                message="gradients were switched off, and are still off in training",
                label="grad mode is disabled from here on",
                evidence=[
                    "like no_grad, it records no graph, but it lasts until it is switched back"
                ],
                fix="use `with torch.no_grad():` around the evaluation, or call"
                " `torch.set_grad_enabled(True)` before training",
                edits=[_switch_on(crash.grad_disabled_at, crash)],
                related=[failure],
            )
        elif frozen := frozen_near(loss) or (parameters_behind(loss) if never_had_graph else []):
            # The weights nearest the loss are the likeliest to have been meant for training.
            meant = next((p for p in frozen if p.optimized), frozen[0])
            total = count(len(frozen), "parameter")
            holders = (each for each in reversed(self._optimizers) if meant in each.parameters)
            yield Diagnosis(
                "error",
                meant.frozen_at or location_of(meant, crash),
                message="every weight that the loss depends on is frozen",
                label=f"freezes {meant.name} too",
                evidence=[f"requires_grad is False for all {total}: {names(frozen)}"],
                fix="freeze only what must stay fixed, or call"
                f" `{(meant.module or meant).name}.requires_grad_(True)` after",
                edits=[_unfreeze(meant, next(holders, None))],
                related=[failure],
            )
        elif never_had_graph and not any(value.op == "unknown" for value in ancestors(loss)):
            yield Diagnosis(
                "error",
                made_at(loss),
                message="the loss is computed from no tensor that requires a gradient",
                label="has no graph",
                evidence=["no parameter, and no tensor with requires_grad=True, takes part in it"],
                fix="compute it from the model's output, or make what is to be learnt an"
                " `nn.Parameter`",
                related=[failure],
            )


def _unfreeze(
    last: ParameterInfo, optimizer: OptimizerInfo | None, built_at: Location | None = None
) -> Alternative:
    """The part that the optimizer was given; or else the new layers nearest to the loss."""
    if last.module is None:
        return None
    built_at, held = built_at or location_of(optimizer), optimizer.parameters if optimizer else []
    *parts, root = last.module.ancestry
    shared = [
        up for up in parts if held and all(p.module and up in p.module.ancestry for p in held)
    ]
    has_loaded = any(p.module and p.module.loaded for p in held)
    new = [up for up in parts if has_loaded and not up.loaded]
    given = part(call_of(part(built_at, 0), "parameters"), "receiver")
    frozen = after_loops(last.frozen_at, built_at)
    is_later = (
        frozen and frame_beside([frozen], built_at) and built_at and frozen.line > built_at.line
    )
    near = frozen if is_later else built_at
    if given and (shared or not parts):
        code = Code("$part.requires_grad_(True)", part=given)
    else:
        module = next(iter(shared or new[-1:] or parts), root)
        code = with_module("{}.requires_grad_(True)", module, near)
    return Insert(code, after=near) if is_later else Insert(code, before=near)


def _switch_on(switch: Location, crash: Crash) -> Alternative:
    """At the end of the function that evaluates, or else in each turn of the training loop."""
    code = "torch.set_grad_enabled(True)"
    if frame_beside(crash.stack, switch) is None:
        return Insert(code, last_in=function(switch))
    start = loop(frame_beside(crash.stack, switch))
    is_inside = holds(start, switch)
    return Insert(code, first_in=start) if is_inside else Insert(code, before=start)


def _listed(items: Location | None) -> list[Location]:
    return [items.of(each) for each in getattr(items.node, "elts", ())] if items else []
