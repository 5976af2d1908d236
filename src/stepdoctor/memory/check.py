"""Tries a few rows whole and in two pieces, to learn how a loss splits and whether it does."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from stepdoctor.memory.batches import Batch, even_spans, leaves
from stepdoctor.memory.calm import Calm, eagerly, fixed_statistics
from stepdoctor.memory.devices import is_out_of_memory, release
from stepdoctor.memory.encoded import encode_pieces
from stepdoctor.memory.extras import Joiner, Weightings
from stepdoctor.memory.pieces import Pass, backward_in_pieces, forward, read_pieces
from stepdoctor.memory.state import RandomState
from stepdoctor.memory.step import Step
from stepdoctor.memory.terms import Reading
from stepdoctor.memory.weights import Plan
from stepdoctor.patching.frames import unwatched

_MOST_ROWS = 32
_ROWS_WITHOUT_GRADIENT = 16
_MOST_WINDOWS = 4
_SAMPLE = 4096
"""How many entries of each parameter's gradient are compared."""

# Relative errors. Rounding can move a value (terms cancel) or a gradient (a ReLU flips) past the
# first, but hardly both; either alone must pass the second.
_SLIGHT, _GROSS = 1e-5, 1e-2
_NOISE_MARGIN = 4

_ADVICE = (
    "If it is a mean over some number of items, pass count=, a function that takes a piece's "
    "arguments and returns that number. If it compares rows with each other (triplet, "
    "contrastive, Dice, RMSE), pass encode=model and let the loss function take the model's output."
)


@dataclass
class _Outcome:
    values: dict[Hashable, float]
    gradients: dict[Tensor, Tensor] | None


@dataclass
class _Errors:
    value: float
    gradient: float | None

    def exceed(self, noise: "_Errors") -> bool:
        value = self.value - _NOISE_MARGIN * noise.value
        if self.gradient is None:
            return value > 10 * _SLIGHT
        gradient = self.gradient - _NOISE_MARGIN * (noise.gradient or 0)
        return min(value, gradient) > _SLIGHT or max(value, gradient) > _GROSS


class _NeedsGraph(Exception):
    """The loss function differentiates by itself, so it can't run without saved tensors."""


def weightings(plan: Plan, readings: Sequence[Reading]) -> Weightings:
    rows, totals = sum(reading.rows for reading in readings), plan.totals(readings)
    weights = [plan.weights(reading, rows, totals) for reading in readings]
    return {
        "sum": [1.0] * len(readings),
        "rows": [reading.rows / rows for reading in readings],
        **{key: [piece.get(key, 0.0) for piece in weights] for key in totals},
    }


class Check:
    """One round of checks. It raises ValueError for a loss that does not split."""

    def __init__(
        self, step: Step, batch: Batch, plan: Plan, joiner: Joiner, warn: Callable[[str], None]
    ) -> None:
        self._step, self._batch, self._plan = step, batch, plan
        self._joiner, self._warn = joiner, warn
        self._calm = Calm()

    def run(self, spans: Sequence[range]) -> None:
        """Check on the first rows of some of these pieces."""
        windows = [span[:_MOST_ROWS] for span in spans if len(span) > 1]
        if self._step.encode is not None:
            self._shrinking(self._check_encoder, (windows or [self._around(spans[0], 2)])[0])
            return
        wanted = min(_MOST_WINDOWS, max(2, _MOST_ROWS // len(spans[0])))
        told = False
        for window in windows[:: max(1, len(windows) // wanted)][:wanted]:
            with self._probing():
                told |= self._check_gradient(window)
        if told:
            return
        # Pieces too small to tell, as two rows hold no triplet. Without a graph, more rows fit.
        window = self._around(spans[0], _ROWS_WITHOUT_GRADIENT)
        try:
            checked = self._shrinking(lambda rows: self._check_value(rows, len(spans[0])), window)
        except _NeedsGraph:
            checked = self._shrinking(self._check_gradient, window[:2])
        if checked is None:
            self._guess(spans)

    def _around(self, span: range, rows: int) -> range:
        start = max(0, min(span.start, self._batch.rows - rows))
        return range(start, min(start + rows, self._batch.rows))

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
            window = window[: (len(window) + 1) // 2]
        return None

    @contextmanager
    def _probing(self) -> Iterator[None]:
        go_back = self._step.bookmark()
        try:
            with unwatched(), eagerly(), fixed_statistics(self._step.modules), self._calm:
                yield
        finally:
            self._step.gradients.discard()
            go_back()

    def _guess(self, spans: Sequence[range]) -> None:
        """Go by the shape of one piece's graph alone."""
        with self._probing():
            reading = read_pieces(self._step, self._batch, spans[:1], self._plan)[0].reading
        self._plan.guess(reading)
        self._warn(
            "Two rows don't fit at once, so SplitBackward could not check that this loss splits. "
            "It assumes that the rows are independent."
        )

    def _check_gradient(self, window: range) -> bool:
        cut = max(len(window) * 3 // 8, min(2, len(window) // 2))
        return self._compare(window, [window[:cut], window[cut:]], with_gradient=True)

    def _check_value(self, window: range, most: int) -> bool:
        spans = even_spans(len(window), min(most, len(window) - 1))
        spans = [window[span.start : span.stop] for span in spans]
        return self._compare(window, spans, with_gradient=False)

    def _compare(self, window: range, spans: list[range], with_gradient: bool) -> bool:
        step, batch, plan = self._step, self._batch, self._plan
        generators = RandomState(step.devices)
        whole, expected, is_random = self._whole(window, with_gradient)
        passes = read_pieces(step, batch, spans, plan)
        readings = [done.reading for done in passes]
        plan.learn(whole.reading, readings)
        if with_gradient:
            trusting = replace(plan, guessed=set(), count_first=False)
            with self._leaving_no_trace():
                if not is_random:
                    backward_in_pieces(step, batch, spans, trusting)
                gradients = self._sample_gradients()
        values = {**plan.term_values(readings), "loss": plan.value(readings)}
        errors = self._errors(expected, _Outcome(values, gradients if with_gradient else None))
        generators.restore()

        unmatched = whole.reading.terms.keys() - {key for r in readings for key in r.terms}
        wrong = not is_random and errors.exceed(_Errors(0, 0))
        wrong = wrong and errors.exceed(self._noise(window, expected, with_gradient))
        if plan.by_term and (wrong or unmatched) and step.count is None:
            plan.by_term = False
            try:
                return self._compare(window, spans, with_gradient)
            except Exception:
                plan.by_term = True
                raise
        if wrong:
            raise ValueError(self._refusal(window, spans, errors))
        if is_random:
            self._warn(
                "SplitBackward could not check that this loss splits, as it shuffles or samples. "
                "It assumes that the rows are independent."
            )
        self._learn_extras(whole, passes, quietly=is_random)
        if expected.gradients is None:
            return math.isfinite(whole.reading.value) and whole.reading.value != 0
        return is_random or any(gradient.any() for gradient in expected.gradients.values())

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        go_back = self._step.bookmark()
        yield
        self._step.gradients.discard()
        go_back()

    def _whole(self, window: range, with_gradient: bool) -> tuple[Pass, _Outcome, bool]:
        """The window in one piece, and whether chance played a part in it."""
        step, generators = self._step, RandomState(())
        with self._leaving_no_trace():
            if with_gradient:
                done, live = forward(step, self._batch, window, self._plan)
                parts = [scalar.reshape(()) * factor for scalar, factor in live.values()]
                if parts:
                    step.backward(sum(parts[1:], start=parts[0]))
            else:
                with torch.autograd.graph.saved_tensors_hooks(_keep_scalars, _kept):
                    done = forward(step, self._batch, window, self._plan)[0]
            is_random = self._calm.still_random or generators.drawn_beyond_torch()
            values = {key: term.value for key, term in done.reading.terms.items()}
            gradients = self._sample_gradients() if with_gradient else None
        return done, _Outcome({**values, "loss": done.reading.value}, gradients), is_random

    def _noise(self, window: range, expected: _Outcome, with_gradient: bool) -> _Errors:
        self._calm.jitter = True
        try:
            return self._errors(expected, self._whole(window, with_gradient)[1])
        finally:
            self._calm.jitter = False

    def _sample_gradients(self) -> dict[Tensor, Tensor]:
        samples = {}
        for tensor in self._step.gradients.tensors():
            if isinstance(tensor, nn.Parameter) and tensor.grad is not None:
                gradient = tensor.grad
                if gradient.is_sparse:
                    gradient = torch.sparse.sum(gradient, 0).to_dense()
                # An odd stride, so as not to keep to one column.
                sample = gradient.detach().flatten()[:: gradient.numel() // _SAMPLE | 1]
                samples[tensor] = sample.to("cpu", torch.promote_types(sample.dtype, torch.float64))
        return samples

    def _errors(self, expected: _Outcome, found: _Outcome) -> _Errors:
        """The largest relative error of a term, and that of the gradient, beyond rounding."""
        rounding = self._calm.rounding
        value = 0.0
        for key, wanted in expected.values.items():
            got = found.values.get(key, 0.0)
            if math.isfinite(wanted) and got != wanted:
                gap = abs(got - wanted) / max(abs(got), abs(wanted)) if math.isfinite(got) else 1
                value = max(value, gap - rounding)
        if expected.gradients is None or found.gradients is None:
            return _Errors(value, None)
        gradient = _relative_error(expected.gradients, found.gradients)
        return _Errors(value, None if gradient is None else gradient - rounding)

    def _learn_extras(self, whole: Pass, passes: Sequence[Pass], quietly: bool) -> None:
        if whole.extras is None:
            return
        rules = weightings(self._plan, [done.reading for done in passes])
        unfit = self._joiner.learn(whole.extras, [done.extras for done in passes], rules)
        for index, *path in () if quietly else unfit:
            place = "".join(f"[{key!r}]" for key in (index + 1, *path))
            self._warn(
                f"The loss function's result{place} is neither a sum nor a mean over rows, so "
                "SplitBackward's join of it is approximate. Return per-row values instead."
            )

    def _refusal(self, window: range, spans: Sequence[range], errors: _Errors) -> str:
        what, error = "loss", errors.value
        if errors.gradient is not None and errors.gradient > _SLIGHT:
            what, error = "gradient", errors.gradient
        pieces = f"{len(spans)} pieces"
        found = (
            f"its {what} on {len(window)} rows is {100 * error:.2g}% off when made from {pieces}"
        )
        found = found.replace("1e+02%", "100%")
        if self._step.count is not None:
            return (
                f"This loss does not split by the count= given: {found}. count= must return the "
                "number that the loss divides by. If the loss compares rows with each other, "
                "pass encode=model instead, and let the loss function take the model's output."
            )
        return f"This loss does not split by rows: {found}. {_ADVICE}"

    def _check_encoder(self, window: range) -> bool:
        inputs, generators = Batch(self._batch.arguments[:1]), RandomState(())

        def encode(*spans: range) -> dict[Any, Tensor]:
            with self._leaving_no_trace():
                outputs = leaves(encode_pieces(self._step, inputs, spans))
                self._calm.still_random |= generators.drawn_beyond_torch()
            tensors = {path: out for path, out in outputs.items() if isinstance(out, Tensor)}
            return {path: out.detach().to("cpu", torch.float64) for path, out in tensors.items()}

        middle = len(window) // 2
        whole = encode(window)
        error = _relative_error(whole, encode(window[:middle], window[middle:])) or 0
        if error > 10 * _SLIGHT and not self._calm.still_random:
            self._calm.jitter = True
            noise = _relative_error(whole, encode(window)) or 0
            self._calm.jitter = False
            if error > 10 * _SLIGHT + _NOISE_MARGIN * noise:
                raise ValueError(
                    f"encode= mixes rows: its output on {len(window)} rows is {error:.2%} off when "
                    "made from 2 pieces. Move the part that mixes rows into the loss function."
                )
        return True


def _relative_error(expected: dict[Any, Tensor], found: dict[Any, Tensor]) -> float | None:
    """None where the expected values are not finite, as after an overflow in float16."""

    def norm(tensors: Iterator[Tensor]) -> float:
        return math.hypot(*(tensor.norm().item() for tensor in tensors))

    size = max(norm(iter(expected.values())), norm(iter(found.values())))
    if not math.isfinite(size):
        return None
    keys = expected.keys() | found.keys()
    zero = torch.zeros((), device="cpu")
    gap = norm(expected.get(key, zero) - found.get(key, zero) for key in keys)
    return gap / size if size and math.isfinite(gap) else 0.0 if size == 0 else None


def _keep_scalars(tensor: Tensor) -> Tensor | None:
    return tensor.detach() if tensor.numel() == 1 else None


def _kept(tensor: Tensor | None) -> Tensor:
    if tensor is None:
        raise _NeedsGraph
    return tensor
