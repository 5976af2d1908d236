"""Changes that repeat a statement, or take statements out of their context."""

import ast
from dataclasses import dataclass

from stepdoctor.editing.change import Change, quoted
from stepdoctor.editing.document import Draft, Function, Splice, Unsafe, located
from stepdoctor.editing.statements import Insert, indented, lines_of, margin_of
from stepdoctor.facts import Location


@dataclass(frozen=True)
class Repeat(Change):
    """A statement stays, and a copy of it follows another."""

    at: Location | None
    after: Location | None

    def make(self, draft: Draft) -> str:
        document, node = located(self.at)
        statement = document.statement(node)
        code = indented(document.code(statement), margin_of(document, statement), "")
        return Insert(code, after=self.after).make(draft).replace("add", "repeat", 1)


@dataclass(frozen=True)
class Without(Change):
    """A decorator goes; or the statements of a `with` leave it, from the one at `first` on."""

    context: Location | None
    first: Location | None

    def make(self, draft: Draft) -> str:
        document, node = located(self.context)
        owner, starts, said = document.statement(node), document.starts, quoted(document.code(node))
        if isinstance(owner, Function):
            draft.add(document, Splice(starts[node.lineno - 1], starts[node.end_lineno or 0], ""))
            return f"remove the decorator {said}"
        if not isinstance(owner, ast.With) or len(owner.items) > 1:
            raise Unsafe
        around = list(document.around(located(self.first)[1]))
        first = next((each for each in owner.body if each in around), owner.body[0])
        is_emptied, line = first is owner.body[0], lines_of(document, first)[0]
        line = (node.end_lineno or 0) + 1 if is_emptied else line
        start, end = starts[line - 1], starts[owner.end_lineno or 0]
        margins = margin_of(document, first), margin_of(document, owner)
        text = indented(document.text[start:end], *margins)
        draft.add(document, Splice(starts[owner.lineno - 1] if is_emptied else start, end, text))
        return f"take {quoted(document.code(first))} out of {said}"
