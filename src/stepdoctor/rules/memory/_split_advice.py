"""Writes the use of `SplitBackward` in the script's own names."""

import ast
import copy

from stepdoctor.analysis.syntax import loop_around, names_in, words_in
from stepdoctor.editing import Alternative, Delete, Insert, Repair, loop
from stepdoctor.facts import Crash, Location, OomState, Scope

_LONGEST = 120
"""A longer expression would bury the advice."""
_FETCHES = {"to", "cuda", "next", "torch", "float", "long", "view", "reshape", "len", "time"}


def split_backward_for(crash: Crash, oom: OomState) -> tuple[str, Alternative]:
    """In words, and as an edit."""
    model = oom.model.name if oom.model else "model"
    scaler, call, code = "", "loss = backward(loss_fn, *batch)", ""
    for scope in crash.devices.scopes if crash.devices else ():
        if (found := _loss_of(scope.location)) and (batch := _batch_in(found[1], scope, oom)):
            name, expression, scaler, steps = found
            model = _first_to_take(batch[0], expression) or model
            text, rows = ast.unparse(expression), ", ".join(batch)
            function = f"lambda {rows}: {text}" if len(text) <= _LONGEST else "loss_fn"
            call = f"{name} = backward({function}, {rows})"
            code = _as_function(steps, name, rows) if steps else ""
            break
    arguments = f"{model}, scaler={scaler}" if scaler else model
    made = f"backward = stepdoctor.SplitBackward({arguments})"
    words = f"make `{made}` once, and replace the forward and backward calls with `{call}`"
    if not code:
        return words, None
    return words, Repair(
        "run the batch in pieces, with `SplitBackward`",
        Insert(made, before=loop(steps[-1], -1) or steps[-1]),
        Insert(code, after=steps[-1]),
        *map(Delete, steps),
    )


def _as_function(steps: list[Location], loss: str, rows: str) -> str:
    """The forward statements as `loss_fn`. It also returns the scores, if the script reads them."""
    *forward, backward = steps
    later = backward.nearby(lambda node: node.lineno > backward.line)
    block = loop_around(backward)
    read = {n for at in later if loop_around(at) is block for n in names_in(at.statement)}
    results = ", ".join(
        dict.fromkeys([loss, *(at.target() for at in forward if at.target() in read)])
    )
    body = [*(ast.unparse(at.statement) for at in forward if at.statement), f"return {results}"]
    lines = [f"def loss_fn({rows}):", *(f"    {line}" for line in body)]
    return "\n".join([*lines, f"{results} = backward(loss_fn, {rows})"])


def _loss_of(running: Location) -> tuple[str, ast.expr, str, list[Location]] | None:
    """The loss's name, whole expression and scaler, in the loop or function that is running.

    Also the statements that they stand for, if the last of those is the backward call.
    """
    block = loop_around(running) or running.scope
    first, last = (block.lineno, block.end_lineno or 0) if block else (0, len(running.source.lines))
    simple = running.nearby(lambda s: first < s.lineno <= last and not hasattr(s, "body"))
    known: dict[str, ast.expr] = {}
    found: tuple[str, ast.expr, str, list[Location]] | None = None
    steps: list[Location] = []
    for location in simple:
        match location.statement:
            case ast.Expr(ast.Call(ast.Attribute(loss, "backward"), given)):
                scaler = ""
                match loss:
                    case ast.Call(ast.Attribute(owner, "scale"), [scaled]):
                        scaler, loss = ast.unparse(owner), scaled
                    case _ if given and ast.unparse(given[0]) in known:
                        loss = given[0]  # As in `accelerator.backward(loss)`.
                name = loss.id if isinstance(loss, ast.Name) else "loss"
                steps = _leading_to(location, steps) if isinstance(loss, ast.Name) else []
                return name, _expanded(loss, known), scaler, steps
            case ast.Assign([ast.Name(name)], value) if _is_computed(value, known):
                known[name] = _expanded(value, known)
                found = (name, known[name], "", []) if "loss" in name.lower() else found
                steps.append(location)
    return found


def _leading_to(backward: Location, assignments: list[Location]) -> list[Location]:
    steps, needed = [backward], set(names_in(backward.node))
    for at in reversed(assignments):
        if at.target() in needed:
            steps.insert(0, at)
            needed.update(names_in(at.node))
    return steps


def _is_computed(value: ast.expr, known: dict[str, ast.expr]) -> bool:
    """It is part of the forward pass, and not of fetching the batch."""
    calls = (node for node in ast.walk(value) if isinstance(node, ast.Call))
    computes = any(_FETCHES.isdisjoint(words_in(call.func)) for call in calls)
    return computes or not known.keys().isdisjoint(names_in(value))


def _expanded(expression: ast.expr, known: dict[str, ast.expr]) -> ast.expr:
    class Inliner(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return known.get(node.id, node)

    expanded: ast.expr = Inliner().visit(copy.deepcopy(expression))
    return expanded


def _batch_in(expression: ast.expr, scope: Scope, oom: OomState) -> list[str]:
    """The variables in it that have one row for each sample, as they appear."""
    nodes = [node for node in ast.walk(expression) if isinstance(node, ast.Name)]
    names = [node.id for node in sorted(nodes, key=lambda node: (node.lineno, node.col_offset))]
    data = {
        name: variable.shape[0]
        for name in names
        if (variable := scope.variables.get(name)) and variable.shape and not variable.requires_grad
    }
    rows = oom.rows if oom.rows in data.values() else max(data.values(), default=0)
    return [name for name, length in data.items() if length == rows]


def _first_to_take(data: str, expression: ast.expr) -> str | None:
    """The model as this function names it: the one thing that is called on the data."""
    calls = (node for node in ast.walk(expression) if isinstance(node, ast.Call))
    takers = (call.func for call in calls if data in map(ast.unparse, call.args[:1]))
    callees = {callee.id for callee in takers if isinstance(callee, ast.Name)}
    return callees.pop() if len(callees) == 1 else None
