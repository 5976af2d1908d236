"""Tries a batch in ever smaller pieces, undoing each attempt that runs out of memory."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from stepdoctor.memory.batches import Batch, even_spans
from stepdoctor.memory.calm import batch_norms, eagerly
from stepdoctor.memory.check import Check
from stepdoctor.memory.devices import is_out_of_memory, reclaim, release
from stepdoctor.memory.encoded import backward_through_encoder
from stepdoctor.memory.extras import Joiner, detach_all
from stepdoctor.memory.pieces import Pass, UnknownTerm, backward_in_pieces, whole_loss
from stepdoctor.memory.sizing import Sizer, halve
from stepdoctor.memory.state import Buffers, RandomState, graph_leaves
from stepdoctor.memory.step import Step, loss_and_extras
from stepdoctor.memory.weights import Plan

logger = logging.getLogger("stepdoctor")

Result = tuple[Tensor, tuple[Any, ...] | None]

_LONE_ROW = "Expected more than 1 value per channel"
_SURVEY_EVERY = 256
_SECOND_CHECK, _CHECK_EVERY = 16, 256


@dataclass
class Habits:
    """What earlier calls have shown of one loss function."""

    calls: int = 0
    has_other_leaves: bool = False
    """It trains tensors outside the model, which only a walk of its graph can find."""
    draws_beyond_torch: bool = False
    was_checked: bool = False
    splits_until_check: int = 0
    plan: Plan = field(default_factory=Plan)
    joiner: Joiner = field(default_factory=Joiner)

    def due_for_survey(self) -> bool:
        """Walking the graph and saving NumPy's generator cost too much for every step."""
        return self.calls % _SURVEY_EVERY == 0


@dataclass
class History:
    """What earlier calls have left, whatever their loss function."""

    sizer: Sizer
    spare_buffers: Buffers | None = None
    said: set[str] = field(default_factory=set)

    def warn_once(self, message: str, topic: str | None = None) -> None:
        if (topic or message) not in self.said:
            self.said.add(topic or message)
            logger.warning("%s", message)


class Call:
    """One call of a SplitBackward."""

    __slots__ = ("_buffers", "_final", "_generators", "_habits", "_history", "_step", "_survey")

    def __init__(self, step: Step, habits: Habits, history: History) -> None:
        self._step, self._habits, self._history = step, habits, history
        self._survey = habits.due_for_survey()
        self._generators: RandomState | None = None
        self._buffers: Buffers | None = None
        self._final: str | None = None
        """Why there can't be another attempt."""

    def until_it_fits(self, batch: Batch, commit: bool) -> Result:
        step, sizer = self._step, self._history.sizer
        rows = sizer.first_try(batch, step.devices)
        versions = _versions(batch)
        tried: list[int] = []
        shortage = ""
        while True:
            try:
                self._start()
                result = self._attempt(batch, rows)
                if commit:
                    step.gradients.commit()
                break
            except (RuntimeError, ValueError) as error:
                if is_out_of_memory(error):
                    tried.append(rows)
                    shortage = str(error)
                elif tried and _LONE_ROW in str(error):
                    self._final = "batch norm needs more than 1 row"
                else:
                    raise
                release(error)
                if _versions(batch) != versions:
                    self._final = "the loss function has changed the batch in place"
                if self._final is not None or tried.count(1) == 2:
                    sizer.forget()
                    reclaim(step.devices)
                    raise self._giving_up(shortage, tried) from error
            # Out here, the exception and what it holds are gone.
            self._make_room(last_resort=rows == 1)
            sizer.failed(batch, rows, step.devices)
            rows = halve(rows)
        self._note_habits()
        if tried:
            self._history.warn_once(
                f"A batch of {batch.rows} rows ran out of memory, so SplitBackward ran it in "
                f"pieces of at most {rows}. It will go on splitting as needed, without saying so.",
                topic="out of memory",
            )
        return result

    def commit(self) -> None:
        self._step.gradients.commit()

    def undo(self) -> None:
        self._rewind()
        self._step.gradients.restore()

    def _start(self) -> None:
        """Remember the state before the first attempt; return to it before any other."""
        step, history = self._step, self._history
        if self._buffers is not None:
            self._rewind()
            return
        beyond_torch = self._survey or self._habits.draws_beyond_torch
        self._generators = RandomState(step.devices, beyond_torch)
        self._buffers = history.spare_buffers = Buffers(step.modules, history.spare_buffers)

    def _rewind(self) -> None:
        self._step.gradients.discard()
        if self._generators is not None and self._buffers is not None:
            self._habits.draws_beyond_torch |= self._generators.drawn_beyond_torch()
            self._generators.restore()
            self._buffers.restore()

    def _note_habits(self) -> None:
        self._habits.calls += 1
        if self._survey and self._generators is not None:
            self._habits.draws_beyond_torch |= self._generators.drawn_beyond_torch()

    def _make_room(self, last_resort: bool) -> None:
        self._step.gradients.discard()
        if last_resort:
            self._step.gradients.move_to_host()
        reclaim(self._step.devices, thoroughly=last_resort)

    def _giving_up(self, shortage: str, tried: list[int]) -> torch.OutOfMemoryError:
        sizes = ", ".join(map(str, dict.fromkeys(tried)))
        why = f"It can't try again: {self._final}" if self._final else "Even 1 row does not fit"
        if self._step.encode is not None and not self._final:
            why += ", or else the loss over all the embeddings does not"
        return torch.OutOfMemoryError(
            f"{shortage}\nSplitBackward tried {sizes} rows at a time. {why}."
        )

    def _attempt(self, batch: Batch, rows: int) -> Result:
        attempt = self._whole if rows >= batch.rows else self._split
        if not any(tensor.requires_grad for tensor in batch.tensors()):
            return attempt(batch, rows)
        # Whatever computed the batch can be differentiated only once, so that comes last.
        self._habits.has_other_leaves = True
        detached, cuts = batch.detached()
        result = attempt(detached, rows)
        reached = [(original, leaf.grad) for original, leaf in cuts if leaf.grad is not None]
        if any(original.grad_fn is not None for original, _ in reached):
            self._final = "it ran out in the graph that computed the batch, which it can't split"
        self._step.backward_from([pair[0] for pair in reached], [pair[1] for pair in reached])
        return result

    def _whole(self, batch: Batch, _: int) -> Result:
        step, habits = self._step, self._habits
        arguments = batch.whole()
        if step.encode is not None:
            arguments = (step.encode(arguments[0]), *arguments[1:])
        loss, extras = loss_and_extras(step.loss_fn(*arguments))
        if self._survey or habits.has_other_leaves:
            step.backward(loss)
            habits.has_other_leaves |= bool(step.gradients.others())
        else:
            try:
                step.backward(loss, survey=False)
            except RuntimeError:
                self._undo_strangers(loss)
                raise
        return loss.detach(), None if extras is None else detach_all(extras)

    def _undo_strangers(self, loss: Tensor) -> None:
        """Deal with tensors outside the model that the loss had not used when last surveyed."""
        held = self._step.gradients
        strangers = [leaf for leaf in graph_leaves([loss]) if not held.holds(leaf)]
        self._habits.has_other_leaves |= bool(strangers)
        for leaf in strangers:
            if not held.had_any():
                leaf.grad = None
            elif leaf.grad is not None:
                self._final = (
                    "a tensor outside the model has part of a gradient; add it to the model"
                )

    def _split(self, batch: Batch, rows: int) -> Result:
        step, habits = self._step, self._habits
        spans = even_spans(batch.rows, rows)
        if habits.splits_until_check == 0:
            self._check(batch, spans)
        if step.encode is not None:
            result = backward_through_encoder(step, batch, spans)
        else:
            passes = self._backward_in_pieces(batch, spans)
            result = whole_loss(habits.plan, passes), self._joined(passes)
        habits.splits_until_check -= 1
        if batch_norms(step.modules):
            self._history.warn_once(
                "Batch norm in train mode normalises each piece by its own rows, so the split "
                "gradient differs from the whole batch's. GroupNorm, LayerNorm and batch norm in "
                "eval mode are exact."
            )
        return result

    def _check(self, batch: Batch, spans: Sequence[range]) -> None:
        habits = self._habits
        # On a copy, so that a refused loss is refused again.
        plan = replace(habits.plan, laws=dict(habits.plan.laws), guessed=set(habits.plan.guessed))
        Check(self._step, batch, plan, habits.joiner, self._history.warn_once).run(spans)
        habits.splits_until_check = _CHECK_EVERY if habits.was_checked else _SECOND_CHECK
        habits.plan, habits.was_checked = plan, True
        self._rewind()

    def _backward_in_pieces(self, batch: Batch, spans: Sequence[range]) -> list[Pass]:
        """Run the pieces, checking again on any whose loss has a term that is new."""
        habits, checked = self._habits, set()
        while True:
            try:
                with eagerly() if habits.plan.eager else nullcontext():
                    return backward_in_pieces(self._step, batch, spans, habits.plan)
            except UnknownTerm as unknown:
                span, reading = unknown.span, unknown.reading
            self._rewind()
            if reading.compiled and not habits.plan.eager:
                habits.plan.eager = True
            elif span not in checked:
                checked.add(span)
                self._check(batch, [span])
            else:
                habits.plan.guess(reading)

    def _joined(self, passes: Sequence[Pass]) -> Any:
        if passes[0].extras is None:
            return None
        rules = self._habits.plan.weightings([done.reading for done in passes])
        return self._habits.joiner.join([done.extras for done in passes], rules)


def _versions(batch: Batch) -> list[int]:
    return [tensor._version for tensor in batch.tensors() if not tensor.is_inference()]
