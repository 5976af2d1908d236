"""Compares backward's gradient with what small changes really do to the loss."""

import math
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from stepdoctor.audit.arguments import Argument, Inputs, Result, listed
from stepdoctor.audit.domains import Domain, Kind, is_plain, noise_like, spread
from stepdoctor.audit.loss_under_test import NUDGE, LossUnderTest
from stepdoctor.facts import Slope

_STEPS = (3e-2, 1e-2, 3e-3, 1e-3, 1e-4, 1e-5, 1e-6)
_STEADY, _WRONG = 0.005, 0.03
"""Relative. Two step sizes must agree far better than a wrong gradient disagrees with them."""
_ABOVE_ROUNDING = 2_000
"""A change of this many rounding errors is measured to well within `_STEADY`."""
_CANCELLED = 0.003
"""A sum this far below the size of its terms may be their rounding alone."""
_MOST_ARGUMENTS = 12
"""Each takes some ten calls of the loss."""


class UnmeasurableError(Exception):
    """Finite differences can't be taken, for this reason."""


def wrong_slopes(tested: LossUnderTest) -> tuple[Slope, ...]:
    """For each trained argument, each model's output, and each parameter of the loss's own."""
    arguments = [*tested.outputs, *tested.arguments, *tested.own_parameters]
    arguments = [a for a in arguments if a.is_trained and not a.is_linked]
    # One that gets no gradient at all has its finding already, at the cut.
    reached = tested.run({a: a.example for a in arguments})
    arguments = [a for a in arguments if a in reached.gradients or reached.error]
    if more := arguments[_MOST_ARGUMENTS:]:
        tested.untried[f"finite differences for {listed(more[:1])}, and later tensors"] = "slopes"
    found = []
    for argument in arguments[:_MOST_ARGUMENTS]:
        try:
            found.append(wrong_slope(tested, argument))
        except UnmeasurableError as reason:
            tested.untried[f"finite differences for `{argument.name}`, as {reason}"] = "slopes"
    return tuple(filter(None, found))


def wrong_slope(tested: LossUnderTest, argument: Argument, distance: float = NUDGE) -> Slope | None:
    """Needs two points to agree, as one may lie beside a kink or a jump."""
    if not is_plain(argument.given) or not argument.example.isfinite().all():
        raise UnmeasurableError("it is not a dense tensor of finite real numbers")
    # A single number has no domain to judge by. Small steps keep its sign.
    domain = argument.domain if argument.domain.is_continuous else Domain(Kind.REAL)
    free, found = domain.encode(argument.example), None
    for seed in (1, 2):
        noise = _with_structure_of(argument.example, noise_like(free, seed))
        point = {argument: domain.decode(free + distance * spread(free) * noise)}
        inputs: Inputs = tested.cast(point, torch.float64)
        if (base := tested.run(inputs)).error:
            inputs = tested.cast(point, torch.float32)
            base = tested.run(inputs)
        if not base.is_finite:
            raise UnmeasurableError("the loss fails near the example")
        if tested.run(inputs, backward=False).loss != base.loss:
            raise UnmeasurableError("the loss differs from call to call")
        gradient = base.gradients.get(argument, torch.zeros_like(inputs[argument])).to_dense()
        base = replace(base, gradients={argument: gradient})
        changes = _directions(domain.encode(inputs[argument]), gradient, seed)
        directions = (_with_structure_of(argument.example, change) for change in changes)
        slopes = (_compare(tested, inputs, base, domain, direction) for direction in directions)
        if (slope := next(filter(None, slopes), None)) is None:
            return None
        found = found or slope
    return found


def _directions(free: Tensor, gradient: Tensor, seed: int) -> list[Tensor]:
    """Uphill, where nothing cancels; across the entries that backward calls zero; at random; and
    outwards, where a norm that has left the graph shows most."""
    noise = noise_like(gradient, seed)
    return [gradient.sign() * noise.abs(), noise * (gradient == 0), noise, free / spread(free)]


def _with_structure_of(example: Tensor, change: Tensor) -> Tensor:
    """A function of a symmetric or triangular matrix may read only half of it."""
    if example.dim() < 2 or not example.shape[-1] == example.shape[-2] > 1:
        return change
    if torch.allclose(example, example.mT):
        return (change + change.mT) / 2
    halves = (half for half in (torch.tril, torch.triu) if torch.equal(half(example), example))
    return next((half(change) for half in halves), change)


def _compare(
    tested: LossUnderTest, inputs: Inputs, base: Result, domain: Domain, direction: Tensor
) -> Slope | None:
    ((argument, gradient),) = base.gradients.items()
    free = domain.encode(inputs[argument])
    rounding = max(torch.finfo(base.dtype).eps, torch.finfo(free.dtype).eps) * abs(base.loss)
    measured = []
    for step in _STEPS if direction.any() else ():
        ends = [domain.decode(free + side * step * spread(free) * direction) for side in (1, -1)]
        up, down = (tested.run({**inputs, argument: end}, backward=False).loss for end in ends)
        parts = gradient * (ends[0] - ends[1])
        claimed, negligible = parts.sum().item(), _CANCELLED * parts.abs().sum().item()
        if not max(abs(up - down), abs(claimed)) > _ABOVE_ROUNDING * rounding:
            break
        if math.isclose(up - down, claimed, rel_tol=_WRONG, abs_tol=negligible):
            return None
        length = torch.linalg.vector_norm(ends[0] - ends[1]).item() or 1.0
        measured.append(Slope(argument.name, claimed / length, (up - down) / length))
    for coarse, fine in pairwise(measured):
        # No change at all is also what a step too small for the loss's own precision gives.
        is_real = fine.by_differences or not measured[0].by_differences
        if is_real and math.isclose(coarse.by_differences, fine.by_differences, rel_tol=_STEADY):
            return fine
    return None
