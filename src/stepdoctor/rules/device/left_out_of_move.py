"""A layer or tensor is not registered with its module, so moving the model left it on the CPU.

## What it finds

Layers or parameters in a plain list or dict, and a tensor attribute that is no buffer, when they
meet a tensor on the GPU.

## Why it matters

`to()` and `cuda()` move only parameters, buffers and registered submodules. Moving the rest by hand
hides the error, and leaves it out of `state_dict()` and the optimizer.

## Example

Run with `--gpu t4`.

```diff
-model.scale = torch.ones(4)  # found here
+model.register_buffer("scale", torch.ones(4))
 model.cuda()
 update(F.cross_entropy(model(x.cuda()) * model.scale, y.cuda()))
```

## Lookalikes

A 0-dim tensor on the CPU mixes with any device, and so is quiet.
"""

from stepdoctor.facts import Crash, Weight
from stepdoctor.rules.rule import Rule, Says
from stepdoctor.rules.stray_source import origin_in_source
from stepdoctor.rules.strays import (
    LOOKALIKES,
    assignment_to,
    device_expression,
    diagnosis,
    holder_in_plain_container,
    stray_in,
)
from stepdoctor.rules.wording import defined_at


class LeftOutOfMove(Rule):
    explains = (*LOOKALIKES, "unregistered-layer")

    def on_crash(self, crash: Crash) -> Says:
        stray = stray_in(crash)
        if stray is None:
            return
        if weight := stray.weight:
            if hidden := holder_in_plain_container(weight):
                name = hidden.attribute.partition("[")[0]
                kind = "Parameter" if isinstance(hidden, Weight) else "Module"
                proper = f"nn.{kind}{'Dict' if 'dict' in hidden.container.lower() else 'List'}"
                yield diagnosis(
                    crash,
                    stray,
                    assignment_to(name, hidden.place) or hidden.place,
                    f"`{name}` is a plain {hidden.container}, so moving the model left what "
                    f"it holds on {stray.device}",
                    "not registered",
                    f"{weight.name} is not among the model's parameters, so no optimizer "
                    "gets it either",
                    f"make `{name}` an `{proper}`",
                    (hidden.place, "built here"),
                )
        elif attribute := stray.attribute:
            name, value = attribute.name, attribute.variable.value
            made = origin_in_source(stray) if stray.is_untraced or not value else defined_at(value)
            place = assignment_to(name, made or crash.place) or made
            if attribute.variable.tracked:
                fix = "make it an `nn.Parameter`"
            else:
                fix = f'register it, with `self.register_buffer("{name}", ...)`'
            if place and place.scope and place.scope.name != "__init__":
                fix = (
                    f"make it with `device={device_expression(crash, stray)}`, or {fix} in "
                    "`__init__`"
                )
            yield diagnosis(
                crash,
                stray,
                place,
                f"`{attribute.layer.name}.{name}` is a plain attribute, so it stays on "
                f"{stray.device}",
                "neither parameter nor buffer",
                "a module's `to` moves only its parameters and buffers",
                fix,
                (made, "made here"),
            )
