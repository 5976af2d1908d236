"""Looks for a way to lower the loss for ever: downhill first, then ever further out."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from stepdoctor.audit.arguments import Argument, Inputs
from stepdoctor.audit.domains import spread
from stepdoctor.audit.loss_under_test import LossUnderTest

SCALES = (1, 10, 100, 1_000, 10_000)
_STEPS, _STEPS_PER_LOOK, _RATE, _NEW_SHARE = 40, 20, 0.1, 0.3
"""A descent with momentum, long enough to go a few spreads from the example."""
_FAR, _SPEEDUP = 100, 3
"""Rounding errors don't get this far, and a logarithm's drops don't grow by this factor."""
_EVEN = 0.02
"""A logarithm's last drops differ by less than this share, and are more than it of the loss."""

_Coordinates = dict[Argument, Tensor]


@dataclass
class Fall:
    """A line along which the loss does not stop falling."""

    arguments: list[Argument]
    is_shift: bool
    """Each of `SCALES` was added to them or subtracted. Otherwise they were multiplied by it."""
    losses: list[float]


def endless_fall(tested: LossUnderTest) -> Fall | None:
    moved = tested.moved
    if all(argument.domain.is_bounded for argument in moved):
        return None
    was_trained, moved[0].is_trained = moved[0].is_trained, True
    try:
        is_half = moved[0].given.dtype.itemsize < torch.float32.itemsize
        start: Inputs = {a: a.example for a in moved}
        start = tested.cast(start, torch.float32) if is_half else start
        free = {a: a.domain.encode(start[a]).clone() for a in moved}
        rates = {a: _RATE * max(spread(numbers), 1.0) for a, numbers in free.items()}
        momenta = {a: torch.zeros_like(numbers) for a, numbers in free.items()}
        for step in range(_STEPS + 1):
            if step % _STEPS_PER_LOOK == 0:
                falls = _falls(tested, free, start, with_shifts=not step)
                if fall := next(falls, None):
                    return fall
            inputs = {a: a.domain.decode(numbers.requires_grad_()) for a, numbers in free.items()}
            result = tested.run({**start, **inputs})
            if not result.is_finite or not result.max_abs_grad:
                break
            for argument, gradient in result.gradients.items():
                if argument in free:
                    (slope,) = torch.autograd.grad(inputs[argument], free[argument], gradient)
                    momentum = momenta[argument].lerp_(slope, _NEW_SHARE)
                    free[argument] = free[argument] - rates[argument] * momentum / spread(momentum)
            free = {argument: numbers.detach() for argument, numbers in free.items()}
    finally:
        moved[0].is_trained = was_trained
    return None


def _falls(
    tested: LossUnderTest, free: _Coordinates, others: Inputs, *, with_shifts: bool
) -> Iterator[Fall]:
    """Each argument goes alone too, as the rise of one term can hide the fall of another."""
    able = [a for a in free if not a.domain.is_bounded]
    lines = [(able, 0), *(([a], 0) for a in able if len(able) > 1)]
    lines += [([a], sign) for a in able for sign in (1, -1) if with_shifts]
    for arguments, sign in lines:
        losses: list[float] = []
        for scale in SCALES:
            far = {a: free[a] + sign * scale if sign else free[a] * scale for a in arguments}
            inputs = {a: a.domain.decode(z) for a, z in (free | far).items()}
            losses.append(tested.run({**others, **inputs}, backward=False).loss)
            if not math.isfinite(losses[-1]) or (len(losses) > 2 and losses[-1] >= losses[-2]):
                break
        if _is_endless(losses):
            yield Fall(arguments, bool(sign), losses)


def _is_endless(losses: list[float]) -> bool:
    floor = -_FAR * min(abs(losses[0]), 1)
    if losses[-1] == -math.inf:  # An overflow, if the loss was already on its way there.
        return len(losses) > 2 and losses[-2] < min(-_FAR, losses[-3])
    if len(losses) < len(SCALES) or not math.isfinite(losses[-1]):
        return False
    drops = [before - after for before, after in pairwise(losses[1:])]
    if losses[-1] < floor and all(b > _SPEEDUP * a > 0 for a, b in pairwise(drops)):
        return True
    return min(drops) > _EVEN * abs(losses[0]) and math.isclose(*drops[-2:], rel_tol=_EVEN)
