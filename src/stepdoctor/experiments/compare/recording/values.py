"""Digests of Python objects, read without running any code of their classes."""

import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any

from xxhash import xxh3_64_intdigest

from stepdoctor.experiments.compare.recording import generators
from stepdoctor.experiments.compare.recording.log import Log
from stepdoctor.experiments.compare.records import Totals, Value

_DEEPEST, _MOST_ITEMS, _MOST_OBJECTS = 4, 4_096, 6_000
"""A digest covers this much of a large structure, which bounds the cost of a line."""
_MOST_PARTS = 64
_CODE = types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.MethodType, type

Described = tuple[str, str, dict[str, Any] | int]
"""A kind, a short text, and either the object's parts or its digest."""


def attributes(thing: object) -> dict[str, Any]:
    try:
        found = object.__getattribute__(thing, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return found if isinstance(found, dict) else {}


def is_code(thing: object) -> bool:
    return issubclass(type(thing), _CODE)


class Values:
    """Gives each object a digest, and logs once what the digest stands for."""

    def __init__(self, log: Log) -> None:
        self._log = log
        # These are replaced once torch is imported.
        self.registered: Callable[[Any], list[dict[str, Any]]] = lambda thing: []
        self.describe_torch: Callable[[Any], Described | None] = lambda thing: None
        self.torch_state: Callable[[], int] = int
        self.unobserved: Callable[[], AbstractContextManager[Any]] = nullcontext

    def generators(self) -> dict[str, int]:
        return {
            "<torch>": self.torch_state(),
            "<numpy>": generators.of_numpy(),
            "<random>": generators.of_python(),
        }

    def attribute(self, thing: Any, name: str, default: Any) -> Any:
        tables = attributes(thing), *self.registered(thing)
        return next((table[name] for table in tables if name in table), default)

    def digest(self, thing: Any) -> int:
        self._budget = _MOST_OBJECTS
        return self._digest(thing, 0)

    def _digest(self, thing: Any, depth: int) -> int:
        self._budget -= 1
        kind, text, content = self._describe(thing)
        parts: dict[str, int] = {}
        if isinstance(content, dict):
            for name, part in content.items() if depth < _DEEPEST else ():
                if self._budget > 0 and not is_code(part):
                    # A loader's sampler has the digest that it has under its own name.
                    parts[name] = self._digest(part, depth + (kind != "loader"))
            content = _of_text(f"{kind}{text}{parts}")
        if depth < 2 and content not in self._log.written:
            self._log.written.add(content)
            # The names of a dictionary's entries may be the user's data.
            is_named = kind not in ("list", "set", "dict")
            kept = parts if is_named else {str(i): part for i, part in enumerate(parts.values())}
            most = _MOST_ITEMS if is_named else _MOST_PARTS
            totals = _totals(thing) if kind == "array" else None
            self._log.write(Value(content, kind, text, dict(islice(kept.items(), most)), totals))
        return content

    def _describe(self, thing: Any) -> Described:
        kind = type(thing)
        if thing is None or kind in (bool, int, float):
            text = hex(thing) if kind is int and thing.bit_length() > 128 else repr(thing)
            return "number", text[:40], _of_text(text)
        if kind is str or kind is bytes:
            return "text", "", _of_text(ascii(thing))
        for builtin in (list, tuple, deque, set, frozenset):
            if issubclass(kind, builtin):
                name = "set" if builtin in (set, frozenset) else "list"
                return name, str(builtin.__len__(thing)), _numbered(builtin.__iter__(thing))
        if issubclass(kind, dict):
            items = islice(dict.items(thing), _MOST_ITEMS)
            return "dict", "", {_key(key, i): item for i, (key, item) in enumerate(items)}
        if kind is range:
            return "number", repr(thing), _of_text(repr(thing))
        if kind is random.Random:
            return "generator", "Random", generators.of_python(thing)
        described = _describe_numpy(thing) or self.describe_torch(thing)
        return described or ("object", kind.__name__, dict(attributes(thing)))


def _describe_numpy(thing: Any) -> Described | None:
    if not type(thing).__module__.startswith("numpy"):
        return None
    numpy = sys.modules["numpy"]
    if isinstance(thing, numpy.number | numpy.bool_):
        return "number", repr(thing.item()), _of_text(repr(thing.item()))
    if type(thing) is numpy.ndarray and thing.dtype.hasobject:
        return "list", str(thing.size), _numbered(thing.flat)
    if type(thing) is numpy.ndarray or isinstance(thing, numpy.generic):
        return "array", "", xxh3_64_intdigest(thing.tobytes())
    if type(thing).__name__ == "RandomState":
        return "generator", "RandomState", generators.of_numpy(thing)
    if type(thing).__name__ == "Generator":
        return "generator", "Generator", _of_text(repr(thing.bit_generator.state))
    return None


def _totals(array: Any) -> Totals | None:
    if array.dtype.kind != "f":
        return None
    with sys.modules["numpy"].errstate(all="ignore"):
        flat = array.ravel().astype(float)
        return Totals(flat.size, float(flat.sum()), float(flat @ flat))


def _numbered(items: Iterable[Any]) -> dict[str, Any]:
    return {str(index): item for index, item in enumerate(islice(items, _MOST_ITEMS))}


def _key(key: Any, position: int) -> str:
    return ascii(key) if type(key) in (str, int) else str(position)


def _of_text(text: str) -> int:
    return xxh3_64_intdigest(text.encode(errors="replace"))
