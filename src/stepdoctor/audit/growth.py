"""Doubles the rows until the loss's memory shows how it grows, within a fixed budget."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stepdoctor.audit.engine import rehearse
from stepdoctor.audit.hard_inputs import Trial, batched, rows_from
from stepdoctor.audit.subject import Argument, Subject
from stepdoctor.facts import Place, innermost
from stepdoctor.facts.audits import Growth
from stepdoctor.facts.lineage import ancestors
from stepdoctor.memory.meter import Meter
from stepdoctor.observe.places import Places
from stepdoctor.patching.frames import Call, user_frames
from stepdoctor.patching.tensor_bytes import Ledger

_BUDGET = 160 << 20
_TELLING = 24 << 20
"""A search in blocks grows as a square too, until its blocks are full."""
_SLIGHT = 256 << 10
"""Up to here, four times the rows fit the budget even at a fourth power."""
_FASTER = 1.6
_MOST_ROWS = 4_096
_MOST_ALLOCATIONS = 5_000
_MARKED_ROWS = 13
"""A size that few other dimensions have, by which the growing ones are known."""


class _Lines(Ledger):
    """Also notes the user's calls at the largest allocation."""

    largest: tuple[int, tuple[Call, ...]] = (0, ())

    def add(self, storage: Any, device: int, operation: str, stack: tuple[Call, ...]) -> bool:
        if storage.nbytes() > self.largest[0] and torch._C._current_graph_task_id() < 0:
            self.largest = storage.nbytes(), user_frames(1)
        return super().add(storage, device, operation, stack)


@dataclass
class _Axis:
    subject: Subject
    arguments: list[Argument]
    dim: int
    sizes_measured: int = 0

    def inputs(self, rows: int) -> dict[Argument, Tensor]:
        resized = {a: rows_from(a.example, rows, self.dim) for a in self.arguments}
        return {a: a.domain.shaken(numbers, a.position, 0.5) for a, numbers in resized.items()}

    def measure(self, rows: int) -> _Lines | None:
        inputs = self.inputs(rows)
        meter = Meter([self.arguments[0].given.device], [_BUDGET])
        ledger = meter.ledger = _Lines([_BUDGET])
        with meter.tracing(rows):
            error = self.subject.run(inputs).error
        self.sizes_measured += not error
        return None if error else ledger

    def largest_at(self, place: Place | None, rows: int) -> tuple[int, ...]:
        loss = rehearse(self.subject, Trial("", self.inputs(_MARKED_ROWS)), ()).loss
        here = [value for value in (ancestors(loss) if loss else ()) if value.place == place]
        shape = max(here, key=lambda value: value.numel).shape if here else ()
        return tuple(n if n % _MARKED_ROWS else n // _MARKED_ROWS * rows for n in shape)


def fast_growth(subject: Subject, blind_to: Callable[[str], None]) -> Growth | None:
    axes = [_Axis(subject, batched(subject), 0)]
    if axes[0].arguments and axes[0].arguments[0].given.dim() == 3:  # Points, or tokens.
        axes.append(_Axis(subject, batched(subject, 1), 1))
    axes = [axis for axis in axes if axis.arguments]
    growth = next(filter(None, map(_follow, axes)), None)
    if axes and all(axis.sizes_measured < 2 for axis in axes):
        blind_to("memory growth, as the loss does not run on other numbers of rows")
    return growth


def _follow(axis: _Axis) -> Growth | None:
    rows, fewer, before = 4, 0, 0
    while rows <= _MOST_ROWS and (ledger := axis.measure(rows)):
        peak = ledger.devices[0].peak
        power = math.log(peak / before, rows / fewer) if before else 1.0
        # The next size must fit even if its growth is steeper than any seen so far.
        is_last = peak * max(1.25 * 2**power, 4) > _BUDGET or ledger.serial > _MOST_ALLOCATIONS
        if power > _FASTER and (peak > _TELLING or is_last):
            place = innermost(Places().stack(ledger.largest[1]))
            row_shape = tuple(axis.arguments[0].given.shape[axis.dim + 1 :])
            shape = axis.largest_at(place, rows)
            return Growth((fewer, rows), (before, peak), power, place, shape, row_shape)
        if is_last:
            break
        is_slight = peak < _SLIGHT and ledger.serial < 100 and 4 * rows <= _MOST_ROWS
        rows, fewer, before = rows * (4 if is_slight else 2), rows, peak
    return None
