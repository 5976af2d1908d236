"""A model, or a layer of it, is not on the device of its input.

## What it finds

A model that was never moved; a layer that was added after the move, or built in `forward`; a model
that was moved to the CPU for saving and not back; weights that a checkpoint replaced.

## Why it matters

The error is raised deep in a layer, and names neither the model nor the line.

## Example

Run with `--gpu t4`.

```diff
 model.cuda()
-model[2] = nn.Linear(16, 5)  # found here
+model[2] = nn.Linear(16, 5).cuda()
 model(x.cuda())
```

## Lookalikes

None: it speaks only after a crash.
"""

import re

from stepdoctor.analysis.model_calls import model_call
from stepdoctor.editing import (
    Insert,
    Unwrap,
)
from stepdoctor.facts import innermost, outermost
from stepdoctor.rules.base import Diagnosis, Rule
from stepdoctor.rules.device._misplaced import LOOKALIKES, MismatchHandler, MisplacedTensor
from stepdoctor.rules.written import (
    callee_of,
)


class ModelNotMoved(MismatchHandler, Rule):
    explains = (*LOOKALIKES, "layer-made-in-forward")

    def diagnose(self, misplaced: MisplacedTensor) -> Diagnosis | None:
        parameter, device, wanted = misplaced.parameter, misplaced.device, misplaced.wanted
        if not parameter or not parameter.module or misplaced.unregistered:
            return None
        moves, move_it = misplaced.state.moves, f"`.to({misplaced.wanted_name})`"
        ancestry, last = parameter.module.ancestry, moves.get(parameter.module)
        part = [parameter.module, *(module for module in ancestry if module not in moves)][-1]
        earlier = next((moves[module] for module in ancestry if module in moves), None)
        location, label = outermost(part.created_at), f"built on {device}"
        edits = misplaced.moved(location if callee_of(location) else None)
        call = misplaced.crash.call
        again = Insert(
            f"$callee.to({misplaced.wanted_name})", before=model_call(call) if call else None
        )
        if last and last.device == device:
            moved = [module for module in ancestry if moves.get(module) == last][-1]
            location, label = last.location, f"moves it to {device}"
            is_for_saving = location and ".state_dict()" in location.text
            edits = [Unwrap(location if is_for_saving else None), again]
            message = (
                f"`{moved.name}` was moved to {device}, in place, and its input is on {wanted}"
            )
            fix = f"move it back with {move_it}; to save it, `state_dict()` needs no move"
        elif last:
            edits = [again]
            location, label = innermost(parameter.created_at), f"on {device} from here"
            message = f"`{parameter.name}` was replaced after its model had been moved"
            fix = f"move the model with {move_it} afterwards"
            if parameter.module.loaded or (location and re.search(r"\bload", location.code)):
                fix = f"load it with `map_location`, or {fix}"
        elif part.created_in:
            edits = []  # Moved, it would still not be trained.
            location, label = part.location, "built anew in every call"
            message = f"a `{part.kind}` is built in `forward`, and so on {device}"
            fix = "build it in `__init__`, so that it is moved and trained with the model"
        elif earlier:
            message = f"`{part.name}` was added after its model had been moved"
            fix = f"move it with {move_it}, or move the model after this line"
        else:
            message = f"`{part.name}` is never moved to the GPU, where its input is"
            fix = f"move it with {move_it}, before its optimizer is built"
        return Diagnosis(
            "error",
            location,
            message=message,
            label=label,
            evidence=[f"{parameter.name} is on {device}"],
            fix=fix,
            edits=edits,
            related=[(earlier.location if earlier else None, "the model is moved here")],
        )
