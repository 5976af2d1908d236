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

Graphs that are collected for an episode or for accumulation, and used by one backward call, are
quiet. So is a `deque` with a `maxlen`.
"""

import ast
from functools import partial

from stepdoctor.facts import Place, Survivors, Trace, Value
from stepdoctor.facts.lineage import ancestors
from stepdoctor.rules.keeping import stored_in
from stepdoctor.rules.rule import Diagnosis, Rule, Says


class GraphKeptAlive(Rule):
    def on_survivors(self, survivors: Survivors) -> Says:
        by_site: dict[object, list[Value]] = {}
        for value in survivors.values:
            by_site.setdefault((value.stack, value.op), []).append(value)
        for kept in by_site.values():
            steps = sorted({value.step for value in kept})
            # A short window of recent losses, with their activations freed, does no harm.
            is_slight = kept[0].backpropagated and survivors.step < 32
            store = _stored_at(kept[0]) if len(steps) >= 3 and not is_slight else None
            if store and not _is_bounded(store):
                evidence = (
                    f"those of steps {', '.join(map(str, steps[:3]))} were still alive in step"
                    f" {survivors.step}"
                )
                yield _diagnose(kept[0], store, evidence, steps[0])
                return

    def on_trace(self, trace: Trace) -> Says:
        for total in trace.values:
            if total.op != "add" or not total.tracked or total.backpropagated or total.by_library:
                continue
            steps = _steps_summed_in(total)
            if len(steps) >= 3:
                evidence = (
                    f"in step {trace.step} the total still held the graph of step {min(steps)}"
                )
                yield _diagnose(total.inputs[-1], total.place, evidence, min(steps))
                return


def _steps_summed_in(total: Value) -> set[int]:
    chain = ancestors(total, lambda value: value.place == total.place)
    return {value.step for value in chain if value.place == total.place and value.tracked}


def _is_bounded(store: Place) -> bool:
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


def _stored_at(value: Value) -> Place | None:
    """The line that keeps it: where it was made, or where the name that it was given is stored."""
    for place in value.stack:
        if stored_in(place.statement):
            return place.of(place.statement) if place.statement else None
        targets = place.statement.targets if isinstance(place.statement, ast.Assign) else []
        given = {name for target in targets for name in _bare_names(target)}
        if keeper := next(place.nearby(partial(_stores_any, given)), None):
            return keeper
    return value.place if not value.backpropagated and not value.by_library else None


def _diagnose(value: Value, place: Place | None, evidence: str, step: int) -> Diagnosis:
    holds = "its graph's nodes" if value.backpropagated else "every activation that its graph saved"
    return Diagnosis(
        "warning",
        place,
        "a tensor is kept in every step together with its graph, so memory grows",
        "keeps the graph alive",
        [evidence, f"each holds {holds}"],
        f"keep `{'.item()' if value.numel == 1 else '.detach()'}` of it instead",
        [(value.place, "computed here")],
        step=step,
    )
