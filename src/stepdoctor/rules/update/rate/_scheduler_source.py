"""What the source says of a scheduler: where it is stepped, and how its length is written."""

import ast
import re
from collections.abc import Iterator

from stepdoctor.analysis.syntax import statements_near, words_in
from stepdoctor.facts import Location, SchedulerInfo, UpdateHistory


def _name_of(scheduler: SchedulerInfo) -> str:
    return scheduler.assigned_name("").rpartition(".")[2]


def step_calls(
    history: UpdateHistory, scheduler: SchedulerInfo
) -> Iterator[tuple[Location, ast.Call]]:
    """The statements that step it, as far as its name tells."""
    for statement in statements_near([*history.stepped_at, scheduler.location]):
        match statement.node:
            case ast.Call(ast.Attribute(owner, "step")) as call:
                if _name_of(scheduler) in words_in(owner):
                    yield statement, call


def is_unused(history: UpdateHistory, scheduler: SchedulerInfo) -> bool:
    """Its variable is neither stepped nor passed on, so that no run can step it."""
    location, name = scheduler.location, _name_of(scheduler)
    if location is None or not name or name != scheduler.assigned_name(""):
        return False
    nodes = location.source.nodes
    reads = sum(isinstance(n, ast.Name) and n.id == name and type(n.ctx) is ast.Load for n in nodes)
    looks = sum(isinstance(n, ast.Attribute) and ast.unparse(n.value) == name for n in nodes)
    return reads == looks and not any(step_calls(history, scheduler))


def is_computed(scheduler: SchedulerInfo) -> bool:
    """Its length is written as a product, or from a loader's length or a count of steps."""
    code = scheduler.location.code.partition("(")[2] if scheduler.location else ""
    return bool(re.search(r"\*|len\(|(steps|batches|iters)\b(?!=)", code, re.IGNORECASE))


def loops_around(history: UpdateHistory) -> list[ast.For]:
    """Those around the update in its own function, outermost first."""
    return [
        node
        for at in history.stepped_at[:1]
        for node in at.source.statements
        if isinstance(node, ast.For) and node.lineno < at.line <= (node.end_lineno or 0)
    ]


def has_length_of_outer_loop(history: UpdateHistory, scheduler: SchedulerInfo) -> bool:
    """It was given the very expression that counts the epochs."""
    call = scheduler.location.node if scheduler.location else None
    if not isinstance(call, ast.Call):
        return False
    given = {ast.unparse(arg) for arg in (*call.args, *(each.value for each in call.keywords))}
    outer = (loop.iter for loop in loops_around(history)[:-1])
    return any(
        isinstance(c, ast.Call) and given & set(map(ast.unparse, c.args[-1:])) for c in outer
    )
