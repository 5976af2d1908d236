"""Which names are in scope, and how a file calls the modules that it imports."""

import ast
import builtins
import os
import sys
from collections.abc import Iterator
from types import ModuleType

from stepdoctor.editing.document import Document, Draft, Function, Splice, Unsafe

USUAL_NAMES = {"F": "torch.nn.functional", "nn": "torch.nn", "np": "numpy"}
USUAL_NAMES |= {name: name for name in ("torch", "math", "copy", "random", "os", "itertools")}
_FROM_PACKAGES = ("transformers", "peft", "accelerate", "stepdoctor")
"""People import these packages' classes by name."""
USUAL_NAMES |= {name: name for name in _FROM_PACKAGES}

_Scope = Function | ast.Lambda | ast.ClassDef
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


def other_cells(document: Document) -> dict[str, object]:
    """The names that a notebook's cell takes from the others."""
    is_cell = not os.path.isfile(document.file)
    return dict(vars(sys.modules["__main__"])) if is_cell else {}


def imports(document: Document) -> dict[str, str]:
    """The full name of each thing that the file imports outside its functions."""
    modules = other_cells(document).items()
    found = {name: each.__name__ for name, each in modules if type(each) is ModuleType}
    for node in own_nodes(document.tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                root = alias.name.partition(".")[0]
                found[alias.asname or root] = alias.name if alias.asname else root
        elif isinstance(node, ast.ImportFrom):
            found |= {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
    return found


def as_imported(dotted: str, document: Document, node: ast.AST, draft: Draft) -> str:
    """`F.relu` as this file can write it at `node`. An import is added if it has none."""
    root, _, rest = dotted.partition(".")
    full = f"{USUAL_NAMES[root]}.{rest}"
    scopes = [each for each in document.around(node) if isinstance(each, Function | ast.Module)]
    taken = {name for each in scopes for name, n in bindings(each) if not isinstance(n, ast.alias)}
    usable = [
        name + full.removeprefix(meant)
        for name, meant in imports(document).items()
        if f"{full}.".startswith(f"{meant}.") and name not in taken
    ]
    if usable:
        return min(usable, key=len)
    package = full.partition(".")[0]
    if root in _FROM_PACKAGES:
        line, written = f"from {root} import {rest.partition('.')[0]}", rest
    elif package == "numpy":
        line, written = "import numpy as np", dotted
    else:
        line, written = f"import {package}", full
    if written.partition(".")[0] in (*taken, *imports(document)):
        raise Unsafe
    _add_import(line, document, node, draft)
    return written


def _add_import(line: str, document: Document, node: ast.AST, draft: Draft) -> None:
    """After the first imports, and never before code that prepares for them."""
    body = document.tree.body
    last: ast.stmt | None = None
    for statement in body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            last = statement
        elif last or statement in document.around(node):
            break
    last = last or (body[0] if ast.get_docstring(document.tree) is not None else None)
    first = min(n.lineno for n in (body[0], *getattr(body[0], "decorator_list", ())))
    at = document.starts[(last.end_lineno or 0) if last else first - 1]
    draft.add(document, Splice(at, at, f"{line}\n", follows=bool(last)))


def own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """Those of a scope, without the insides of the scopes in it."""
    for child in ast.iter_child_nodes(scope):
        yield child
        if not isinstance(child, _Scope | _Comprehension):
            yield from own_nodes(child)


def bindings(scope: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    for node in own_nodes(scope):
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
                yield name, node
            case ast.alias():
                yield (node.asname or node.name).partition(".")[0], node
            case ast.Global(names=names) | ast.Nonlocal(names=names):
                yield from ((name, node) for name in names)
            case _ if isinstance(own := getattr(node, "name", None), str):
                yield own, node


def unbound(
    scope: ast.AST, outer: frozenset[str] = frozenset(dir(builtins)), path: str = ""
) -> set[tuple[str, str]]:
    """The names that each function reads before anything gives them a value."""
    # An assignment takes effect after its value is computed.
    ends = {
        target: (node.end_lineno, node.end_col_offset)
        for node in own_nodes(scope)
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign)
        for targets in getattr(node, "targets", None) or [getattr(node, "target")]  # noqa: B009
        for target in ast.walk(targets)
    }
    first: dict[str, tuple[int | None, int | None]] = {}
    for name, node in bindings(scope):
        at = ends.get(node) or (getattr(node, "lineno", 0), getattr(node, "col_offset", 0))
        at = (0, 0) if isinstance(scope, _Comprehension) else at
        first[name] = min(at, first.get(name, at))
    found = set()
    for node in own_nodes(scope):
        if isinstance(node, _Scope | _Comprehension):
            found |= unbound(node, outer.union(first), f"{path}.{getattr(node, 'name', '')}")
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            is_set = node.id in first and first[node.id] <= (node.lineno, node.col_offset)
            is_outer = node.id in outer and not (node.id in first and isinstance(scope, Function))
            if not is_set and not is_outer:
                found.add((path, node.id))
    return found
