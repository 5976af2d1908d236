"""The edits for a graph that is used again after backward or an update."""

import ast
from collections.abc import Iterator
from functools import partial
from textwrap import indent

from stepdoctor.analysis.calls import first_input, in_order
from stepdoctor.analysis.syntax import names_in, stored_in
from stepdoctor.editing import (
    Alternative,
    Change,
    Code,
    Delete,
    Insert,
    Move,
    RemoveArgument,
    Replace,
    function,
    loop,
    part,
)
from stepdoctor.editing.blocks import Repeat
from stepdoctor.editing.searching import (
    after_loops,
    block_of,
    call_of,
    frame_beside,
    holds,
    parent,
    reads_of,
)
from stepdoctor.facts import (
    Crash,
    Location,
    OptimizerStep,
    TracedBackward,
    TracedTensor,
    graph_of,
    reached_parameters,
)


def carried_edits(crash: Crash) -> list[Alternative]:
    """For values from before the last backward call, which this loss is computed from."""
    loss, previous = first_input(crash.call), crash.previous_backward
    if loss is None or not isinstance(previous, TracedBackward) or previous.root is None:
        return []
    last = previous.root.serial
    new = in_order(value for value in graph_of(loss) if value.serial > last)
    uses: dict[TracedTensor, TracedTensor] = {}
    for use in new:
        for old in use.inputs:
            if old.requires_grad and not old.parameter and old.serial <= last:
                uses.setdefault(old, use)
    if not uses:
        return []
    old, use = next(iter(uses.items()))
    # A carried value is computed again in each step, though this loss need not use the new one.
    is_redone = any(
        value.site == old.site for value in (*new, *crash.recent) if value.serial > last
    )
    ways = _restarted(uses, new, crash) if is_redone else _recomputed(old, use)
    retains = part(crash.location, "retain_graph")
    extra = [RemoveArgument(crash.location, "retain_graph")] if retains else []
    return [[*way, *extra] for way in ways]


def _restarted(
    uses: dict[TracedTensor, TracedTensor], new: list[TracedTensor], crash: Crash
) -> Iterator[list[Change | None]]:
    """A running sum starts afresh in each step, and a state is detached between steps."""
    old, use = next(iter(uses.items()))
    if (store := _growing_list(use)) and (backward := frame_beside(crash.stack, store)):
        yield [Insert(Code("$store.clear()", store=store), after=backward)]
    for at in old.stack:
        taken, backward = frame_beside(use.stack, at), frame_beside(crash.stack, at)
        names = _carried_names(at, taken)
        # A function's own variable does not outlast the call.
        if not names or not (backward or "." in names[0]):
            continue
        name, is_pair = names[0], len(names) == 1 and len(uses) > 1
        form = "{0} = tuple(each.detach() for each in {0})" if is_pair else "{0} = {0}.detach()"
        code = "\n".join(map(form.format, names))
        if backward and old.op == "add" and old.numel == 1:
            yield [Move(next(at.nearby(partial(_starts, name)), None), first_in=loop(backward))]
        if backward:
            yield [Insert(code, after=backward)]
        elif loop(at) or sum((v.site, v.output) == (old.site, old.output) for v in new) <= 1:
            guarded = f"if {name} is not None:\n" + indent(code, "    ")
            yield [Insert(guarded, before=after_loops(taken, None))]
        return


def _growing_list(use: TracedTensor) -> Location | None:
    """`losses` in `torch.stack(losses)`, if the script appends to it."""
    given = part(call_of(use.location, "stack", "cat", "sum"), 0)
    appends = (stored_in(node) for node in given.source.statements) if given else ()
    is_filled = given and any(
        ast.unparse(store) == given.code for store, _ in filter(None, appends)
    )
    return given if is_filled else None


def _carried_names(made: Location, taken: Location | None) -> list[str]:
    """The variables that one statement assigns, and that the other reads in the next turn."""
    statement = made.statement
    if isinstance(statement, ast.AugAssign):
        return [ast.unparse(statement.target)]
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    names = dict.fromkeys(name for each in targets for name in names_in(each) if name != "self")
    return [name for name in names if _reads(taken, name)]


def _reads(at: Location | None, name: str) -> bool:
    return bool(at and at.statement and reads_of(name, at.of(at.statement)))


def _starts(name: str, node: ast.stmt) -> bool:
    is_assigned = isinstance(node, ast.Assign) and list(map(ast.unparse, node.targets)) == [name]
    return is_assigned and name not in names_in(getattr(node, "value", None))


def _recomputed(old: TracedTensor, use: TracedTensor) -> Iterator[list[Change | None]]:
    """A value from before the loop is computed in it, or detached if it is not being trained."""
    read = [at for at in reversed(old.stack) if _is_read(at, use)]
    made = next((at for at in read if at.target().startswith("self.")), next(iter(read), None))
    if made is None:
        return
    if not any(p.optimized for p in reached_parameters(old)):
        yield [Replace(part(made, "value"), "$it.detach()")]
    elif taken := frame_beside(use.stack, made):
        steps = (frame_beside(v.stack, made) for v in in_order(graph_of(old)) if not v.parameter)
        statements = dict.fromkeys(at.statement for at in steps if at)
        start = loop(taken)
        yield [Move(made.of(each), first_in=start) for each in statements if each]
    elif made.scope and made.scope.name == "__init__":
        owner = parent(function(made))
        reads = reads_of(made.target(), made.of(owner)) if isinstance(owner, ast.ClassDef) else []
        value = Code("$value", value=part(made, "value"))
        yield [Delete(made), *(Replace(at, value) for at in reads)]


def _is_read(made: Location, use: TracedTensor) -> bool:
    name = made.target()
    is_near = name.startswith("self.") or frame_beside(use.stack, made) is not None
    return is_near and any(_reads(at, name) for at in use.stack)


def forward_after(step: OptimizerStep, crash: Crash) -> Alternative:
    """The part of the second loss that uses the updated weights is computed after the update."""
    loss, previous = first_input(crash.call), crash.previous_backward
    update = next(filter(None, (frame_beside(step.stack, at) for at in crash.stack)), None)
    first = previous.root if isinstance(previous, TracedBackward) else None
    if loss is None or first is None or update is None:
        return None
    held, stale = set(step.optimizer.parameters), set[TracedTensor]()
    for value in in_order(graph_of(loss)):
        if any(source.parameter in held or source in stale for source in value.inputs):
            stale.add(value)
    made, shared = (
        [frame_beside(value.stack, update) for value in values]
        for values in (stale, graph_of(first))
    )
    earlier = [each for each in block_of(update) if each.end_line < update.line]
    changes: list[Change] = []
    for each in earlier:
        if any(holds(each, at) for at in made):
            assigned = each.target()
            is_needed = any(holds(each, at) for at in shared) or any(
                reads_of(assigned, later) and not any(holds(later, at) for at in made)
                for later in earlier
                if later.line > each.line
            )
            changes.append(Repeat(each, update) if is_needed else Move(each, after=update))
    return changes
