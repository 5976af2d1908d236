"""Tensors on different devices meet in one call.

## What it finds

The line that put the stray one where it is: a constructor without `device=`, a batch that was never
moved, a `.cpu()`, a checkpoint loaded to the CPU, or a move to another card.

## Why it matters

torch names the two devices and the line where they meet. The stray tensor is usually made
elsewhere.

## Example

Run with `--gpu t4`.

```diff
 model.cuda()
-noise = torch.randn(32, 8)  # found here
+noise = torch.randn(32, 8, device="cuda")
 update(F.cross_entropy(model(x.cuda() + 0.1 * noise), y.cuda()))
```

## Lookalikes

None: it speaks only after a crash. In a step that was not traced, the line is read from the source,
and the finding says so.
"""

import ast
import re

from stepdoctor.facts import Crash, Place, Value
from stepdoctor.facts.lineage import ancestors
from stepdoctor.rules.keeping import loop_around
from stepdoctor.rules.rule import Diagnosis, Rule, Says
from stepdoctor.rules.stray_source import origin_in_source
from stepdoctor.rules.strays import LOOKALIKES, Stray, device_expression, diagnosis, stray_in
from stepdoctor.rules.wording import defined_at, rerun

_LEAVES_THE_CARD = re.compile(r"\.cpu\(|\.to\(.cpu|\.type\(torch\.\w+Tensor")


class DeviceMismatch(Rule):
    explains = LOOKALIKES

    def on_crash(self, crash: Crash) -> Says:
        stray = stray_in(crash)
        if stray and not stray.weight and not stray.attribute:
            yield _diagnose(crash, stray)


def _diagnose(crash: Crash, stray: Stray) -> Diagnosis:
    chain, device = stray.chain, device_expression(crash, stray)
    origin = chain[-1] if chain else None
    doubt = ""
    if origin is None or stray.is_untraced:
        place = origin_in_source(stray) or (defined_at(origin) if origin else None)
        if crash.usual or crash.step > 2:
            doubt = f"this line was read from the source; to be sure, use {rerun(crash.step)}"
    else:
        place = origin.weight.place if origin.weight else defined_at(origin)
    statement = place.statement if place else None
    code = place.code if place else ""
    fellow = _moved_beside(stray)
    sliced = [v for v in chain if v.op == "getitem" and fellow and _is_close(v.place, fellow)]
    label, related = f"on {stray.device} from here", []
    if stray.device != "cpu":
        message = f"tensors on two cards meet: {stray.device} and {stray.wanted}"
        fix = (
            f"move it with `.to({device})` first, or take its device from the tensor that it meets"
        )
    elif isinstance(statement, ast.For) or (origin and origin.loader) or sliced:
        related = [(place, "delivered on the CPU")]
        place = sliced[0].place if sliced else fellow or _move_in_loop(place) or place
        message, label = "part of the batch is never moved to the GPU", "leaves a tensor on the CPU"
        fix = (
            f"move every tensor of the batch, as in `{_name(stray)} = {_name(stray)}.to({device})`"
        )
    elif _LEAVES_THE_CARD.search(code):
        message = "a tensor that was copied to the CPU meets one on the GPU"
        fix = f"leave it on the GPU, or bring both to one device with `.cpu()` or `.to({device})`"
    elif re.search(r"\bload\w*\(", code) and "from_numpy" not in code:
        message = "a tensor that was loaded to the CPU meets one on the GPU"
        fix = f"load it with `map_location={device}`, or move it with `.to({device})`"
    else:
        message = "a tensor that was made on the CPU meets one on the GPU"
        is_in_forward = bool(origin and origin.callers) or bool(place and _is_forward(place))
        device = (
            f"{_fellow_name(stray)}.device" if is_in_forward and _fellow_name(stray) else device
        )
        fix = f"make it with `device={device}`, or move it with `.to({device})`"
    return diagnosis(crash, stray, place, message, label, doubt, fix, *related)


def _is_forward(place: Place) -> bool:
    return place.scope is not None and place.scope.name == "forward"


def _name(stray: Stray) -> str:
    history = stray.history
    names = (
        name
        for scope in reversed(stray.state.scopes)
        for name, variable in scope.variables.items()
        if variable.device == stray.device
        and not variable.is_collection
        and (variable.is_operand or variable.value in history[:1])
    )
    return next(names, "batch")


def _fellow_name(stray: Stray) -> str:
    """An argument of the running function that is on the right device."""
    scope = next(iter(stray.state.scopes), None)
    arguments = scope.place.scope.args.args if scope and scope.place.scope else []
    for argument in arguments:
        variable = scope.variables.get(argument.arg) if scope else None
        if variable and variable.device == stray.wanted and not variable.is_collection:
            return argument.arg
    return ""


def _is_move(value: Value) -> bool:
    source = value.inputs[0] if value.op in ("to", "cuda") and value.inputs else None
    return source is not None and source.device == "cpu" != value.device and not source.weight


def _moved_beside(stray: Stray) -> Place | None:
    """The line that moved the rest of the batch."""
    origin = stray.chain[-1] if stray.chain else None
    for other in stray.others:
        for value in filter(_is_move, ancestors(other)):
            loaders = {source.loader for source in ancestors(value)}
            if origin and (origin.loader in loaders) and value.step == other.step:
                return value.place
    return None


def _is_close(place: Place | None, move: Place) -> bool:
    return (
        place is not None and (loop := loop_around(place)) is not None and loop is loop_around(move)
    )


def _move_in_loop(delivery: Place | None) -> Place | None:
    loop = delivery.statement if delivery else None
    body = loop.body if isinstance(loop, ast.For) else []
    moves = (
        s for s in body if isinstance(s, ast.Assign) and re.search(r"\.(to|cuda)\(", ast.unparse(s))
    )
    move = next(moves, None)
    return delivery.of(move) if delivery and move else None
