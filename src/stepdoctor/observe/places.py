"""Turns running code into places."""

import ast
import linecache
from collections.abc import Iterable, Iterator
from itertools import islice
from types import CodeType

from stepdoctor.facts import Place, Stack
from stepdoctor.facts.source import Source
from stepdoctor.patching.frames import Call, user_frames

_NOT_TORCH = ("math.", "np.", "numpy.", "self.log", "wandb.")


class Places:
    def __init__(self) -> None:
        # By id, as hashing a code object reads all of it; each entry holds its code alive.
        self._places: dict[tuple[int, int], tuple[Place, CodeType]] = {}
        self._sources: dict[str, Source] = {}

    def place(self, code: CodeType, offset: int) -> Place:
        known = self._places.get((id(code), offset))
        if known is None:
            line, end_line, *columns = next(islice(code.co_positions(), max(offset, 0) // 2, None))
            line = line or code.co_firstlineno
            file = code.co_filename
            place = Place(file, line, end_line or line, columns[0], columns[1], self.source(file))
            known = self._places[id(code), offset] = place, code
        return known[0]

    def source(self, file: str) -> Source:
        if file not in self._sources:
            linecache.checkcache(file)
            self._sources[file] = Source(linecache.getlines(file))
        return self._sources[file]

    def calls_of(self, name: str) -> Iterator[Place]:
        """Where the files seen so far call a torch function or method of this name."""
        for file, source in self._sources.items():
            for node in source.nodes:
                callee = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
                if callee.endswith(f".{name}") and not callee.startswith(_NOT_TORCH):
                    yield Place(file, 0, 0, None, None, source).of(node)

    def stack(self, calls: Iterable[Call]) -> Stack:
        return tuple([self.place(*call) for call in calls])

    def here(self, limit: int = 8) -> Stack:
        return tuple([self.place(*call) for call in user_frames(limit)])
