"""An optimizer's state is on another device than its parameters.

## What it finds

State that was loaded, or built up, before the model was moved.

## Why it matters

`load_state_dict` puts the state where the parameters are at that moment, and moving the model later
does not move the optimizer. It fails in the first update after resuming.

## Example

Run with `--gpu t4`.

```diff
 update(F.cross_entropy(model(x), y))
 saved = copy.deepcopy(optimizer.state_dict())
-optimizer.load_state_dict(saved)  # found here
 model.cuda()
+optimizer.load_state_dict(saved)
 update(F.cross_entropy(model(x.cuda()), y.cuda()))
```

## Lookalikes

The step counters that Adam keeps on the CPU belong there, and are not blamed.
"""

from stepdoctor.editing import Change, Code, Insert, Move, variable
from stepdoctor.facts import Crash
from stepdoctor.rules.base import Diagnosis, Rule, RuleOutput
from stepdoctor.rules.device._misplaced import LOOKALIKES


class OptimizerStateLeftBehind(Rule):
    explains = LOOKALIKES

    def on_crash(self, crash: Crash) -> RuleOutput:
        state = crash.devices.misplaced_state if crash.devices and not crash.devices.oom else None
        if state is None or "device" not in crash.message:
            return
        optimizer, loaded, moved = state.optimizer, state.loaded, state.moved
        name, moved_at = optimizer.name, moved.location if moved else None
        reload = Code(
            "$optimizer.load_state_dict($optimizer.state_dict())",
            optimizer=variable(optimizer.created_at),
        )
        edits: list[Change] = [Insert(reload, after=moved_at)]
        if loaded and moved and loaded.order < moved.order:
            edits.insert(0, Move(moved_at, before=loaded.location))
            location, label = loaded.location, "loaded before the model is moved"
            fix = f"move the model to its device first, and then call `{name}.load_state_dict`"
        elif moved and not optimizer.steps:
            location, label = optimizer.location, "makes its state before the model is moved"
            fix = f"move the model to its device first, and then build `{name}`"
        else:
            location, label = moved_at if moved else optimizer.location, "leaves the state behind"
            fix = f"after moving the model, call `{name}.load_state_dict({name}.state_dict())`"
        entry = f"{optimizer.kind}'s `{state.key}`"
        yield Diagnosis(
            "error",
            location or crash.location,
            message=f"the optimizer's state is on {state.device}, and its parameters are on "
            f"{state.parameter_device}",
            label=label,
            evidence=[f"{entry} does not follow its parameter to another device"],
            fix=fix,
            edits=edits,
            related=[(moved_at, "the model is moved here"), (crash.location, "fails here")],
        )
