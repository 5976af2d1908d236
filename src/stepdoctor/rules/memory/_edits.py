"""Edits that let go of memory."""

import ast
import re
from collections.abc import Collection
from dataclasses import dataclass

from stepdoctor.analysis.syntax import names_in, stored_in
from stepdoctor.editing import Alternative, Change, Replace, With, function, loop
from stepdoctor.editing.document import Draft, Splice, Unsafe, located
from stepdoctor.editing.statements import indented, lines_of, margin_of
from stepdoctor.facts import Location

_FLAG = "is_out_of_memory"
_PAIRS = (
    r"\((?P<a>[\w.]+?)(\[:, None(, :)?\]|\.unsqueeze\(1\))"
    r" - (?P<b>[\w.]+?)(\[None(, :)*\]|\.unsqueeze\(0\))?\)"
)
_LAST = r"\((dim=)?(-1|2)\)"
_DISTANCES = {
    rf"{_PAIRS}\.norm\(dim=(-1|2)\)": "",
    rf"torch(\.linalg)?\.norm{_PAIRS[:-2]}, dim=(-1|2)\)": "",
    rf"({_PAIRS}(\.pow\(2\)|\.square\(\)))\.sum{_LAST}": ".square()",
    rf"\({_PAIRS} \*\* 2\)\.sum{_LAST}": ".square()",
}
"""Ways to write all distances by broadcasting, and what each adds to `torch.cdist`."""


def kept_item(statement: ast.AST | None) -> ast.expr | None:
    """What a statement stores, collects or adds to a total."""
    if stored := stored_in(statement):
        return stored[1]
    match statement:
        case ast.Assign([total], ast.BinOp(left, ast.Add(), right)):
            return right if ast.unparse(left) == ast.unparse(total) else None
    nodes = ast.walk(statement or ast.Pass())
    return next((n.elt for n in nodes if isinstance(n, ast.ListComp | ast.GeneratorExp)), None)


def kept_as(at: Location | None, suffix: str, names: Collection[str] = ()) -> list[Change | None]:
    """Add a call to what a statement keeps; in a tuple or a dict, to the parts with these names."""
    if at is None or (item := kept_item(at.statement)) is None:
        return [None]
    parts = getattr(item, "elts", None) or getattr(item, "values", None) or [item]
    named = [each for each in parts if isinstance(each, ast.Name) and each.id in names]
    plain = (ast.Constant, ast.JoinedStr)
    return [
        Replace(at.of(each), "$it" + suffix.removeprefix(".detach()" * _is_detached(each)))
        for each in named or parts
        if not isinstance(each, plain) and not ast.unparse(each).endswith((".item()", ".cpu()"))
    ]


def _is_detached(item: ast.expr) -> bool:
    return ".detach()" in ast.unparse(item)


def without_gradients(at: Location | None) -> list[Alternative]:
    """The widest of its function, its loop and its statement that trains nothing."""
    blocks = (each for each in (function(at), loop(at), at) if each and each.node)
    idle = (each for each in blocks if "backward" not in ast.unparse(each.node or ast.Pass()))
    return [With(each, "torch.no_grad()") for each in idle]


def with_cdist(at: Location | None) -> Alternative:
    calls = ast.walk(at.statement) if at and at.statement else ()
    for node in (each for each in calls if isinstance(each, ast.Call)):
        for pattern, suffix in _DISTANCES.items():
            if at and (found := re.fullmatch(pattern, ast.unparse(node))):
                return Replace(at.of(node), f"torch.cdist({found['a']}, {found['b']}){suffix}")
    return None


@dataclass(frozen=True)
class RetryAfterHandler(Change):
    """The `except` block sets a flag, and the retry in it follows the `try` statement."""

    retry: Location

    def make(self, draft: Draft) -> str:
        document, node = located(self.retry)
        around = list(document.around(node))
        handler = next(each for each in around if isinstance(each, ast.ExceptHandler))
        attempt, inner = document.parents[handler], around[: around.index(handler)]
        while isinstance(inner[-1], ast.If):  # Such as a test of the error's text.
            inner.pop()
        retry = inner[-1]
        if not isinstance(attempt, ast.Try) or not isinstance(retry, ast.stmt) or attempt.finalbody:
            raise Unsafe
        block = document.block(retry)
        moved = block[block.index(retry) :]
        if any(handler.name in names_in(each) or isinstance(each, ast.Raise) for each in moved):
            raise Unsafe
        starts, (first, last) = document.starts, lines_of(document, attempt)
        start = starts[lines_of(document, retry)[0] - 1]
        end = starts[lines_of(document, moved[-1])[1]]
        outer, margin = margin_of(document, attempt), margin_of(document, retry)
        body = indented(document.text[start:end], margin, margin_of(document, handler.body[0]))
        draft.add(
            document, Splice(starts[first - 1], starts[first - 1], f"{outer}{_FLAG} = False\n")
        )
        rest = document.text[end : starts[last]]
        new = f"{margin}{_FLAG} = True\n{rest}{outer}if {_FLAG}:\n{body}"
        draft.add(document, Splice(start, starts[last], new))
        return "retry after the `except` block has ended"
