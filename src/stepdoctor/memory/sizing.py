"""Chooses how many rows to try, from what has failed before."""

import math
from collections.abc import Sequence

import torch

from stepdoctor.memory.batches import Batch
from stepdoctor.memory.devices import free_bytes

_FIRST_PATIENCE, _MOST_PATIENCE = 16, 512
_NEAR_MISS = 0.9
"""A piece this close to one that failed is not worth trying."""
_MEMORY_RETURNED = 1.25


class Sizer:
    """Remembers a load, in input elements, so that shorter rows make larger pieces at once."""

    def __init__(self, max_rows: int | None) -> None:
        self._max_rows = max_rows
        self._too_much = math.inf
        self._free_at_failure: int | None = None
        self._patience = _FIRST_PATIENCE
        self._calls_since_failure = 0
        self._growing = False

    def first_try(self, batch: Batch, devices: Sequence[torch.device]) -> int:
        rows = batch.rows if self._max_rows is None else min(batch.rows, self._max_rows)
        if self._too_much == math.inf:
            return rows
        self._calls_since_failure += 1
        row_size = batch.row_size()
        if rows * row_size >= self._too_much:
            if self._calls_since_failure > self._patience or self._memory_returned(devices):
                self._growing = True
                self._too_much *= 2
        elif self._growing:
            self._too_much, self._growing, self._patience = math.inf, False, _FIRST_PATIENCE
        while rows > 1 and rows * row_size >= self._too_much:
            rows = halve(rows)
        return rows

    def failed(self, batch: Batch, rows: int, devices: Sequence[torch.device]) -> None:
        """Note a failure. The attempt's memory must have been freed."""
        self._too_much = min(self._too_much, _NEAR_MISS * rows * batch.row_size())
        self._free_at_failure = _least_free(devices)
        self._calls_since_failure = 0
        if self._growing:
            self._growing, self._patience = False, min(2 * self._patience, _MOST_PATIENCE)

    def forget(self) -> None:
        """Nothing fitted, so the failures say more about that batch than about the next."""
        self._too_much, self._growing = math.inf, False

    def _memory_returned(self, devices: Sequence[torch.device]) -> bool:
        before, now = self._free_at_failure, _least_free(devices)
        return before is not None and now is not None and now > _MEMORY_RETURNED * before


def halve(rows: int) -> int:
    return (rows + 1) // 2


def _least_free(devices: Sequence[torch.device]) -> int | None:
    return min((free for free in map(free_bytes, devices) if free is not None), default=None)
