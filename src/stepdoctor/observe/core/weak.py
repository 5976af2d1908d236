"""A table keyed by identity that keeps no key alive."""

import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

V = TypeVar("V")


class _Entry(weakref.ref[Any]):
    __slots__ = ("key", "record", "table")
    key: int
    table: "WeakTable[Any]"
    record: Any


class WeakTable(Generic[V]):
    """A dict with weak keys that are compared by identity, as tensors must be.

    torch's `WeakIdKeyDictionary` builds a reference for each look-up, which the trace can't afford.
    """

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}
        self._dead: list[_Entry] = []
        # The callback runs no Python code, where a signal handler's exception would be lost.
        self._note_death = self._dead.append

    def get(self, key: object) -> V | None:
        entry = self._entries.get(id(key))
        return entry.record if entry is not None and entry() is key else None

    def get_all(self, keys: Collection[object]) -> list[V | None]:
        self.sweep()  # Then no entry has the id of a key that has died.
        return [entry.record if entry else None for entry in map(self._entries.get, map(id, keys))]

    def set(self, key: object, record: V) -> V:
        if self._dead:
            self.sweep()
        entry = self._entries.get(id(key))
        if entry is None or entry() is not key:
            entry = self._entries[id(key)] = _Entry(key, self._note_death)
            entry.key, entry.table = id(key), self
        entry.record = record
        return record

    def sweep(self) -> None:
        """Let go of the records of dead keys. `set` does so too."""
        dead, entries = self._dead, self._entries
        while dead:
            entry = dead.pop()
            if entries.get(entry.key) is entry:
                del entries[entry.key]

    def pop(self, key: object) -> V | None:
        entry = self._entries.pop(id(key), None)
        return entry.record if entry is not None and entry() is key else None

    def items(self) -> Iterator[tuple[Any, V]]:
        self.sweep()
        for entry in self._entries.copy().values():
            if (key := entry()) is not None:
                yield key, entry.record

    def keys_where(self, is_wanted: Callable[[V], bool]) -> list[Any]:
        entries = [entry for entry in self._entries.copy().values() if is_wanted(entry.record)]
        return [key for entry in entries if (key := entry()) is not None]

    def clear(self) -> None:
        self._entries.clear()
        self._dead.clear()


@contextmanager
def unreferenced(key: object, *, keep_records: bool) -> Iterator[None]:
    """Take an object out of all tables for a while."""
    tables = [entry.table for entry in weakref.getweakrefs(key) if type(entry) is _Entry]
    records = [(table, table.pop(key)) for table in tables]
    try:
        yield
    finally:
        for table, record in records if keep_records else ():
            table.set(key, record)
