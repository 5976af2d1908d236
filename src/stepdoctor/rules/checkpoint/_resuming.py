"""The edit that saves the state of an optimizer and its scheduler, and loads it on resuming."""

import ast
from collections.abc import Mapping

from stepdoctor.editing import Alternative, Change, Code, Insert, Replace, part, variable
from stepdoctor.editing.anchors import later
from stepdoctor.facts import Location, Stack, innermost


def with_state(
    parts: Mapping[str, Stack], save: Location | None, load: Location | None, read: Location | None
) -> Alternative:
    """`parts` are where the objects were made whose state is not loaded."""
    state = part(load, 0)
    if not parts or load is None or state is None:
        return None
    names = {kind: variable(made) for kind, made in parts.items()}
    keys = {kind: _key_for(names[kind], save or load) for kind in parts}
    lacking = ", ".join(f'"{kind}": ${kind}.state_dict()' for kind in parts if not keys[kind])
    changes: list[Change] = []
    where: Location | None
    if isinstance(state.node, ast.Subscript):
        source, where = "$source", state.of(state.node.value)
        if lacking:
            changes.append(Replace(part(save, 0), Code(f"$it | {{{lacking}}}", **names)))
    else:  # Other readers of the file expect the weights alone.
        source, where = 'torch.load(str($source) + ".state")', part(read, 0)
        code = Code(f'torch.save({{{lacking}}}, str($1) + ".state")', **names)
        changes.append(Insert(code, after=save))
    lines = [f'${kind}.load_state_dict({source}["{keys[kind] or kind}"])' for kind in parts]
    last, test = later(load, *map(innermost, parts.values())), None
    if last is not load and (test := _test_around(load)):
        lines = ["if $test:", *(f"    {line}" for line in lines)]
    return [*changes, Insert(Code("\n".join(lines), source=where, test=test, **names), after=last)]


def _key_for(names: tuple[Location, ...], near: Location) -> str:
    """The key under which the script saves this object's state, if it does."""
    saved = {f"{name.code}.state_dict()" for name in names}
    for node in near.source.nodes:
        if isinstance(node, ast.Dict):
            for key, value in zip(node.keys, node.values, strict=True):
                if isinstance(key, ast.Constant) and ast.unparse(value) in saved:
                    return str(key.value)
    return ""


def _test_around(load: Location) -> Location | None:
    """`resume` in the `if resume:` whose body holds the load."""
    tests = load.nearby(lambda node: isinstance(node, ast.If) and load.statement in node.body)
    return next((at.of(at.node.test) for at in tests if isinstance(at.node, ast.If)), None)
