"""Doubles the rows until the loss's memory shows how it grows, within a fixed budget."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from stepdoctor.audit.arguments import Argument
from stepdoctor.audit.edge_cases import Trial, batched, rows_from
from stepdoctor.audit.loss_under_test import LossUnderTest
from stepdoctor.audit.runner import run_watched
from stepdoctor.facts import Growth, Location, TracedTensor, ancestors, innermost
from stepdoctor.memory.meter import Meter
from stepdoctor.observe.core import Locations
from stepdoctor.patching.allocations import AllocationTracker
from stepdoctor.patching.frames import Call, user_frames
from stepdoctor.torch_compat import private

_BUDGET, _MOST_ROWS, _MOST_ALLOCATIONS = 160 << 20, 4_096, 5_000
"""These keep an audit within a laptop's memory, and to a few seconds."""
_CONCLUSIVE = 24 << 20
"""A search in blocks grows as a square too, until its blocks are full."""
_SLIGHT, _FEW_ALLOCATIONS = 256 << 10, 100
"""Up to here, four times the rows fit the budget even at a fourth power."""
_FASTER = 1.6
"""A power of the rows that is nearer to 2 than to 1."""
_MARKED_ROWS = 13
"""A size that few other dimensions have, by which the growing ones are known."""


class _Tracker(AllocationTracker):
    """Also notes the user's calls at the largest allocation."""

    largest: tuple[int, tuple[Call, ...]] = (0, ())

    def add(self, storage: Any, device: int, operation: str, stack: tuple[Call, ...]) -> bool:
        if storage.nbytes() > self.largest[0] and private.graph_task_id() < 0:
            self.largest = storage.nbytes(), user_frames(1)
        return super().add(storage, device, operation, stack)


@dataclass
class _Axis:
    """One dimension along which some arguments can grow together."""

    tested: LossUnderTest
    arguments: list[Argument]
    dim: int
    sizes_measured: int = 0

    def inputs(self, rows: int) -> dict[Argument, Tensor]:
        resized = {a: rows_from(a.example, rows, self.dim) for a in self.arguments}
        return {a: a.domain.perturbed(numbers, a.position, 0.5) for a, numbers in resized.items()}

    def measure(self, rows: int) -> _Tracker | None:
        inputs = self.inputs(rows)
        meter = Meter([self.arguments[0].given.device], [_BUDGET])
        tracker = meter.tracker = _Tracker([_BUDGET])
        with meter.tracing(rows):
            error = self.tested.run(inputs).error
        self.sizes_measured += not error
        return None if error else tracker

    def largest_at(self, location: Location | None) -> TracedTensor:
        loss = run_watched(self.tested, Trial("", self.inputs(_MARKED_ROWS)), ()).loss
        here = [value for value in (ancestors(loss) if loss else ()) if value.location == location]
        return max(here, key=lambda value: value.numel, default=TracedTensor("unknown"))


def fast_growth(tested: LossUnderTest) -> Growth | None:
    axes = [_Axis(tested, batched(tested), 0)]
    if axes[0].arguments and axes[0].arguments[0].given.dim() == 3:  # Points, or tokens.
        axes.append(_Axis(tested, batched(tested, 1), 1))
    axes = [axis for axis in axes if axis.arguments]
    growth = next(filter(None, map(_follow, axes)), None)
    if axes and all(axis.sizes_measured < 2 for axis in axes):
        untried = "memory growth, as the loss does not run on other numbers of rows"
        tested.untried[untried] = "growth"
    return growth


def _follow(axis: _Axis) -> Growth | None:
    rows, fewer, before = 4, 0, 0
    while rows <= _MOST_ROWS and (tracker := axis.measure(rows)):
        peak = tracker.devices[0].peak
        power = math.log(peak / before, rows / fewer) if before else 1.0
        # The next size must fit even if its growth is steeper than any seen so far.
        is_last = peak * max(1.25 * 2**power, 4) > _BUDGET or tracker.serial > _MOST_ALLOCATIONS
        if power > _FASTER and (peak > _CONCLUSIVE or is_last):
            location = innermost(Locations().stack(tracker.largest[1]))
            row_shape = tuple(axis.arguments[0].given.shape[axis.dim + 1 :])
            largest = axis.largest_at(location)
            shape = tuple(
                n if n % _MARKED_ROWS else n // _MARKED_ROWS * rows for n in largest.shape
            )
            return Growth(
                (fewer, rows), (before, peak), power, location, shape, row_shape, largest.by_library
            )
        if is_last:
            break
        is_slight = peak < _SLIGHT and tracker.serial < _FEW_ALLOCATIONS
        factor = 4 if is_slight and 4 * rows <= _MOST_ROWS else 2
        rows, fewer, before = rows * factor, rows, peak
    return None
