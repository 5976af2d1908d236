"""Follows a NaN or infinity from where it arose to what became of it.

A bad number is only a fault once it reaches the weights: scripts and `GradScaler` skip such steps.
"""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from stepdoctor.facts import BadNumber, Optimizer, Stack, Weight
from stepdoctor.facts.lineage import ancestors
from stepdoctor.observe import first_bad, measures
from stepdoctor.observe.graph import Graph
from stepdoctor.observe.outlines import Outlines
from stepdoctor.observe.scene import Scene

_STALL = 24
"""Bad backward calls in a row with no update. A scaler needs about ten to find its scale."""
_MOST_ANALYSES = 8


class BadNumbers:
    def __init__(self, scene: Scene, outlines: Outlines, on_suspicion: Callable[[], None]) -> None:
        self._scene = scene
        self._outlines = outlines
        self._on_suspicion = on_suspicion
        self.pending: BadNumber | None = None
        self._is_overflow_of_scale = False
        self._in_a_row = 0
        self._analyses = 0
        self.is_spoilt = False
        """The weights are lost, and nothing that follows is worth analysing."""

    def start_afresh(self) -> None:
        self.is_spoilt, self._analyses = False, 0

    def locate(self, bad: Tensor, stack: Stack) -> BadNumber:
        """Where did this tensor's NaN or infinity come from?"""
        scene = self._scene
        number = BadNumber(scene.step, stack, "unknown")
        number.result = first_bad.name_of(*measures.span(bad))
        if weights := self._spoilt_weights():
            holder = self._holder(weights[0])
            number.phase = "update" if weights[0].moved or (holder and holder.steps) else "weights"
            number.step, number.optimizer = max(0, scene.step - 1), holder
            number.weights, number.exact = weights, False
            return number
        if bad.grad_fn is not None:
            first_bad.from_graph(Graph([bad]), self._outlines, number)
        value = scene.recorder.values.get(bad)
        if value and value.is_bad and first_bad.origin_in_trace(value) is not number.value:
            first_bad.from_trace(value, number)
        elif value and number.value and number.phase == "forward" and not number.operands:
            number.operands = list(number.value.inputs)  # The node saved only its result.
        elif number.phase == "input" and number.value:
            self._look_behind_input(number)
        return number

    @staticmethod
    def _look_behind_input(number: BadNumber) -> None:
        """A late batch may be drawn from a tensor that the trace saw go bad during set-up."""
        assert number.value is not None
        for value in ancestors(number.value):
            if (
                value.has_nan
                or value.high == math.inf
                or (value.is_bad and number.result == "-inf")
            ):
                batch = number.operands
                if first_bad.from_trace(value, number).phase == "input":
                    number.operands = batch
                return

    def bad_loss(self, loss: Tensor, stack: Stack) -> None:
        if not self.is_spoilt:
            self._in_a_row += 1
            if self._is_worth_analysing():
                self._hold(self.locate(loss, stack), is_overflow_of_scale=False)

    def bad_gradient(self, number: BadNumber, *, is_overflow_of_scale: bool) -> None:
        # Anomaly detection raises before the gradient arrives anywhere.
        has_arrived = (
            torch.is_anomaly_enabled() or self._with_bad_gradient() or self._spoilt_weights()
        )
        if has_arrived and not self.is_spoilt:
            self._in_a_row += 1
            if self._is_worth_analysing():
                self._hold(number, is_overflow_of_scale=is_overflow_of_scale)

    def _is_worth_analysing(self) -> bool:
        # The allowance saves time when many batches are skipped, and must not hide a fatal one.
        is_open = self.pending is None or self._is_overflow_of_scale
        return is_open and (self._analyses < _MOST_ANALYSES or self._in_a_row == 1)

    def _hold(self, number: BadNumber, *, is_overflow_of_scale: bool) -> None:
        self._analyses += 1
        self._scene.express.steps_left = 0
        self.pending, self._is_overflow_of_scale = number, is_overflow_of_scale
        if not is_overflow_of_scale:
            self._on_suspicion()
        if self._spoilt_weights():
            self._conclude("applied")

    def after_backward(self, *, has_optimizer: bool) -> None:
        number = self.pending
        if number is None:
            return
        number.weights = number.weights or self._with_bad_gradient()
        if not number.weights:
            self._conclude("harmless")
        elif self._in_a_row >= _STALL:
            self._conclude("stalled")
        elif not has_optimizer and self._spoilt_weights():
            self._conclude("applied")

    def after_update(self, optimizer: Optimizer | None, *, was_skipped: bool = False) -> None:
        """The weights may have changed: by an optimizer, or by hand since the last backward."""
        if self.pending is None:
            return
        if self._spoilt_weights():
            self.pending.optimizer = self.pending.optimizer or optimizer
            self._conclude("applied")
        elif optimizer and not was_skipped and not self._with_bad_gradient():
            self._conclude("skipped")

    def check_weights(self, optimizer: Optimizer, stack: Stack, bad_gradients: bool | None) -> None:
        """Look for weights that went bad with no warning from the loss or the hooks."""
        if self.is_spoilt or not (weights := self._spoilt_weights(optimizer.weights)):
            return
        number = BadNumber(self._scene.step, stack, "unknown" if bad_gradients else "update")
        number.weights, number.optimizer, number.exact = weights, optimizer, bad_gradients is False
        self.pending = number
        self._conclude("applied")

    def at_end(self, *, crashed: bool) -> None:
        self.after_update(None)
        if self.pending and not self._is_overflow_of_scale:
            is_stuck = self._in_a_row >= 8 and self._scene.step == 0
            self._conclude("ended" if crashed else "stalled" if is_stuck else "skipped")

    def in_leftovers(self, tensors: Iterable[Tensor], stack: Stack, *, crashed: bool) -> bool:
        """Explain a NaN that the script still holds, and may have stopped for."""
        for tensor in tensors:
            low, high = (
                measures.span(tensor) if tensor.numel() <= measures.MOST_ELEMENTS else (0, 0)
            )
            if high is not None and (math.isnan(high) or (low == high and math.isinf(high))):
                if not self.is_spoilt:
                    self.pending, self._is_overflow_of_scale = self.locate(tensor, stack), False
                    self._conclude("ended" if crashed else "skipped")
                return True
        return False

    def _conclude(self, outcome: str) -> None:
        number, self.pending = self.pending, None
        assert number is not None
        self._in_a_row = 0
        self.is_spoilt = outcome in ("applied", "stalled", "ended")
        if self.is_spoilt or not self._is_overflow_of_scale:
            number.outcome = outcome  # type: ignore[assignment]
            if number.value is None and number.op:
                number.value = self._scene.recorder.only_untraced_call(number.op)
                number.exact = False
            self._scene.registry.survey()
            self._scene.audience.tell("bad_number", number)

    def _spoilt_weights(self, among: list[Weight] | None = None) -> list[Weight]:
        wanted = None if among is None else set(among)
        return [
            weight
            for tensor, weight in self._scene.registry.weights.items()
            if (weight.optimized or weight.steps_with_gradient or weight.gradient is not None)
            and (wanted is None or weight in wanted)
            and math.isfinite(weight.magnitude)
            and not nn.parameter.is_lazy(tensor)
            and not measures.is_finite(tensor)
        ]

    def _with_bad_gradient(self) -> list[Weight]:
        return [
            weight
            for tensor, weight in self._scene.registry.weights.items()
            if tensor.is_leaf and tensor.grad is not None and not measures.is_finite(tensor.grad)
        ]

    def _holder(self, weight: Weight) -> Optimizer | None:
        optimizers = (record for _, record in self._scene.registry.optimizers.items())
        return next((record for record in optimizers if weight in record.weights), None)
