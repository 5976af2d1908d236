"""Scores a trial on its held-out rows, against the best constant output of the model."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import torch
from torch import Tensor

from stepdoctor.experiments.examine.tape.records import Call, Pass, Result
from stepdoctor.experiments.examine.tape.replay import Replay, Values, each_tensor
from stepdoctor.observe.learning.replay import minimise
from stepdoctor.torch_compat.tensors import tensors_in

_MOST_PASSES, _FITTED_PASSES, _MOST_BYTES = 48, 6, 128 << 20
_ENOUGH_ROWS = 400  # Held out. The error of a gain is then a few hundredths.
_ROWS_FOR_IMAGE = 64  # With fewer, a constant for each pixel would fit the sample.
_START = 0.25  # Not zero, where a norm or a logarithm has no gradient.
_CHANCE = 2.0  # Over the root of the samples: a gain that many trials would not reach by luck.

Answer = Callable[[Call, Tensor], Tensor]
"""Gives what to put in the place of a head's output."""


@dataclass(frozen=True)
class Score:
    """The task's loss on held-out rows."""

    loss: float = math.inf
    floor: float = math.nan
    """What the best constant output scores."""
    rows: int = 0
    samples: float = 0
    """How many independent ones those rows are worth."""

    @property
    def gain(self) -> float:
        """By what share of the floor the loss is below it."""
        if not (math.isfinite(self.loss) and math.isfinite(self.floor) and self.floor):
            return -math.inf
        return (self.floor - self.loss) / (self.floor if self.floor > 0 else max(1, -self.floor))

    @property
    def by_chance(self) -> float:
        return _CHANCE / math.sqrt(self.samples) if self.samples else math.inf


class _Scored:
    """One pass whose layers have run, so that only its tail is left to try on other outputs."""

    def __init__(self, replay: Replay, recorded: Pass) -> None:
        self._replay, self.layout = replay, replay.layouts[recorded]
        with torch.set_grad_enabled(any(call.op == "autograd.grad" for call in recorded.calls)):
            layout, values = self.layout, replay.forward(recorded)
        self._calls = [call for call in layout.tail if call.serial <= layout.loss.call.serial]
        self._values: Values = {}
        for call in self._calls:
            for operand in call.operands:
                key = operand.call if type(operand) is Result else operand
                if key in values and key not in layout.tail:
                    is_term = call.op in ("add", "sub") and not call.shape
                    is_penalty = is_term and type(operand) is Result and key not in layout.heads
                    convert = torch.zeros_like if is_penalty else Tensor.detach
                    self._values[key] = each_tensor(values[key], convert)
        self.outputs = [(h, self._values[h]) for h in layout.heads if h in self._values]
        self.nbytes = sum(each.nbytes for each in tensors_in(list(self._values.values())))

    def loss(self, answer: Answer, rows: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        values = dict(self._values)
        values |= {head: each_tensor(out, partial(answer, head)) for head, out in self.outputs}
        if convert := rows or (Tensor.clone if self.layout.has_writes else None):
            values = {key: each_tensor(value, convert) for key, value in values.items()}
        loss: Tensor = Replay.value(self.layout.loss, self._replay.run(self._calls, values))
        return loss.sum().float()

    def held_out(self, constant: Answer) -> tuple[float, float]:
        """The model's loss on the held-out rows, and the constant's."""
        layout = self.layout
        if layout.is_row_by_row:
            loss, floor = (self.loss(each, layout.only_held_out) for each in (_own, constant))
            return loss.item(), floor.item()
        # The rows can't be told apart in this loss, so a constant answers for all the others.
        mixed = self.loss(lambda head, out: out.where(layout.mask(out), constant(head, out)))
        floor, share = self.loss(constant), layout.held_out.float().mean().item()
        return max(floor - (floor - mixed) / share, self.loss(_own)).item(), floor.item()


def _own(head: Call, output: Tensor) -> Tensor:
    return output


def score(replay: Replay, passes: Sequence[Pass]) -> Score:
    """Without dropout, and without the penalties that don't depend on the model's output."""
    replay.is_evaluating = True
    scored, rows, size = [], set[int](), 0
    for recorded in passes:
        layout = replay.layouts[recorded]
        held = set(itertools.compress(layout.digests, layout.held_out.tolist()))
        if held - rows:
            scored.append(_Scored(replay, recorded))
            rows, size = rows | held, size + scored[-1].nbytes
        if len(rows) >= _ENOUGH_ROWS or len(scored) >= _MOST_PASSES or size > _MOST_BYTES:
            break
    if not scored or not scored[0].outputs:
        raise ValueError("no rows can be held out")
    constant = _best_constant(scored[:_FITTED_PASSES])
    with torch.no_grad():
        pairs = [each.held_out(constant) for each in scored]
    counts = [int(each.layout.held_out.sum()) for each in scored]
    loss, floor = (
        fmean(side, counts) if all(map(math.isfinite, side)) else math.inf
        for side in zip(*pairs, strict=True)
    )
    if math.isfinite(loss) and not math.isfinite(floor):
        raise ValueError("a constant answer has no finite loss")
    # An image or a sequence of targets is worth more than one row, though less than its length.
    head = scored[0].outputs[0][0]
    items = math.prod(head.shape[:-1]) / len(scored[0].layout.digests)
    if scored[0].layout.row_dim is None:
        return Score(loss, floor, len(rows) * head.shape[0], len(rows) * head.shape[0])
    return Score(loss, floor, len(rows), len(rows) * math.sqrt(max(1, items)))


def _best_constant(scored: list[_Scored]) -> Answer:
    """The better of a fitted constant, and the mean of the model's own outputs."""
    has_many_rows = sum(len(each.layout.digests) for each in scored) >= _ROWS_FOR_IMAGE

    def key_of(head: Call, output: Tensor) -> tuple[Hashable, tuple[int, ...]]:
        shape = tuple(output.shape[1:][-1:])
        if head.op.startswith("conv"):
            pixels = tuple(output.shape[2:])
            shape = (output.shape[1], *(pixels if has_many_rows else (1,) * len(pixels)))
        return head.site, shape

    def answer_from(table: dict[Hashable, Tensor], head: Call, output: Tensor) -> Tensor:
        if (key := key_of(head, output)) not in table:
            table[key] = torch.full(key[1], _START, device=output.device, requires_grad=True)
        return table[key].to(output.dtype).expand(output.shape).contiguous()

    def total(answer: Answer) -> Tensor:
        return torch.stack([each.loss(answer) for each in scored]).sum()

    parts: dict[Hashable, list[Tensor]] = {}
    for head, outputs in (pair for each in scored for pair in each.outputs):
        for output in filter(Tensor.numel, tensors_in(outputs)):
            key = key_of(head, output)
            mean = output.float().sum_to_size(key[1]) * (math.prod(key[1]) / output.numel())
            parts.setdefault(key, []).append(mean)
    means = partial(answer_from, {key: torch.stack(own).mean(0) for key, own in parts.items()})
    constants: dict[Hashable, Tensor] = {}
    fitted = partial(answer_from, constants)
    if total(fitted).requires_grad:
        minimise(partial(total, fitted), constants)
    with torch.no_grad():
        return min((fitted, means), key=lambda each: total(each).nan_to_num(math.inf).item())
