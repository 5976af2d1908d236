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

from stepdoctor.analysis.syntax import assigned_by
from stepdoctor.analysis.wording import defined_at
from stepdoctor.editing import Alternative, Replace, part
from stepdoctor.facts import Location, ParameterInfo
from stepdoctor.rules.base import Diagnosis, Rule
from stepdoctor.rules.device._misplaced import LOOKALIKES, MismatchHandler, MisplacedTensor
from stepdoctor.rules.device._misplaced_source import origin_in_source


class LeftOutOfMove(MismatchHandler, Rule):
    explains = (*LOOKALIKES, "unregistered-layer")

    def diagnose(self, misplaced: MisplacedTensor) -> Diagnosis | None:
        parameter, device = misplaced.parameter, misplaced.device
        if parameter and (held := misplaced.unregistered):
            name = held.attribute.partition("[")[0]
            kind = "Parameter" if isinstance(held, ParameterInfo) else "Module"
            proper = f"nn.{kind}{'Dict' if 'dict' in held.container.lower() else 'List'}"
            unlisted = "is not among the model's parameters, so no optimizer gets it either"
            assignment = _assignment_to(name, held.location)
            items = part(assignment, "value")
            code = f"{proper}()" if items and items.code in ("[]", "{}") else f"{proper}($it)"
            return Diagnosis(
                "error",
                assignment or held.location,
                message=f"`{name}` is a plain {held.container}, so moving the model left what it "
                f"holds on {device}",
                label="not registered",
                evidence=[f"{parameter.name} {unlisted}"],
                fix=f"make `{name}` an `{proper}`",
                related=[(held.location, "built here")],
                edits=[Replace(items, code)],
            )
        if parameter or not (attribute := misplaced.attribute):
            return None
        name, value = attribute.name, None if misplaced.is_untraced else attribute.variable.value
        made = defined_at(value) if value else origin_in_source(misplaced)
        path = f"{attribute.module.name}.{name}"
        location = _assignment_to(name, made or misplaced.crash.location) or made
        owner = attribute.module.name if location and not location.scope else "self"
        fix = f'register it, with `{owner}.register_buffer("{name}", ...)`'
        node = location.statement if location and location.target().endswith(f".{name}") else None
        statement = location.of(node) if location and node else None
        edits: list[Alternative] = [
            Replace(statement, f'{owner}.register_buffer("{name}", $value)')
        ]
        if attribute.variable.requires_grad:
            fix = "make it an `nn.Parameter`"
            edits = [Replace(part(statement, "value"), "nn.Parameter($it)")]
        if location and location.scope and location.scope.name != "__init__":
            fix = f"make it with `device={misplaced.wanted_name}`, or {fix} in `__init__`"
            edits = misplaced.moved(part(statement, "value"))
        return Diagnosis(
            "error",
            location,
            message=f"`{path}` is a plain attribute, so it stays on {device}",
            label="neither parameter nor buffer",
            evidence=["a module's `to` moves only its parameters and buffers"],
            fix=fix,
            related=[(made, "made here")],
            edits=edits,
        )


def _assignment_to(name: str, near: Location | None) -> Location | None:
    """Where `self.name` is set: in the same function as `near`, if it is set there."""
    if near is None:
        return None
    sets = list(near.nearby(lambda s: name in (getattr(t, "attr", "") for t in assigned_by(s))))
    later = [location for location in sets if location.end_line >= near.line]
    return next(iter(later or sets[::-1]), None) or near.definition(f"self.{name}")
