"""What a function can change by assignment: modules' attributes, and variables with tensors."""

import operator
import pickle
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from logging import Logger
from queue import Queue
from threading import Thread
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from stepdoctor.memory.functions import (
    MOST_FOLLOWED,
    MOST_ITEMS,
    bound_parts,
    content_of,
    is_users,
    names_in,
)
from stepdoctor.torch_compat.modules import MODULE_FIELDS, is_lazy, modules_of, tensor_dicts
from stepdoctor.torch_compat.tensors import stored, tensors_in

_MOST_DEPTH = 4  # From a lambda to a method, its object, and that object's criterion.
_MISSING = object()
_CONTAINERS = (list, dict, deque)
_SCALARS = frozenset({str, int, float, bool, type(None)})
# Other threads change some of these, which must not be undone.
_OPAQUE = (Tensor, Optimizer, ModuleType, type, Logger, Queue, Thread, DataLoader, Dataset)


def _involves_tensors(*values: Any) -> bool:
    return bool(tensors_in(values))


def _generator_methods(item: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    """How to get and set the state of a generator of Python's or NumPy's."""
    if type(item) is random.Random:
        return item.getstate, item.setstate
    if not type(item).__module__.startswith("numpy.random"):
        return None
    if hasattr(item, "get_state"):
        return item.get_state, item.set_state
    bits = getattr(item, "bit_generator", None)
    return bits and (partial(getattr, bits, "state"), partial(setattr, bits, "state"))


class PythonState:
    """A shallow copy of the modules and variables that some functions can reach.

    Outside modules only tensors count. `Counters` has the rest, which need not stop a split.
    """

    def __init__(self, *roots: Any) -> None:
        self.modules: list[nn.Module] = []
        self._attributes: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._containers: list[tuple[Any, Any]] = []
        self._globals: list[tuple[dict[str, Any], str, Any]] = []
        self._cells: list[tuple[CellType, Any]] = []
        self._generators: list[tuple[Any, Any, Any]] = []
        self._seen: set[int] = set()
        level: Iterable[Any] = roots
        for _ in range(_MOST_DEPTH + 1):
            level = [
                child for item in level if type(item) not in _SCALARS for child in self._keep(item)
            ]

    def _keep(self, item: Any) -> Iterable[Any]:
        """Copy one object's state, and return what it leads to."""
        if isinstance(item, _OPAQUE) or id(item) in self._seen:
            return ()
        if isinstance(item, nn.Module):
            return self._keep_modules(item)
        self._seen.add(id(item))
        if isinstance(item, FunctionType):
            return self._keep_variables(item)
        if isinstance(item, MethodType | partial):
            return bound_parts(item)
        if type(item) is tuple:
            return item if len(item) <= MOST_FOLLOWED else ()
        if methods := _generator_methods(item):
            self._generators.append((*methods, methods[0]()))
        if methods or hasattr(type(item), "__next__"):
            return ()
        container = item if type(item) in _CONTAINERS else stored(item)
        if type(container) not in _CONTAINERS or len(container) > MOST_ITEMS:
            return ()
        self._containers.append((container, container.copy()))
        if len(container) > MOST_FOLLOWED:
            return ()
        return list(container.values()) if type(container) is dict else container

    def _keep_modules(self, root: nn.Module) -> Iterator[Any]:
        for module in modules_of(root):
            if id(module) in self._seen:
                continue
            self._seen.add(id(module))
            self.modules.append(module)
            # A lazy layer's first call can't be undone, and DDP's own state is ours to set.
            if is_lazy(module) or isinstance(module, DistributedDataParallel):
                continue
            table = vars(module)
            self._attributes += [(each, each.copy()) for each in (table, *tensor_dicts(module))]
            yield from map(table.get, table.keys() - MODULE_FIELDS)

    def _keep_variables(self, function: FunctionType) -> Iterator[Any]:
        table = function.__globals__
        names = names_in(function.__code__).used if is_users(function) else ()
        for cell in function.__closure__ or ():
            self._cells.append((cell, content_of(cell)))
            yield content_of(cell)
        yield from function.__defaults__ or ()
        for name in filter(table.__contains__, names):
            self._globals.append((table, name, table[name]))
            yield table[name]

    def restore(self) -> str | None:
        """Undo every change, and describe one of them if there was any."""
        changes = []
        for table, saved in self._attributes:
            changes += [f"`{name}`" for name in _restore_items(table, saved, only_tensors=False)]
        for container, saved in self._containers:
            if type(container) is dict:
                changes += [f"`{key}`" for key in _restore_items(container, saved, True)]
            elif _has_other_tensors(container, saved):
                container.clear()
                container.extend(saved)
                changes.append("a list of tensors")
        for table, name, value in self._globals:
            if (now := table.get(name)) is not value and _involves_tensors(now, value):
                table[name] = value
                changes.append(f"`{name}`")
        for cell, value in self._cells:
            if (now := content_of(cell)) is not value and _involves_tensors(now, value):
                cell.cell_contents = value
                changes.append("a variable that holds a tensor")
        for get_state, set_state, state in self._generators:
            if pickle.dumps(get_state()) != pickle.dumps(state):
                set_state(state)
                changes.append("a generator of its own")
        return changes[0] if changes else None


def _has_other_tensors(items: Any, saved: Any) -> bool:
    is_same = len(items) == len(saved) and all(map(operator.is_, items, saved))
    return not is_same and any(map(_involves_tensors, (*items, *saved)))


def _restore_items(table: dict[Any, Any], saved: dict[Any, Any], only_tensors: bool) -> list[Any]:
    if len(table) == len(saved) and all(map(operator.is_, table.values(), saved.values())):
        return []
    changed = []
    for key in [*saved, *(table.keys() - saved.keys())]:
        now, before = table.get(key, _MISSING), saved.get(key, _MISSING)
        is_same = now is before or (
            type(now) is type(before) in (int, float, str) and now == before
        )
        # A new flag stands for one-time work that stays done, such as installing hooks.
        if is_same or (before is _MISSING and now is True):
            continue
        if only_tensors and not _involves_tensors(now, before):
            continue
        changed.append(key)
        if before is _MISSING:
            del table[key]
        else:
            table[key] = before
    return changed
