"""Predicts a step's memory from traces at other sizes.

The peak moves from one operation to another as the batch grows, so a curve through the peaks is
far off. Each operation's own level is a polynomial in the rows, and the peak is their maximum.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import Any

from stepdoctor.memory.meter import Trace

MOST_ROWS = 2**31


class Forecast:
    def __init__(self, traces: Sequence[Trace]) -> None:
        """Fit the smallest trace and the two largest."""
        ordered = sorted({trace.rows: trace for trace in traces}.values(), key=lambda t: t.rows)
        chosen = [ordered[0], *ordered[-2:]]
        tables: list[Mapping[Any, int]] = [trace.levels for trace in chosen]
        self._aligned = all(table.keys() == tables[0].keys() for table in tables)
        if not self._aligned:
            tables = [trace.peaks() for trace in chosen]
        a, self._b, self._c = (trace.rows for trace in chosen)
        self._curves: dict[Any, tuple[int, float, float]] = {}
        for key, last in tables[2].items():
            first, middle = tables[0].get(key), tables[1].get(key)
            slope = bend = 0.0
            if middle is not None:
                slope = max(0, (last - middle) / (self._c - self._b))
                if first is not None and a < self._b:
                    bend = max(0, (slope - (middle - first) / (self._b - a)) / (self._c - a))
            self._curves[key] = (last, slope, bend)

    def _level(self, key: Any, rows: int) -> float:
        """Newton's form of the quadratic, anchored at the largest trace."""
        level, slope, bend = self._curves[key]
        return level + (rows - self._c) * (slope + bend * (rows - self._b))

    def matches(self, trace: Trace) -> bool:
        """Whether it foresees every level of a trace that it was not fitted to."""
        if not self._aligned or trace.levels.keys() != self._curves.keys():
            return False
        return all(abs(self._level(k, trace.rows) - level) < 1 for k, level in trace.levels.items())

    def most_rows(self, room: Sequence[int]) -> int:
        """The most rows that stay within each device's room."""

        def overflows(rows: int) -> bool:
            return any(self._level(key, rows) > room[key[-1]] for key in self._curves)

        return bisect_right(range(1, MOST_ROWS + 1), False, key=overflows)
