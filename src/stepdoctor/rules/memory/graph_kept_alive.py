"""Tensors are kept from step to step together with their graphs.

## What it finds

A loss or an output that is appended to a list, or added to a running total, in every step without
`.item()` or `.detach()`.

## Why it matters

Each one keeps its step's graph alive. If backward never ran through it, that includes every
activation, and memory grows until it runs out.

## Example

```diff
 total = 0
 for step in range(10):
     loss = F.cross_entropy(model(x), y)
     update(loss)
-    total += loss  # found here
+    total += loss.item()
```

## Lookalikes

Graphs that are collected for an episode or for accumulation are quiet until their weights are next
updated, as a backward call may still use them. So is a `deque` with a `maxlen`.
"""

import ast
from functools import partial

from stepdoctor.analysis.syntax import assigned_by, stored_in
from stepdoctor.facts import (
    Location,
    OptimizerInfo,
    OptimizerStep,
    RetainedGraphs,
    Trace,
    TracedTensor,
    ancestors,
    reached_parameters,
)
from stepdoctor.rules.base import Diagnosis, Rule, RuleOutput
from stepdoctor.rules.memory._edits import kept_as

_STEPS = 3
"""Graphs of this many steps, alive at once, are no leftover of the step before."""
_LONGEST_WINDOW = 32
"""A short window of recent losses, with their activations freed, does no harm."""
_MOST_OPTIMIZERS = 32
"""A script may make one for each step."""


class GraphKeptAlive(Rule):
    def __init__(self) -> None:
        self._last_updates: dict[OptimizerInfo, int] = {}

    def on_step(self, step: OptimizerStep) -> None:
        self._last_updates[step.optimizer] = step.step
        if len(self._last_updates) > _MOST_OPTIMIZERS:
            del self._last_updates[next(iter(self._last_updates))]

    def _awaits_backward(self, value: TracedTensor, since: int) -> bool:
        """Its graph can still train an optimizer's weights, as none of them has been updated."""
        held = {p for p in reached_parameters(value) if p.optimized}
        later = (optimizer for optimizer, step in self._last_updates.items() if step > since)
        is_outdated = any(not held.isdisjoint(optimizer.parameters) for optimizer in later)
        return bool(held) and not (value.backpropagated or is_outdated)

    def on_retained_graphs(self, retained: RetainedGraphs) -> RuleOutput:
        by_site: dict[object, list[TracedTensor]] = {}
        for value in retained.values:
            by_site.setdefault((value.stack, value.op), []).append(value)
        for kept in by_site.values():
            steps = sorted({value.step for value in kept})
            is_slight = kept[0].backpropagated and retained.step < _LONGEST_WINDOW
            store = _stored_at(kept[0]) if len(steps) >= _STEPS and not is_slight else None
            if store and not _is_bounded(store) and not self._awaits_backward(kept[0], steps[0]):
                listed = ", ".join(map(str, steps[:_STEPS]))
                evidence = f"those of steps {listed} were still alive in step {retained.step}"
                yield _diagnose(kept[0], store, evidence, steps[0])
                return

    def on_trace(self, trace: Trace) -> RuleOutput:
        for total in trace.values:
            is_sum = total.op == "add" and total.requires_grad and not total.by_library
            if is_sum and not total.backpropagated and len(steps := _steps_in(total)) >= _STEPS:
                first = min(steps)
                if self._awaits_backward(total, first):
                    continue
                evidence = f"in step {trace.step} the total still held the graph of step {first}"
                yield _diagnose(total.inputs[-1], total.location, evidence, first)
                return


def _steps_in(total: TracedTensor) -> set[int]:
    chain = ancestors(total, lambda value: value.location == total.location)
    return {v.step for v in chain if v.location == total.location and v.requires_grad}


def _is_bounded(store: Location) -> bool:
    match store.statement:
        case ast.Expr(ast.Call(ast.Attribute(container))):
            name = ast.unparse(container)
            return any(name in line and "maxlen" in line for line in store.source.lines)
    return False


def _bare_names(expression: ast.expr) -> set[str]:
    """The names in it that are stored as they are, not through `.item()` or another call."""
    if isinstance(expression, ast.Name):
        return {expression.id}
    parts = [*getattr(expression, "elts", ()), *getattr(expression, "values", ())]
    return {name for part in parts for name in _bare_names(part)}


def _stores_any(names: set[str], statement: ast.stmt) -> bool:
    return bool((stored := stored_in(statement)) and names & _bare_names(stored[1]))


def _stored_at(value: TracedTensor) -> Location | None:
    """The line that keeps it: where it was made, or where the name that it was given is stored."""
    for location in value.stack:
        if stored_in(location.statement):
            return location.of(location.statement) if location.statement else None
        targets = location.statement.targets if isinstance(location.statement, ast.Assign) else []
        given = {name for target in targets for name in _bare_names(target)}
        if store := next(location.nearby(partial(_stores_any, given)), None):
            return store
    return value.location if not value.backpropagated and not value.by_library else None


def _diagnose(
    value: TracedTensor, location: Location | None, evidence: str, step: int
) -> Diagnosis:
    holds = "its graph's nodes" if value.backpropagated else "every activation that its graph saved"
    names = [ast.unparse(name) for at in value.stack for name in assigned_by(at.statement)]
    return Diagnosis(
        "warning",
        location,
        message="a tensor is kept in every step together with its graph, so memory grows",
        label="keeps the graph alive",
        evidence=[evidence, f"each holds {holds}"],
        fix=f"keep `{'.item()' if value.numel == 1 else '.detach()'}` of it instead",
        related=[(value.location, "computed here")],
        step=step,
        subjects=[value.location, location and location.statement],
        edits=[kept_as(location, ".detach()", names), kept_as(location, ".detach()")],
    )
