"""Forward and backward over a batch's pieces, for a loss whose rows are independent."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepdoctor.memory.batches import Batch
from stepdoctor.memory.extras import detach_all
from stepdoctor.memory.step import Step, loss_and_extras
from stepdoctor.memory.terms import LossReader, Reading, Term
from stepdoctor.memory.weights import Plan, Totals
from stepdoctor.patching.frames import unwatched

COUNTED = "count="
"""The key of the one term of a loss whose count the user gives."""


class UnknownTerm(Exception):
    """A piece's loss has a term whose law the plan has not settled."""

    def __init__(self, span: range, reading: Reading) -> None:
        self.span, self.reading = span, reading


@dataclass
class Pass:
    """What one piece's forward pass leaves when its graph is gone."""

    reading: Reading
    loss: Tensor
    has_gradient: bool
    extras: tuple[Any, ...] | None


class Live(NamedTuple):
    """What holds a piece's graph: the loss, and each term with its factor in the loss."""

    loss: Tensor
    terms: dict[Hashable, tuple[Tensor, float]]


def forward(step: Step, batch: Batch, span: range, plan: Plan) -> tuple[Pass, Live]:
    if step.count is None:
        reader = LossReader()
        loss, extras = loss_and_extras(reader.run(step.loss_fn, batch.take(span)))
        reading, live = reader.read(loss, len(span), by_term=plan.by_term)
    else:
        count = _checked_count(step.count(*batch.take(span)))
        loss, extras = loss_and_extras(step.loss_fn(*batch.take(span)))
        terms: dict[Hashable, Term] = {COUNTED: Term(loss.item(), (count,), looks_summed=False)}
        reading = Reading(len(span), loss.item(), terms, compiled=False)
        live = {COUNTED: (loss, 1.0)} if loss.requires_grad else {}
    return Pass(reading, loss.detach(), loss.requires_grad, detach_all(extras)), Live(loss, live)


def _checked_count(count: Any) -> float:
    is_number = count.numel() == 1 if isinstance(count, Tensor) else hasattr(count, "__float__")
    if not (is_number and 0 <= float(count) < math.inf):
        raise ValueError(f"count= must return one number, 0 or more, but returned {count!r}.")
    return float(count)


def read_pieces(step: Step, batch: Batch, spans: Sequence[range], plan: Plan) -> list[Pass]:
    """Forward passes that leave no trace."""
    go_back = step.bookmark()
    with unwatched():
        passes = [forward(step, batch, span, plan)[0] for span in step.each_piece(spans)]
    go_back()
    return passes


def backward_in_pieces(step: Step, batch: Batch, spans: Sequence[range], plan: Plan) -> list[Pass]:
    """Accumulate the gradient of the loss over all of `spans`.

    A mean's total count is known only after the last piece. So the first piece estimates it, and
    the gradient is rescaled at the end; where no single factor will do, the pieces run again.
    """
    if plan.count_first:
        passes = read_pieces(step, batch, spans, plan)
        for span, done in zip(spans, passes, strict=True):
            _require_known(plan, span, done.reading)
    else:
        go_back = step.bookmark()
        passes, estimates = _accumulate(step, batch, spans, plan, {})
        corrections = _corrections(plan, [done.reading for done in passes], estimates)
        factor = corrections[0] if corrections else 1.0
        plan.count_first = not all(math.isclose(factor, other) for other in corrections)
        # Under loss scaling, a bad estimate may have overflowed or underflowed float16.
        in_range = 0.25 <= factor <= 4 if step.scaler is not None else factor > 0
        if in_range and not plan.count_first:
            if not math.isclose(factor, 1):
                step.gradients.scale(factor)
            return passes
        step.gradients.discard()
        go_back()
    return _accumulate(step, batch, spans, plan, plan.totals([done.reading for done in passes]))[0]


def _require_known(plan: Plan, span: range, reading: Reading) -> None:
    if not plan.covers(reading):
        raise UnknownTerm(span, reading)


def _accumulate(
    step: Step, batch: Batch, spans: Sequence[range], plan: Plan, known: Totals
) -> tuple[list[Pass], Totals]:
    rows, totals = sum(map(len, spans)), dict(known)

    # A function, so that one piece's graph is gone before the next is built.
    def run(span: range) -> Pass:
        done, live = forward(step, batch, span, plan)
        _require_known(plan, span, done.reading)
        for key, count in plan.counts(done.reading).items():
            if count:
                totals.setdefault(key, count * rows / len(span))
        weights = plan.weights(done.reading, rows, totals)
        parts = [
            scalar.reshape(()) * (factor * weights[key])
            for key, (scalar, factor) in live.terms.items()
            if weights[key]
        ]
        if parts:
            step.backward(sum(parts[1:], start=parts[0]))
        return done

    return [run(span) for span in step.each_piece(spans)], totals


def _corrections(plan: Plan, readings: Sequence[Reading], estimates: Totals) -> list[float]:
    """For each term, the factor between the gradient that it got and the one that it is due."""
    totals = plan.totals(readings)
    factors = [estimates[key] / total if total else 0.0 for key, total in totals.items()]
    uncounted = any(key not in totals for reading in readings for key in reading.terms)
    return [*factors, 1.0] if uncounted else factors


def whole_loss(plan: Plan, passes: Sequence[Pass]) -> Tensor:
    if not any(done.has_gradient for done in passes):
        raise RuntimeError("The loss does not require grad and does not have a grad_fn.")
    return torch.full_like(passes[0].loss, plan.value([done.reading for done in passes]))
