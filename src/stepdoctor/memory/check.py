"""Tries a few rows whole and in pieces, to learn how a loss splits and whether it does."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from stepdoctor.memory.batches import Batch, even_spans, leaves
from stepdoctor.memory.calm import Calm, eagerly, fixed_statistics
from stepdoctor.memory.compare import Errors, Outcome, on_host, sample_gradients
from stepdoctor.memory.devices import is_out_of_memory, reclaim, release
from stepdoctor.memory.encoded import encode_pieces
from stepdoctor.memory.extras import Joiner
from stepdoctor.memory.pieces import Pass, backward_in_pieces, forward, read_pieces
from stepdoctor.memory.state import RandomState
from stepdoctor.memory.step import Step
from stepdoctor.memory.weights import Plan
from stepdoctor.patching.frames import unwatched

_MOST_ROWS = 32
_ROWS_WITHOUT_GRAPH = 16
_MOST_WINDOWS = 6

_USE_ENCODE = (
    "If it compares rows with each other (triplet, contrastive, Dice, RMSE), pass encode=model "
    "and let the loss function take the model's output."
)
_USE_COUNT = (
    "If it is a mean over some number of items, pass count=, a function that takes the same "
    "arguments and returns that number."
)


class _NeedsGraph(Exception):
    """The loss function differentiates by itself, so it can't run without saved tensors."""


class Check:
    """One round of checks. It raises ValueError for a loss that does not split."""

    def __init__(
        self, step: Step, batch: Batch, plan: Plan, joiner: Joiner, warn: Callable[[str], None]
    ) -> None:
        self._step, self._batch, self._plan = step, batch, plan
        self._joiner, self._warn = joiner, warn
        self._calm = Calm()

    def run(self, spans: Sequence[range]) -> None:
        """Check on some windows of rows, each no larger than these pieces if that can tell."""
        size = min(len(spans[0]), _MOST_ROWS)
        if self._step.encode is not None:
            self._shrinking(self._check_encoder, self._window(spans, max(size, 2)))
            return
        told = False
        if size > 1:
            inside = [span[:size] for span in spans if len(span) > 1]
            wanted = min(_MOST_WINDOWS - 1, _MOST_ROWS // size) if len(spans) > 1 else 0
            others = inside[:: -(-len(inside) // wanted)] if wanted else []
            for window in (self._window(spans, size), *others):
                with self._probing():
                    told |= self._check_gradient(window)
        if told:
            return
        # Too few rows to tell, as two hold no triplet. Without a graph, more of them fit.
        window = self._window(spans, _ROWS_WITHOUT_GRAPH)
        try:
            checked = self._shrinking(partial(self._check_value, most=size), window)
        except _NeedsGraph:
            checked = self._shrinking(self._check_gradient, window[:2])
        if checked is None:
            self._guess(spans[0])

    def _window(self, spans: Sequence[range], size: int) -> range:
        """Rows from a lone piece, or else from both ends: a sorted batch differs most there."""
        rows = self._batch.rows
        size = min(size, rows)
        start = spans[0].start if len(spans) == 1 else rows - _first_part(size)
        return range(start, start + size)

    def _shrinking(self, check: Callable[[range], bool], window: range) -> bool | None:
        """Whether the check could tell, on as many of the rows as fit. None if two don't."""
        while len(window) > 1:
            try:
                with self._probing():
                    return check(window)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                release(error)
            reclaim(self._step.devices)
            window = window[: (len(window) + 1) // 2]
        return None

    @contextmanager
    def _probing(self) -> Iterator[None]:
        statistics = fixed_statistics(self._step.modules)
        with unwatched(), self._leaving_no_trace(), eagerly(), statistics, self._calm:
            yield

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        go_back, generators = self._step.bookmark(), RandomState(())
        try:
            yield
            self._calm.still_random |= generators.drawn_beyond_torch()
        finally:
            self._step.gradients.discard()
            go_back()

    def _guess(self, span: range) -> None:
        with self._probing():
            self._plan.guess(read_pieces(self._step, self._batch, [span], self._plan)[0].reading)
        self._assume_independence("two rows don't fit at once")

    def _assume_independence(self, why: str) -> None:
        self._warn(
            f"SplitBackward could not check that this loss splits, as {why}. "
            "It assumes that the rows are independent."
        )

    def _check_gradient(self, window: range) -> bool:
        cut = _first_part(len(window))
        return self._compare(window, [window[:cut], window[cut:]], with_gradient=True)

    def _check_value(self, window: range, most: int) -> bool:
        spans = even_spans(len(window), min(most, len(window) - 1))
        return self._compare(window, [window[s.start : s.stop] for s in spans], with_gradient=False)

    def _compare(self, window: range, spans: list[range], with_gradient: bool) -> bool:
        """Returns whether the window could have shown a difference."""
        step, plan = self._step, self._plan
        whole, expected = self._whole(window, with_gradient)
        if not whole.has_gradient:
            return False
        passes = read_pieces(step, self._batch, spans, plan)
        readings = [done.reading for done in passes]
        in_pieces = {key for reading in readings for key in reading.terms}
        if plan.by_term and not in_pieces >= whole.reading.terms.keys():
            plan.by_term = False
            return self._compare(window, spans, with_gradient)
        plan.learn(whole.reading, readings)
        if self._calm.still_random:
            self._assume_independence("it shuffles or samples")
            self._learn_extras(whole, passes)
            return True

        found = Outcome({**plan.term_values(readings), "loss": plan.value(readings)})
        if with_gradient:
            with self._leaving_no_trace():
                trusting = replace(plan, guessed=set(), count_first=False)
                backward_in_pieces(step, self._batch, spans, trusting)
                found.gradients = sample_gradients(step.gradients.tensors())
        if fault := self._fault(expected, found, lambda: self._whole(window, with_gradient)[1]):
            fault += f" when {len(window)} rows are run in {len(spans)} pieces"
            if step.count is not None:
                raise ValueError(
                    f"This loss does not split by the count= given: {fault}. count= must return "
                    f"the number that the loss divides by. {_USE_ENCODE}"
                )
            raise ValueError(
                f"This loss does not split by rows: {fault}. {_USE_COUNT} {_USE_ENCODE}"
            )
        for place in self._learn_extras(whole, passes):
            self._warn(
                f"The loss function's {place} is neither a sum nor a mean over rows, so "
                "SplitBackward's join of it is approximate. Return per-row values instead."
            )
        if expected.gradients is None:
            return math.isfinite(whole.reading.value) and whole.reading.value != 0
        return any(gradient.any() for gradient in expected.gradients.values())

    def _whole(self, window: range, with_gradient: bool) -> tuple[Pass, Outcome]:
        step, gradients = self._step, None
        with self._leaving_no_trace():
            if with_gradient:
                done, live = forward(step, self._batch, window, self._plan)
                if done.has_gradient:
                    step.backward(live.loss)
                gradients = sample_gradients(step.gradients.tensors())
            else:
                with torch.autograd.graph.saved_tensors_hooks(_keep_scalars, _kept):
                    done = forward(step, self._batch, window, self._plan)[0]
        values = {key: term.value for key, term in done.reading.terms.items()}
        return done, Outcome({**values, "loss": done.reading.value}, gradients)

    def _fault(self, expected: Outcome, found: Outcome, rerun: Callable[[], Outcome]) -> str | None:
        """How the two differ, if by more than rounding."""

        def measure_noise() -> Errors:
            with self._calm.jittering():
                return Errors.between(expected, rerun())

        errors = Errors.between(expected, found)
        rounding = Errors(2 * self._calm.scalar_rounding, self._calm.product_rounding)
        return errors.describe() if errors.are_real(rounding, measure_noise) else None

    def _learn_extras(self, whole: Pass, passes: Sequence[Pass]) -> list[str]:
        if whole.extras is None:
            return []
        weightings = self._plan.weightings([done.reading for done in passes])
        return self._joiner.learn(whole.extras, [done.extras for done in passes], weightings)

    def _check_encoder(self, window: range) -> bool:
        inputs, cut = Batch(self._batch.arguments[:1]), _first_part(len(window))

        def encode(*spans: range) -> Outcome:
            with self._leaving_no_trace():
                outputs = leaves(encode_pieces(self._step, inputs, spans)).items()
            # Labels and indices may flip by rounding, and carry no gradient.
            return Outcome({at: on_host(out) for at, out in outputs if _has_gradient(out)})

        whole, in_pieces = encode(window), encode(window[:cut], window[cut:])
        if self._calm.still_random:
            self._assume_independence("its encoder shuffles or samples")
        elif fault := self._fault(whole, in_pieces, partial(encode, window)):
            raise ValueError(
                f"encode= mixes rows: {fault} when {len(window)} rows are run in 2 pieces. "
                "Move the part that mixes rows into the loss function."
            )
        return True


def _first_part(rows: int) -> int:
    """An uneven cut, which tells more, unless it would leave a lone row."""
    return max(rows * 3 // 8, min(2, rows // 2))


def _has_gradient(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _keep_scalars(tensor: Tensor) -> Tensor | None:
    return tensor.detach() if tensor.numel() == 1 else None


def _kept(tensor: Tensor | None) -> Tensor:
    if tensor is None:
        raise _NeedsGraph
    return tensor
