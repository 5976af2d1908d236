"""`# stepdoctor: ignore` comments."""

import re

from stepdoctor.facts import Place

_COMMENT = re.compile(r"#.*?\bstepdoctor:\s*ignore(?![\w-])\s*(?:\[([^\]]*)\])?")


def is_ignored_at(place: Place, rule: str) -> bool:
    for line in place.statement_lines():
        for match in _COMMENT.finditer(line):
            if match[1] is None or rule in re.split(r"[\s,]+", match[1]):
                return True
    return False
