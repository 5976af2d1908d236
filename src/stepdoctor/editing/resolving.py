"""Turns the changes of a diagnosis into the edits of a report."""

import ast
import os
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import takewhile
from operator import eq

from stepdoctor.editing.change import Alternative, Change, Repair
from stepdoctor.editing.document import Document, Draft, Splice, Unsafe, parsed
from stepdoctor.editing.names import other_cells, unbound
from stepdoctor.facts.location import compiled_quietly
from stepdoctor.findings import Edit, Replacement
from stepdoctor.findings.applying import is_installed
from stepdoctor.findings.credentials import masked

_MOST_EDITS = 6  # Each costs `fix` a run of the script.
_REMEMBERED = 256


class Resolver:
    """Resolves each change once, as a rule may yield it in every step."""

    def __init__(self, path: Callable[[str], str] = str) -> None:
        """`path` gives a file's name in the report."""
        self._path = path
        self._cached = lru_cache(_REMEMBERED)(self._edit)

    def edits(self, alternatives: Iterable[Alternative]) -> list[Edit]:
        found: list[Edit] = []
        for each in filter(None, alternatives):
            try:
                edit = self._cached(each if isinstance(each, Change) else Repair("", *each))
            except Exception:  # The finding is worth more than its edit.
                if os.environ.get("STEPDOCTOR_DEBUG"):
                    raise
                continue
            if edit and all(edit.replacements != other.replacements for other in found):
                found.append(edit)
            if len(found) == _MOST_EDITS:
                break
        return found

    def _edit(self, change: Change) -> Edit | None:
        draft = Draft()
        replacements: list[Replacement] = []
        try:
            description = change.make(draft)
            for document, splices in draft.splices.items():
                splices.sort(key=lambda each: (each.start, each.end, not each.follows))
                _check(document, _spliced(document.text, splices))
                replacements += _replacements(document, splices, self._path(document.file))
        except Unsafe:
            return None
        return Edit(description, replacements) if replacements else None


def _spliced(text: str, splices: Iterable[Splice], start: int = 0, end: int | None = None) -> str:
    pieces = []
    for each in splices:
        if each.start < start:
            raise Unsafe
        pieces += [text[start : each.start], each.text]
        start = each.end
    return "".join(pieces) + text[start:end]


def _check(document: Document, new: str) -> None:
    """The file is the user's own, still compiles, and reads no name that it lacks."""
    if is_installed(document.file):
        raise Unsafe
    if not document.is_python:
        return
    if (tree := parsed(new)) is None:
        raise Unsafe
    try:
        compiled_quietly(tree, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    except SyntaxError:
        raise Unsafe from None
    lacking = {name for _, name in unbound(tree) - unbound(document.tree)}
    if lacking - other_cells(document).keys():
        raise Unsafe


def _replacements(document: Document, splices: list[Splice], path: str) -> Iterator[Replacement]:
    """One for each group of splices that share lines."""
    groups: list[tuple[int, int, list[Splice]]] = []
    for each in splices:
        first = bisect_right(document.starts, each.start - each.follows)
        last, own = max(first, bisect_right(document.starts, each.end - 1)), [each]
        if groups and first <= groups[-1][1]:
            first, before, own = groups.pop()
            last, own = max(last, before), [*own, each]
        groups.append((first, last, own))
    cell = re.fullmatch(r"(.*):cell (\d+)", path)
    for first, last, own in groups:
        start, end = document.starts[first - 1], document.starts[last]
        old, new = document.text[start:end], _spliced(document.text, own, start, end)
        if old == new:
            continue
        head, tail = own[0].start - start, end - own[-1].end
        # What stays is left out, since it may hold a credential, or another finding's edit.
        was, now = old[head : len(old) - tail], new[head : len(new) - tail]
        same = _common(was, now)
        head, tail = head + same, tail + _common(was[same:][::-1], now[same:][::-1])
        text = new[head : len(new) - tail]
        if masked(new)[head : len(new) - tail] != text:
            raise Unsafe
        file, number = (cell[1], int(cell[2])) if cell else (path, None)
        yield Replacement(file, first, old, (head, len(old) - tail), text, number)


def _common(first: str, second: str) -> int:
    """The length of the whole words and signs that both start with."""
    words = (re.findall(r"[\w.]+|\W", text) for text in (first, second))
    return sum(len(one) for one, _ in takewhile(lambda pair: eq(*pair), zip(*words, strict=False)))
