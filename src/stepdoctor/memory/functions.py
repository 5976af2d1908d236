"""What a function leads to, as far as its code and closure tell."""

import dis
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from stepdoctor.patching.frames import is_users_file

MOST_ITEMS = 10_000  # A longer container is a data set.
MOST_FOLLOWED = 256  # The items of a longer one are data, with no state of their own.
_ASSIGNMENTS = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")
_LOADS = ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF")


class Names(NamedTuple):
    """The globals, attributes and variables that code names, with its inner functions."""

    used: tuple[str, ...]
    assigned: frozenset[str]
    advanced: frozenset[str]
    """`it` in `next(it)` and in `next(self.it)`."""


@lru_cache(maxsize=1024)
def names_in(code: CodeType) -> Names:
    inner = [names_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    assigned, advanced, is_in_next = set(), set(), False
    for instruction in dis.get_instructions(code):
        if instruction.opname in _ASSIGNMENTS:
            assigned.add(instruction.argval)
        elif is_in_next and instruction.opname in _LOADS:
            advanced.add(instruction.argval)
        is_in_next = instruction.argval == "next" or (is_in_next and instruction.opname != "CALL")
    return Names(
        tuple(dict.fromkeys(chain(code.co_names, *(each.used for each in inner)))),
        frozenset(assigned.union(*(each.assigned for each in inner))),
        frozenset(advanced.union(*(each.advanced for each in inner))),
    )


_is_users_file = lru_cache(maxsize=1024)(is_users_file)


def is_users(function: FunctionType) -> bool:
    return _is_users_file(function.__code__.co_filename, str(function.__globals__.get("__name__")))


def content_of(cell: CellType) -> Any:
    with suppress(ValueError):  # Not assigned yet.
        return cell.cell_contents
    return None


def bound_parts(item: "MethodType | partial[Any]") -> tuple[Any, ...]:
    """Its function, and what that is given."""
    if isinstance(item, MethodType):
        return item.__self__, item.__func__
    return item.func, *item.args, *item.keywords.values()
