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

from stepdoctor.facts import Crash, innermost, outermost
from stepdoctor.rules.rule import Rule, Says
from stepdoctor.rules.strays import (
    LOOKALIKES,
    device_expression,
    diagnosis,
    holder_in_plain_container,
    stray_in,
)


class ModelNotMoved(Rule):
    explains = (*LOOKALIKES, "layer-made-in-forward")

    def on_crash(self, crash: Crash) -> Says:
        stray = stray_in(crash)
        weight = stray.weight if stray else None
        if not stray or not weight or not weight.layer or holder_in_plain_container(weight):
            return
        moves, move_it = stray.state.moves, f"`.to({device_expression(crash, stray)})`"
        ancestry, last = weight.layer.ancestry, moves.get(weight.layer)
        part = [weight.layer, *(layer for layer in ancestry if layer not in moves)][-1]
        earlier = next((moves[layer] for layer in ancestry if layer in moves), None)
        if last and last.device == stray.device:
            moved = [layer for layer in ancestry if moves.get(layer) == last][-1]
            place, label = last.place, f"moves it to {stray.device}"
            message = (
                f"`{moved.name}` was moved to {stray.device}, in place, and its input "
                f"is on {stray.wanted}"
            )
            fix = f"move it back with {move_it}; to save it, `state_dict()` needs no move"
        elif last:
            place, label = innermost(weight.born), f"on {stray.device} from here"
            message = f"`{weight.name}` was replaced after its model had been moved"
            is_loaded = weight.layer.loaded or bool(place and re.search(r"\bload", place.code))
            fix = (
                f"{'load it with `map_location`, or ' * is_loaded}move the model with "
                f"{move_it} afterwards"
            )
        elif part.born_in:
            place, label = part.place, "built anew in every call"
            message = f"a `{part.kind}` is built in `forward`, and so on {stray.device}"
            fix = "build it in `__init__`, so that it is moved and trained with the model"
        elif earlier:
            place, label = outermost(part.born), f"built on {stray.device}"
            message = f"`{part.name}` was added after its model had been moved"
            fix = f"move it with {move_it}, or move the model after this line"
        else:
            place, label = outermost(part.born), f"built on {stray.device}"
            message = f"`{part.name}` is never moved to the GPU, and its input is"
            fix = f"move it with {move_it}, before its optimizer is built"
        yield diagnosis(
            crash,
            stray,
            place,
            message,
            label,
            f"{weight.name} is on {stray.device}",
            fix,
            (earlier.place if earlier else None, "the model is moved here"),
        )
