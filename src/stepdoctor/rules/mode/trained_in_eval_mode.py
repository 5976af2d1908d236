"""Training goes on in eval mode, because nothing switched the model back after an evaluation.

## What it finds

`eval()` on a whole model, then an evaluation, then updates of that model while its dropout or batch
norm is still off.

## Why it matters

From then on there is no dropout, and batch norm uses statistics that no longer follow the weights.

## Example

```diff
 model.insert(2, nn.Dropout(0.5))
 for epoch in range(3):
+    model.train()
     for step in range(4):
         update(F.cross_entropy(model(x), y))
     model.eval()  # found here
     with torch.no_grad():
         model(x)
```

## Lookalikes

Batch norm layers that are frozen one by one are quiet, as are frozen backbones and teachers. A
whole model that is put in eval mode and then trained, with no evaluation between, gets a note.
"""

from dataclasses import dataclass

from stepdoctor.facts import Backward, Layer, ModeSwitch, Step, Trace, Value
from stepdoctor.facts.lineage import graph_of, weights_behind
from stepdoctor.rules.passes import batch_norm_state, dropout_state, kind_of
from stepdoctor.rules.rule import Diagnosis, Rule, Says


@dataclass
class _InEval:
    switch: ModeSwitch
    was_evaluated: bool = False


class TrainedInEvalMode(Rule):
    def __init__(self) -> None:
        self._models: dict[Layer, _InEval] = {}
        self._trained_in_train_mode: set[Layer] = set()

    def on_mode_switch(self, switch: ModeSwitch) -> None:
        self._models.pop(switch.layer, None)
        if not switch.training and len(self._models) < 256:
            self._models[switch.layer] = _InEval(switch)

    def on_trace(self, trace: Trace) -> Says:
        roots = [backward.root for backward in trace.backwards[:4] if backward.root]
        graphs = [graph_of(root) for root in roots]
        in_graphs = {value for graph in graphs for value in graph}
        for model, state in self._models.items():
            if model.parent is None and not state.was_evaluated:
                idle = (
                    v for v in trace.values if v not in in_graphs and not v.function and v.callers
                )
                state.was_evaluated = any(
                    not v.callers[0][1]
                    and v.callers[0][0].ancestry[-1] is model
                    and (not v.grad_enabled or v.tracked)
                    for v in idle
                )
        for index, backward in enumerate(trace.events):
            if isinstance(backward, Backward) and backward.root in roots:
                steps = [event for event in trace.events[index:] if isinstance(event, Step)][:1]
                yield from self._judge(backward, graphs[roots.index(backward.root)], steps)

    def _judge(self, backward: Backward, graph: list[Value], steps: list[Step]) -> Says:
        states = {
            value: dropout_state(value) if value.op != "batch_norm" else batch_norm_state(value)
            for value in graph
        }
        sensitive = [
            value for value, active in states.items() if active is not None and value.callers
        ]
        for call in sensitive:
            model = call.callers[0][0].ancestry[-1]
            if any(states[other] for other in sensitive):
                self._trained_in_train_mode.add(model)
                return
            state = self._models.get(model)
            updated = {
                w
                for step in steps
                for w in step.optimizer.weights
                if w.layer and w.layer.ancestry[-1] is model
            }
            if (
                state is None
                or updated.isdisjoint(weights_behind(call))
                or not backward.after.get(next(iter(updated & set(weights_behind(call)))))
            ):
                continue
            name = state.switch.place.receiver(model.name) if state.switch.place else model.name
            is_by_library = state.switch.place is None or (
                "eval" not in state.switch.place.code and "train(" not in state.switch.place.code
            )
            is_slip = state.was_evaluated and (
                model in self._trained_in_train_mode or _is_in_helper(state.switch, backward)
            )
            yield Diagnosis(
                "warning" if is_slip and not is_by_library else "note",
                state.switch.place,
                f"the model is trained in eval mode, with {kind_of(call)} switched off",
                "nothing switches it back",
                [
                    f"{call.callers[0][0].name} was in eval mode for the update of step"
                    f" {backward.step}"
                ],
                f"call `{name}.train()` before training goes on",
                [(backward.place, "trains it")],
                step=backward.step,
            )
            return


def _is_in_helper(switch: ModeSwitch, backward: Backward) -> bool:
    """`eval()` was called by a function that has returned, such as a first evaluation."""
    return switch.place is not None and switch.place.scope not in {
        None,
        *(p.scope for p in backward.stack),
    }
