"""Tensors on different devices meet in one call.

## What it finds

The line that put the misplaced one where it is: a constructor without `device=`, a batch that was
never moved, a `.cpu()`, a checkpoint loaded to the CPU, or a move to another card.

## Why it matters

torch names the two devices and the line where they meet. The misplaced tensor is usually made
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
from collections.abc import Iterator
from itertools import product

from stepdoctor.analysis.syntax import loop_around
from stepdoctor.analysis.wording import defined_at, rerun
from stepdoctor.editing import (
    Change,
    Insert,
    SetArgument,
    Unwrap,
)
from stepdoctor.facts import Location, TracedTensor, ancestors, ops
from stepdoctor.rules.base import Diagnosis, Rule
from stepdoctor.rules.device._misplaced import LOOKALIKES, MismatchHandler, MisplacedTensor
from stepdoctor.rules.device._misplaced_source import origin_in_source
from stepdoctor.rules.written import (
    callee_of,
)

_LEAVES_THE_CARD = re.compile(r"\.cpu\(|\.to\(.cpu|\.type\(torch\.\w+Tensor")
_TAKE_A_DEVICE = ops.group("zeros ones empty full eye arange linspace tensor as_tensor")
"""Not the random ones, which would draw other numbers on another device."""
_LAST_TRACED_STEP = 2
"""Up to here every call is traced, so `--trace-at` would tell no more."""


class DeviceMismatch(MismatchHandler, Rule):
    explains = LOOKALIKES

    def diagnose(self, misplaced: MisplacedTensor) -> Diagnosis | None:
        if misplaced.parameter or misplaced.attribute:
            return None
        crash, chain, device = misplaced.crash, misplaced.chain, misplaced.wanted_name
        origin, doubt = chain[-1] if chain else None, ""
        if origin is None or misplaced.is_untraced:
            location = origin_in_source(misplaced) or (defined_at(origin) if origin else None)
            if crash.usual or crash.step > _LAST_TRACED_STEP:
                doubt = f"this line was read from the source; to be sure, use {rerun(crash.step)}"
        else:
            location = origin.parameter.location if origin.parameter else defined_at(origin)
        code, move = location.code if location else "", _move_of_rest(misplaced)
        loop = loop_around(move) if move else None
        slices = [v.location for v in chain if v.op == "getitem" and v.location]
        sliced = next((at for at in slices if loop and loop_around(at) is loop), None)
        is_looped = location is not None and isinstance(location.statement, ast.For)
        label, related, move_it = f"on {misplaced.device} from here", [], f"`.to({device})`"
        # A leaf that is moved is no leaf any more, and a `for` has no expression to move.
        is_movable = callee_of(location) and not (origin and origin.parameter)
        edits = misplaced.moved(location) if is_movable else []
        if misplaced.device != "cpu":
            edits = []
            message = f"tensors on two cards meet: {misplaced.device} and {misplaced.wanted}"
            fix = f"move it with {move_it} first, or take its device from the tensor that it meets"
        elif is_looped or (origin and origin.loader) or sliced:
            related, name = [(location, "delivered on the CPU")], _name(misplaced)
            location = sliced or move or _move_in_loop(location) or location
            message = "part of the batch is never moved to the GPU"
            label = "leaves a tensor on the CPU"
            fix = f"move every tensor of the batch, as in `{name} = {name}.to({device})`"
            edits = [_after_delivery(f"{name} = {name}.to({device})", location)]
        elif _LEAVES_THE_CARD.search(code):
            message = "a tensor that was copied to the CPU meets one on the GPU"
            fix = f"leave it on the GPU, or bring both to one device with `.cpu()` or {move_it}"
            edits = [Unwrap(location)] if callee_of(location) == "cpu" else []
        elif re.search(r"\bload\w*\(", code) and "from_numpy" not in code:
            message = "a tensor that was loaded to the CPU meets one on the GPU"
            fix = f"load it with `map_location={device}`, or move it with {move_it}"
        else:
            message = "a tensor that was made on the CPU meets one on the GPU"
            scope = location.scope if location else None
            if (origin and origin.callers) or (scope and scope.name == "forward"):
                device = next(_devices_of_arguments(misplaced), device)
            if callee_of(location) in _TAKE_A_DEVICE and code.startswith("torch."):
                edits = [SetArgument(location, "device", device)]
            fix = f"make it with `device={device}`, or move it with `.to({device})`"
        return Diagnosis(
            "error",
            location,
            message=message,
            label=label,
            evidence=[doubt],
            fix=fix,
            related=related,
            edits=[*edits, *misplaced.moved(misplaced.operand)],
        )


def _after_delivery(code: str, at: Location | None) -> Change:
    is_loop = at is not None and isinstance(at.statement, ast.For)
    return Insert(code, first_in=at) if is_loop else Insert(code, after=at)


def _name(misplaced: MisplacedTensor) -> str:
    for scope in reversed(misplaced.state.scopes):
        for name, variable in scope.variables.items():
            is_it = variable.is_operand or variable.value in misplaced.history[:1]
            if variable.device == misplaced.device and not variable.is_collection and is_it:
                return name
    return "batch"


def _devices_of_arguments(misplaced: MisplacedTensor) -> Iterator[str]:
    """`x.device`, for each argument of the running function that is on the right device."""
    for scope in misplaced.state.scopes[:1]:
        for argument in scope.location.scope.args.args if scope.location.scope else ():
            variable = scope.variables.get(argument.arg)
            if variable and variable.device == misplaced.wanted and not variable.is_collection:
                yield f"{argument.arg}.device"


def _is_move(value: TracedTensor) -> bool:
    source = value.inputs[0] if value.op in ("to", "cuda") and value.inputs else None
    return source is not None and source.device == "cpu" != value.device and not source.parameter


def _move_of_rest(misplaced: MisplacedTensor) -> Location | None:
    """The line that moved the rest of the batch."""
    for origin, other in product(misplaced.chain[-1:], misplaced.others):
        for move in filter(_is_move, ancestors(other)):
            if move.step == other.step and origin.loader in {v.loader for v in ancestors(move)}:
                return move.location
    return None


def _move_in_loop(delivery: Location | None) -> Location | None:
    if delivery and isinstance(delivery.statement, ast.For):
        for node in delivery.statement.body:
            if isinstance(node, ast.Assign) and re.search(r"\.(to|cuda)\(", ast.unparse(node)):
                return delivery.of(node)
    return None
