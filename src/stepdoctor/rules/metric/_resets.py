"""Finds the totals of the script's own that nothing sets back to zero."""

import ast
import re
from collections.abc import Sequence
from dataclasses import replace

from stepdoctor.analysis.syntax import assigned_by, loop_around, names_in
from stepdoctor.analysis.wording import line
from stepdoctor.editing import Alternative, Change, Insert, Move
from stepdoctor.facts import Location
from stepdoctor.rules.base import Diagnosis
from stepdoctor.rules.metric._totals import Total, added_by, divisions, sets

_SAME_DATA = re.compile(r"perm|tqdm\(")


def _epoch_loop(total: Total) -> ast.stmt | None:
    """The loop around its own, if that only counts, and so goes over the same data each time."""
    first = total.added_at.scope.lineno if total.added_at.scope else 0
    for node in reversed(total.added_at.source.statements):
        is_around = first < node.lineno < total.loop.lineno <= (node.end_lineno or 0)
        if is_around and isinstance(node, ast.For):
            counts = isinstance(node.iter, ast.Call) and "range(" in ast.unparse(node.iter)
            used = {part.id for part in ast.walk(total.loop.iter) if isinstance(part, ast.Name)}
            is_new_data = ast.unparse(node.target) in used or not used.isdisjoint(_renewed(node))
            return node if counts and not is_new_data else None
    return None


def _renewed(loop: ast.For) -> set[str]:
    """The variables that it gives new data, as for an episode or a fold, and not a new order."""
    given = (node for node in ast.walk(loop) if isinstance(node, ast.Assign))
    new = (node for node in given if not _SAME_DATA.search(ast.unparse(node.value)))
    return {ast.unparse(target) for node in new for target in assigned_by(node)}


def _is_reported(total: Total) -> bool:
    """It is divided as the mean of one pass. A loss over all steps so far is a common log line."""
    return any(total.is_hits or _is_by_length(node) for node in divisions(total))


def _is_by_length(division: ast.BinOp) -> bool:
    match division:
        case ast.BinOp(ast.Name(), _, ast.Call(ast.Name("len"))):
            return True
    return False


def is_never_set(total: Total) -> bool:
    epochs = _epoch_loop(total)
    if epochs is None or not _is_reported(total):
        return False
    return not sets(epochs, total.name)


def never_set(total: Total, step: int) -> Diagnosis:
    zeroed = [
        total.added_at.of(node)
        for node in total.added_at.source.statements
        if isinstance(node, ast.Assign) and node.lineno < total.loop.lineno
        if sets(node, total.name) and total.added_at.of(node).scope is total.added_at.scope
    ]
    start = max(zeroed, key=lambda location: location.line, default=None)
    return Diagnosis(
        "warning",
        start or total.added_at,
        message=f"`{total.name}` is never reset, so it accumulates over all epochs",
        label="set once, before the first epoch" if start else "only ever grows",
        evidence=[f"{line(total.added_at)} adds to it, and each epoch reports it"],
        fix=f"set `{total.name}` to 0 at the start of each epoch, with any count that divides it",
        related=[(total.added_at, "added here")],
        step=step,
        edits=[_zeroed_before(total, _epoch_loop(total))],
    )


def _zeroed_before(total: Total, epochs: ast.stmt | None) -> Alternative:
    """Start its loop's totals and counts at zero. A count that the loop reads outlasts it."""
    at, loop = total.added_at, total.added_at.of(total.loop)
    additions = {node: added[0] for node in ast.walk(total.loop) if (added := added_by(node))}
    own = {part for node in additions for part in ast.walk(node)}
    read = {n.id for n in ast.walk(total.loop) if isinstance(n, ast.Name) and n not in own}
    divided = {
        name
        for each in additions.values()
        for node in divisions(replace(total, name=each))
        for name in names_in(node)
    }
    divisors = {name for node in divisions(total) for name in names_in(node)}
    names = [
        name
        for name in dict.fromkeys(additions.values())
        if name in divisors | (divided - read) and not (epochs and sets(epochs, name))
    ]
    changes: list[Change] = []
    for start in at.nearby(lambda node: isinstance(node, ast.Assign)) if epochs else ():
        given = set(map(ast.unparse, assigned_by(start.statement)))
        if start.line < loop.line and given <= set(names):
            changes.append(Move(start, before=loop))
            names = [name for name in names if name not in given]
    return [*changes, *(Insert(f"{name} = 0", before=loop) for name in names)]


def shared_by_hand(total: Total, step: int, training_loops: set[ast.stmt]) -> Diagnosis | None:
    """An evaluation adds to a total that an earlier loop, which trains, has filled."""
    if total.value.grad_enabled or not _is_reported(total):
        return None
    at = total.added_at
    earlier = [
        node
        for node in at.source.statements
        if node.lineno < (total.loop.end_lineno or 0) and node is not at.node
        if not hasattr(node, "body") and at.of(node).scope is at.scope
        if sets(node, total.name) or (added_by(node) or ("",))[0] == total.name
    ]
    last = max(earlier, key=lambda node: node.lineno, default=None)
    loop = loop_around(at.of(last)) if last and added_by(last) else None
    if last is None or loop is None or (loop.end_lineno or 0) >= total.loop.lineno:
        return None
    if loop not in training_loops and ".backward(" not in ast.unparse(loop):
        return None
    fix = f"set `{total.name}` to 0 before the validation loop, or use another variable"
    return mixed_with_training(
        total.name, at, at.of(last), fix, [_zeroed_before(total, None)], step
    )


def mixed_with_training(
    name: str,
    evaluation: Location,
    training: Location,
    fix: str,
    edits: Sequence[Alternative],
    step: int | None = None,
) -> Diagnosis:
    return Diagnosis(
        "warning",
        evaluation,
        message=f"`{name}` accumulates the batches of both training and validation",
        label="adds to the totals of training",
        evidence=[f"nothing resets it between {line(training)} and this loop"],
        fix=fix,
        related=[(training, "updated in training")],
        step=step,
        edits=edits,
    )
