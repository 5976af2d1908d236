"""Finds in the source what an adapter's edit needs, where the run has kept no record of it."""

import ast
import re

from stepdoctor.facts import Location


def assigned(near: Location | None, pattern: str) -> tuple[Location, ...]:
    """The variables of this file whose value's text matches, from the top."""
    found = [
        near.of(node.targets[0])
        for node in (near.source.statements if near else ())
        if near and isinstance(node, ast.Assign) and re.match(pattern, ast.unparse(node.value))
    ]
    return tuple(sorted(found, key=lambda at: at.line))


def later(*places: Location | None) -> Location | None:
    """The one that runs last, as far as the text tells. All must be known, and in one file."""
    known = [at for at in places if at]
    if len(known) < len(places) or len({at.file for at in known}) != 1:
        return None
    return max(known, key=lambda at: at.line)
