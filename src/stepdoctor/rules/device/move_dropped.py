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

from stepdoctor.analysis.syntax import names_in
from stepdoctor.editing import (
    Assign,
    Change,
)
from stepdoctor.facts import Location, Trace, TracedTensor
from stepdoctor.rules.base import Diagnosis, Rule
from stepdoctor.rules.device._misplaced import LOOKALIKES, MismatchHandler, MisplacedTensor

_MOST_REMEMBERED = 64
"""Each keeps the records of its ancestors alive."""


class MoveDropped(MismatchHandler, Rule):
    explains = (*LOOKALIKES, "device-mismatch", "left-out-of-move", "model-not-moved")

    def __init__(self) -> None:
        self._dropped: deque[TracedTensor] = deque(maxlen=_MOST_REMEMBERED)

    def on_trace(self, trace: Trace) -> None:
        for value in trace.values:
            is_move = value.op in ("to", "cuda") and value.inputs and not value.by_library
            if is_move and value.device != value.inputs[0].device and value.location:
                # A module's `to` calls its tensors' `to`, from a line that looks the same.
                is_modules = value.inputs[0].parameter is not None and not value.grad_enabled
                if _moved_by(value.location.statement) and not is_modules:
                    self._dropped.append(value)

    def diagnose(self, misplaced: MisplacedTensor) -> Diagnosis | None:
        history, device = misplaced.history, misplaced.device
        by_modules = {move.location for move in misplaced.state.moves.values()}
        traced = (m for m in self._dropped if m.inputs[0] in history and m.device != device)
        own = (move.location for move in traced if move.location not in by_modules)
        location = next(own, None) or next(_in_source(misplaced), None)
        if location is None or (moved := _moved_by(location.statement)) is None:
            return None
        name, statement = ast.unparse(moved), ast.unparse(location.statement or moved)
        return Diagnosis(
            "error",
            location,
            message=f"`{name}` stays on {device}: the result of moving it is thrown away",
            label="returns a copy, which is dropped",
            evidence=["a tensor's `to` and `cuda` are not in-place, unlike a module's"],
            fix=f"assign the result: `{name} = {statement}`",
            edits=[[_assigned(at) for at in _with_neighbours(location)]],
        )


def _moved_by(statement: ast.stmt | None) -> ast.expr | None:
    match statement:
        case ast.Expr(ast.Tuple([call, *_]) | ast.ListComp(call) | call):
            match call:
                case ast.Call(ast.Attribute(moved, "to" | "cuda")):
                    return moved
    return None


def _in_source(misplaced: MisplacedTensor) -> Iterator[Location]:
    """Moves that the trace missed, whose tensor is the misplaced one or is in the failing line."""
    for scope in misplaced.state.scopes:
        used = names_in(scope.location.node) if misplaced.is_untraced else []
        there = {name: v for name, v in scope.variables.items() if v.device == misplaced.device}
        for location in scope.location.nearby(lambda statement: _moved_by(statement) is not None):
            for name in names_in(_moved_by(location.statement)):
                if name in there and (there[name].is_operand or name in used):
                    yield location


def _with_neighbours(move: Location) -> Iterator[Location]:
    """The inputs and the labels are usually moved on neighbouring lines."""
    moves = {at.line: at for at in move.nearby(lambda node: _moved_by(node) is not None)}
    line = move.line
    while line in moves:
        yield moves[line]
        line = moves[line].end_line + 1


def _assigned(move: Location) -> Change | None:
    match move.statement:
        case ast.Expr(ast.Tuple(calls)):
            moved = [_moved_by(ast.Expr(call)) for call in calls]
            return (
                Assign(move, ", ".join(ast.unparse(m) for m in moved if m)) if all(moved) else None
            )
        case ast.Expr(ast.Call() as call):
            return Assign(move.of(call))
    return None
