"""Checks each `autograd.Function` of the user's alone, on the arguments that the loss gives it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from stepdoctor.audit.arguments import Argument
from stepdoctor.audit.domains import Kind, domain_of, noise_like, spread
from stepdoctor.audit.finite_differences import UnmeasurableError, wrong_slope
from stepdoctor.audit.loss_under_test import LossUnderTest, parameter_names, returns_at
from stepdoctor.facts import CustomBackward, Location, Slope, TracedTensor, ancestors
from stepdoctor.patching import Patches
from stepdoctor.torch_compat.autograd import Graph, function_class
from stepdoctor.torch_compat.pytree import tree_leaves

_MOST_CALLS = 3
"""Of one Function, which a model may apply in every layer."""
_FAR = 3.0
"""Times an argument's spread, or 1: enough to reach the other branch of a piecewise function."""
_MEAN_GRAD_OUTPUT = -2.5
"""Neither its sign nor its size is that of 1."""


@dataclass
class _Call:
    """One application of a Function, as a loss of its own."""

    kind: Any
    args: tuple[Any, ...]
    is_weighted: bool = True
    """Backward gets a different number for each element, and otherwise ones."""

    def __call__(self, **named: Any) -> Tensor:
        # A Function may write to its argument.
        result = self.kind.apply(*(a.clone() if torch.is_tensor(a) else a for a in named.values()))
        total = torch.zeros((), dtype=torch.float32)
        for seed, output in enumerate(tree_leaves(result)):
            if isinstance(output, Tensor) and output.requires_grad:
                weights = _MEAN_GRAD_OUTPUT + noise_like(output, 100 + seed)
                total = total + (output * weights if self.is_weighted else output).sum()
        return total

    def named(self) -> dict[str, Any]:
        names = dict(enumerate(parameter_names(self.kind.forward)[_takes_ctx(self.kind) :]))
        return {names.get(i, f"argument {i + 1}"): arg for i, arg in enumerate(self.args)}


def wrong_backwards(tested: LossUnderTest, loss: TracedTensor) -> tuple[CustomBackward, ...]:
    graph = Graph([tested.call(tested.leaves({}))])
    kinds = dict.fromkeys(filter(None, map(function_class, graph.in_order())))
    inside = [value for value in ancestors(loss) if value.function == "custom"]
    found = []
    for kind in kinds:
        forward, backward = returns_at(kind.forward), returns_at(kind.backward)
        if forward and backward:
            traced = [v for v in inside if any(_lies_in(location, forward) for location in v.stack)]
            faults = [fault for call in _calls_of(tested, kind) for fault in _faults(tested, call)]
            if faults:
                slopes = list({fault.slope.argument: fault.slope for fault in faults}.values())
                is_met = any(fault.is_met and not fault.is_right_for_ones for fault in faults)
                ignores = all(fault.is_right_for_ones for fault in faults)
                found.append(
                    CustomBackward(kind.__name__, backward, traced, slopes, is_met, ignores)
                )
    return tuple(found)


def _takes_ctx(kind: Any) -> bool:
    return kind.setup_context is torch.autograd.Function.setup_context


def _calls_of(tested: LossUnderTest, kind: Any) -> list[_Call]:
    calls: list[_Call] = []
    forward = kind.forward

    @wraps(forward)
    def record(*args: Any) -> Any:
        copies = (
            a.detach().clone().requires_grad_(a.requires_grad) if torch.is_tensor(a) else a
            for a in args[_takes_ctx(kind) :]
        )
        if len(calls) < _MOST_CALLS:
            calls.append(_Call(kind, tuple(copies)))
        return forward(*args)

    with Patches() as patches:
        patches.replace(kind, "forward", staticmethod(record))
        tested.run({}, backward=False)
    return calls


@dataclass
class _Fault:
    """One argument of one call whose gradient is wrong."""

    slope: Slope
    is_met: bool
    is_right_for_ones: bool


def _faults(tested: LossUnderTest, call: _Call) -> Iterator[_Fault]:
    named = call.named()
    alone = LossUnderTest(call, (), named, tested.state_guard)
    arguments = [a for a in alone.arguments if a.name in named and a.given.is_floating_point()]
    for a in arguments:
        a.is_trained = a.given.requires_grad
    for argument in arguments:
        is_needed = argument.is_trained
        if not is_needed and argument.domain.kind in (Kind.LABELS, Kind.BINARY, Kind.ONE_HOT):
            continue
        argument.is_trained = True
        argument.domain = domain_of(argument.name, argument.example, is_trained=True)
        try:
            yield from _fault_in(alone, call, argument, is_needed=is_needed)
        except UnmeasurableError as reason:
            if is_needed or (argument.given.dim() and not argument.is_target):
                untried = f"the gradient of {call.kind.__name__} for `{argument.name}`, as {reason}"
                tested.untried[untried] = "custom-backward"
        argument.is_trained = is_needed


def _fault_in(
    alone: LossUnderTest, call: _Call, argument: Argument, *, is_needed: bool
) -> Iterator[_Fault]:
    gradient = alone.run({}).gradients.get(argument)
    if not is_needed and (gradient is None or not gradient.any()):
        raise UnmeasurableError("its backward gives none, and the example needs none")
    slope = wrong_slope(alone, argument)
    is_near = slope is not None
    if not is_near and argument.domain.is_continuous:
        with suppress(UnmeasurableError):
            slope = wrong_slope(alone, argument, _FAR / min(spread(argument.example), 1))
    if slope:
        call.is_weighted = False
        is_right_for_ones = is_near and not wrong_slope(alone, argument)
        call.is_weighted = True
        yield _Fault(slope, is_near and is_needed, is_right_for_ones)


def _lies_in(location: Location, function: Location) -> bool:
    scope = function.scope
    is_within = scope is not None and scope.lineno <= location.line <= (scope.end_lineno or 0)
    return location.file == function.file and is_within
