"""The result of a tensor's `.cuda()` or `.to()` is thrown away.

## What it finds

A statement that moves a tensor and keeps nothing, where that tensor later meets another device.

## Why it matters

A module moves in place. A tensor does not: the call returns a copy, and the original stays where it
was.

## Example

Run with `--gpu t4`.

```diff
 model.cuda()
-x.cuda()  # found here
+x = x.cuda()
 update(F.cross_entropy(model(x), y.cuda()))
```

## Lookalikes

A dropped move that does no harm, such as a warm-up, is quiet.
"""

import ast
from collections import deque
from collections.abc import Iterator

from stepdoctor.facts import Crash, Place, Trace, Value
from stepdoctor.rules.keeping import names_in
from stepdoctor.rules.rule import Rule, Says
from stepdoctor.rules.strays import LOOKALIKES, Stray, diagnosis, stray_in

_MOST_REMEMBERED = 64


class MoveDropped(Rule):
    explains = (*LOOKALIKES, "device-mismatch", "left-out-of-move", "model-not-moved")

    def __init__(self) -> None:
        self._dropped: deque[Value] = deque(maxlen=_MOST_REMEMBERED)

    def on_trace(self, trace: Trace) -> None:
        for value in trace.values:
            is_move = value.op in ("to", "cuda") and value.inputs and not value.by_library
            if is_move and value.device != value.inputs[0].device and value.place:
                place = value.place
                # A module's `to` calls its tensors' `to`, from a line that looks the same.
                is_modules = value.inputs[0].weight is not None and not value.grad_enabled
                if _moved_by(place.statement) and not is_modules:
                    self._dropped.append(value)

    def on_crash(self, crash: Crash) -> Says:
        stray = stray_in(crash)
        if stray is None:
            return
        history = stray.history
        by_modules = {move.place for move in stray.state.moves.values()}
        traced = (
            move.place
            for move in self._dropped
            if move.inputs[0] in history
            and move.device != stray.device
            and move.place not in by_modules
        )
        place = next(traced, None) or next(_in_source(stray), None)
        if place is None or (moved := _moved_by(place.statement)) is None:
            return
        name, statement = ast.unparse(moved), ast.unparse(place.statement or moved)
        yield diagnosis(
            crash,
            stray,
            place,
            f"`{name}` stays on {stray.device}: the result of moving it is thrown away",
            "returns a copy, which is dropped",
            "a tensor's `to` and `cuda` are not in-place, unlike a module's",
            f"assign the result: `{name} = {statement}`",
        )


def _moved_by(statement: ast.stmt | None) -> ast.expr | None:
    match statement:
        case ast.Expr(ast.Tuple([call, *_]) | ast.ListComp(call) | call) if isinstance(
            call, ast.Call
        ):
            is_move = isinstance(call.func, ast.Attribute) and call.func.attr in ("to", "cuda")
            return getattr(call.func, "value", None) if is_move else None
    return None


def _in_source(stray: Stray) -> Iterator[Place]:
    """Moves that the trace missed, whose tensor is the stray or is in the failing line."""
    for scope in stray.state.scopes:
        for place in scope.place.nearby(lambda statement: _moved_by(statement) is not None):
            for name in names_in(_moved_by(place.statement)):
                variable = scope.variables.get(name)
                is_used = stray.is_untraced and name in names_in(scope.place.node)
                if (
                    variable
                    and variable.device == stray.device
                    and (variable.is_operand or is_used)
                ):
                    yield place
