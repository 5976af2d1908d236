"""The GPU ran out of memory because the graphs of earlier batches are still alive.

## What it finds

The line that sums or stores a loss or an output with its graph, or that carries a recurrent state
from step to step under `retain_graph=True`, and the bytes of activations that this holds.

## Why it matters

Until backward runs through it, a tensor of four bytes keeps every activation of its batch.

## Example

Run with `--gpu 64KiB`.

```diff
 model, x, y, total = model.cuda(), x.cuda(), y.cuda(), 0
 for batch in range(200):
-    total += F.cross_entropy(model(x), y)  # found here
+    total += F.cross_entropy(model(x), y).item()
```

## Lookalikes

A sum of losses for one later backward call is correct. It is named only if it is what filled the
card.
"""

import ast

from stepdoctor.analysis.syntax import statements_near, words_in
from stepdoctor.editing import Alternative, Code, Delete, Insert, Move, RemoveArgument, loop, part
from stepdoctor.facts import Crash, Location, OomState
from stepdoctor.findings.units import size
from stepdoctor.rules.base import Diagnosis, Rule
from stepdoctor.rules.memory._edits import kept_as, kept_item, without_gradients
from stepdoctor.rules.memory._oom import (
    Cause,
    OomHandler,
    is_evaluating,
)


class OomKeptGraphs(OomHandler, Rule):
    def diagnose(self, crash: Crash, oom: OomState, cause: Cause) -> Diagnosis:
        retainer, location = cause.retainer, cause.location
        assert retainer and location
        name = retainer.name
        backwards = [p for p in statements_near([location, *crash.stack]) if _is_backward(p)]
        retained = next((p for p in backwards if "retain_graph=True" in p.code), None)
        detached = ".detach().cpu()" if oom.is_gpu else ".detach()"
        why, fix = "", f"keep `{'.item()' if retainer.is_number else detached}` of it instead"
        edits: list[Alternative] = [kept_as(location, ".detach()")]
        own = [p for p in backwards if name in words_in(p.node) and p.scope is location.scope]
        if retained and retainer.old_graph_bytes:
            why = "`retain_graph=True` stops backward from freeing them"
            freed = RemoveArgument(part(retained, "value"), "retain_graph")
            edits = [[*kept_as(location, ".detach()"), freed]]
            if not retainer.is_number and isinstance(location.node, ast.Assign):
                fix = f"detach `{name}` between steps"
                edits = [[each, freed] for each in _state_detached(name, location, retained)]
            fix += ", and remove `retain_graph=True`"
        elif own:
            why = "they wait for one backward call"
            fix = "call `backward()` on each term inside the loop: the gradients add up to the same"
            edits = [_backward_for_each(name, location, own[0])]
        elif is_evaluating(crash, oom):
            why = "evaluation runs with gradients on, and no backward call frees them"
            fix = f"evaluate under `torch.no_grad()`, and {fix}"
            edits = [*without_gradients(location)[:1], *edits]
        return Diagnosis(
            "error",
            location,
            message=f"`{name}` keeps the graphs of earlier batches alive",
            label="keeps each batch's graph",
            evidence=[f"their activations take {size(retainer.graph_bytes)}", why],
            fix=fix,
            related=[(retained if retainer.old_graph_bytes else None, "keeps the activations")],
            edits=edits,
        )


def _is_backward(location: Location) -> bool:
    return isinstance(location.statement, ast.Expr) and "backward" in words_in(location.node)


def _state_detached(name: str, made: Location, backward: Location) -> list[Insert]:
    """One tensor, or an LSTM's pair."""
    nodes = (node for node in made.source.nodes if made.of(node).statement is made.statement)
    stores = (node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store))
    state = next((made.of(n) for n in stores if ast.unparse(n).rpartition(".")[2] == name), None)
    after = backward if made.scope is backward.scope else made
    codes = "$state.detach()", "tuple(part.detach() for part in $state)"
    if any("LSTM" in line for line in made.source.lines):
        codes = codes[1], codes[0]
    return [Insert(Code(f"$state = {code}", state=state), after=after) for code in codes]


def _backward_for_each(name: str, added: Location, backward: Location) -> Alternative:
    """For a total that goes into `backward` as it is, or divided there."""
    terms, total = loop(added), part(part(backward, "value"), "receiver")
    item = kept_item(added.statement)
    if terms is None or total is None or item is None or not isinstance(item, ast.Name):
        return None
    between = list(added.nearby(lambda node: terms.end_line < node.lineno < backward.line))
    if total.code.partition(" / ")[0] != name or any(name in words_in(p.node) for p in between):
        return None
    return [
        *(Move(each, before=terms) for each in between if "zero_grad" in each.code),
        Insert(f"({total.code.replace(name, item.id, 1)}).backward()", before=added)
        if " / " in total.code
        else Insert(f"{item.id}.backward()", before=added),
        *kept_as(added, ".detach()"),
        Delete(backward),
    ]
