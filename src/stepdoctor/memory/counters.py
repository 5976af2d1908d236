"""The Python values outside tensors that a function may change, such as a count of steps.

Only what the user's code names is followed: another thread may be changing the rest.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from stepdoctor.memory.functions import (
    MOST_FOLLOWED,
    MOST_ITEMS,
    bound_parts,
    content_of,
    is_users,
    names_in,
)
from stepdoctor.patching.frames import is_users_file
from stepdoctor.torch_compat.modules import forward_hooks
from stepdoctor.torch_compat.tensors import stored

_ALWAYS_CALLED = ("forward", "__call__")
_PLAIN = (str, int, float, Tensor, type(None))


def _users_methods(item: object) -> dict[str, FunctionType]:
    kind: Any = type(item)
    return _users_methods_of(kind)


@lru_cache(maxsize=1024)
def _users_methods_of(kind: type) -> dict[str, FunctionType]:
    members = {name: each for base in reversed(kind.__mro__) for name, each in vars(base).items()}
    return {name: each for name, each in members.items() if _is_users_function(each)}


def _is_users_function(item: Any) -> bool:
    if type(item) is not FunctionType:
        return False
    # A decorator's wrapper leads on to the user's function.
    is_wrapper = _is_users_function(getattr(item, "__wrapped__", None))
    return is_wrapper or is_users(item)


class Counters:
    """The present values of the variables, attributes and containers that some functions name."""

    def __init__(self, modules: Iterable[nn.Module], *functions: Any) -> None:
        self._used, self._assigned, self._advanced = set(_ALWAYS_CALLED), set[str](), set[str]()
        self._seen: set[int] = set()
        self._objects: list[Any] = []
        self._cells: dict[int, tuple[str, Any]] = {}
        self._tables: dict[int, dict[str, Any]] = {}
        self._containers: list[tuple[Any, list[Any]]] = []
        self.iterator: str | None = None
        """The name of one that they advance, which can't be undone."""
        pending = list(functions)
        for module in modules:
            pending += forward_hooks(module)
            if _users_methods(module):
                pending.append(module)
        while pending:
            for item in pending:
                if not isinstance(item, _PLAIN) and id(item) not in self._seen:
                    self._seen.add(id(item))
                    pending += self._visit(item)
            # Each function that is found may name more attributes.
            found = (member for item in self._objects for member in self._members(item))
            pending = [m for m in found if not isinstance(m, _PLAIN) and id(m) not in self._seen]
        cells = (cell for name, cell in self._cells.values() if name in self._assigned)
        self._contents = [(cell, content_of(cell)) for cell in cells]
        self._entries = [
            (table, name, table[name])
            for table in self._tables.values()
            for name in self._assigned
            if name in table
        ]

    def have_changed(self) -> bool:
        return next(self._undo_steps(), None) is not None

    def restore(self) -> None:
        for undo in self._undo_steps():
            undo()

    def _undo_steps(self) -> Iterator[Callable[[], object]]:
        for cell, content in self._contents:
            if content_of(cell) is not content:
                yield partial(setattr, cell, "cell_contents", content)
        for table, name, value in self._entries:
            if table.get(name) is not value:
                yield partial(table.__setitem__, name, value)
        for container, items in self._containers:
            if list(map(id, _items_of(container))) != list(map(id, items)):
                yield partial(_refill, container, items)

    def _visit(self, item: Any) -> Iterable[Any]:
        if isinstance(item, FunctionType):
            return self._variables(item) if _is_users_function(item) else ()
        if isinstance(item, MethodType | partial):
            return bound_parts(item)
        if isinstance(item, list | dict | deque | set | tuple):
            if not isinstance(item, tuple) and len(item) <= MOST_ITEMS:
                self._containers.append((item, _items_of(item)))
            if len(item) > MOST_FOLLOWED:
                return ()
            return list(item.values() if isinstance(item, dict) else item)
        if isinstance(item, ModuleType):
            if not is_users_file(str(vars(item).get("__file__")), item.__name__):
                return ()
        elif isinstance(item, type):
            return ()
        self._objects.append(item)
        if type(table := stored(item)) is dict and not isinstance(item, nn.Module):
            self._tables[id(table)] = table
        return ()

    def _variables(self, function: FunctionType) -> Iterator[Any]:
        names, table = names_in(function.__code__), function.__globals__
        self._used.update(names.used)
        self._assigned |= names.assigned
        self._advanced |= names.advanced
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            self._cells[id(cell)] = name, cell
            yield self._named(name, content_of(cell))
        yield from function.__defaults__ or ()
        if names.assigned:
            self._tables[id(table)] = table
        yield from (self._named(name, table[name]) for name in names.used if name in table)

    def _members(self, item: Any) -> Iterator[Any]:
        for table in (stored(item), _users_methods(item)):
            yield from (self._named(name, table[name]) for name in self._used & table.keys())

    def _named(self, name: str, value: Any) -> Any:
        if name in self._advanced and hasattr(type(value), "__next__"):
            self.iterator = name
        return value


def _items_of(container: Any) -> list[Any]:
    return (
        [x for pair in container.items() for x in pair]
        if isinstance(container, dict)
        else [*container]
    )


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)
