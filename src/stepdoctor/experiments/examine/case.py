"""What is known of a run before any trial: its tape, and the signal in its first pass."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepdoctor.experiments.examine.tape.layout import Layout
from stepdoctor.experiments.examine.tape.records import (
    Call,
    Data,
    Operand,
    Pass,
    Result,
    Tape,
    preparation_of,
)
from stepdoctor.experiments.examine.tape.replay import Change, Replay
from stepdoctor.facts import DataSplit, Learning, OptimizerInfo, UpdateHistory
from stepdoctor.observe.learning.judge import STEPS_TO_FAIL
from stepdoctor.torch_compat.tensors import tensors_in

FAINT = 1e-3
"""Of a tensor's size. If less differs from row to row, the input has all but stopped counting."""


class Signal(NamedTuple):
    """Of one tensor."""

    size: float
    """Its root mean square."""
    spread: float
    """The share of that which differs from one row to another."""

    @classmethod
    def of(cls, tensor: Tensor) -> "Signal":
        if tensor.layout != torch.strided or tensor.is_complex() or not tensor.numel():
            return cls(1.0, 1.0)
        numbers = tensor.detach().float().nan_to_num(0, 0, 0)
        size = numbers.square().mean().sqrt().item()
        if not numbers.ndim or len(numbers) < 2:
            return cls(size, 1.0)
        return cls(size, numbers.var(0, correction=0).mean().sqrt().item() / size if size else 0.0)


@dataclass
class Case:
    """One recorded run."""

    tape: Tape
    learning: Learning
    is_whole: bool
    """The script ended by itself."""
    histories: dict[OptimizerInfo, UpdateHistory] = field(default_factory=dict)
    data: DataSplit | None = None
    """What the watch saw of the training data."""

    @property
    def has_failed(self) -> bool:
        """A verdict may be unclear for its noise, while the loss ends no better than a constant."""
        learning = self.learning
        if learning.verdict != "unclear" or learning.floor is None or learning.end is None:
            return learning.has_failed
        return self.tape.length >= STEPS_TO_FAIL and learning.end >= learning.floor > 0

    @cached_property
    def layouts(self) -> dict[Pass, Layout]:
        return {each: Layout(each) for each in self.tape.passes()}

    @cached_property
    def layout(self) -> Layout:
        """Of the first pass that has a model in it."""
        layouts = self.layouts.values()
        return next((each for each in layouts if each.tail and each.input), next(iter(layouts)))

    def passes(self, steps: int | None = None) -> list[Pass]:
        """Those of the task's loss."""
        site, passes = self.layout.recorded.site, self.tape.passes(steps)
        return [each for each in passes if each.site is site and self.layouts[each].tail]

    @cached_property
    def calls(self) -> list[Call]:
        """Of the first pass, the preparation of its data included."""
        return preparation_of(self.layout.recorded.calls) + self.layout.recorded.calls

    @cached_property
    def task_calls(self) -> set[Call]:
        """Those that make the targets, or the whole data set. A script may simulate its task.

        Less noise there makes the task easier, and shows no mistake.
        """
        last, target = self.passes()[-1], self.layout.target
        once = set(preparation_of(last.calls)) if last is not self.layout.recorded else set()
        source = target.source if target and target is not self.layout.input else None
        return once | ({source.call, *preparation_of([source.call])} if source else set())

    @cached_property
    def users(self) -> dict[Call, list[Call]]:
        """The calls that take each call's result."""
        found: dict[Call, list[Call]] = {call: [] for call in self.calls}
        for call in self.calls:
            for source in filter(None, map(maker_of, call.operands)):
                found[source].append(call)
        return found

    @cached_property
    def _signals(self) -> dict[Call, Signal]:
        signals = {}
        for data in (each for call in self.calls for each in call.operands if type(each) is Data):
            if data.source and data.source.call not in signals:
                signals[data.source.call] = Signal.of(data.tensor)

        def measure(call: Call, result: Any) -> Any:
            signals[call] = Signal.of(tensors_in(result)[0])
            return result

        self.replay(Change(), math.inf).forward(self.layout.recorded, measure)
        return signals

    def signal(self, of: Call | Operand) -> Signal:
        """Before training."""
        if isinstance(of, Call | Result):
            return self._signals[of if isinstance(of, Call) else of.call]
        return Signal.of(of.tensor if isinstance(of, Data) else of.start)  # type: ignore[arg-type]

    @cached_property
    def has_lost_signal(self) -> bool:
        """The inputs differ, and what the last layer gets of them hardly does."""
        given = (head.operands[0] for head in self.layout.heads)
        differ = self.layout.input is not None and self.signal(self.layout.input).spread > FAINT
        return differ and all(self.signal(each).spread < FAINT for each in given)

    def drop_at(self, call: Call) -> float:
        """By what factor a call shrinks the part of its input that differs between rows."""
        before = self.signal(call.operands[0]).spread
        return before / max(self.signal(call).spread, 1e-12) if before > 1e-6 else 1.0

    def tables(self, part: str, most: int) -> Iterator[Tensor]:
        """The first batches of `input` or `target`."""
        data = (getattr(self.layouts[each], part) for each in self.passes(most))
        return (each.tensor for each in dict.fromkeys(data) if each)

    def replay(self, change: Change, deadline: float, *, holds_out: bool = True) -> Replay:
        return Replay(self.tape, self.layouts, change, deadline, holds_out)


def maker_of(operand: Operand) -> Call | None:
    source = operand.source if isinstance(operand, Data) else operand
    return source.call if isinstance(source, Result) else None
