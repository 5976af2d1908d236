"""Measures weights and their gradients: the evidence for "why did this parameter not move"."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor, nn

from stepdoctor.facts import Gradients, Optimizer, Weight
from stepdoctor.observe import measures
from stepdoctor.observe.registry import Registry
from stepdoctor.observe.weak import WeakTable

_MOST_OPTIMIZERS = 32
_PATIENCE = 256
"""For how many steps a gradient that stays missing or zero is looked at between inspections."""


@dataclass
class _Start:
    """A weight's sampled elements when first seen, and which have had a gradient or changed."""

    elements: list[float]
    fingerprint: int | None
    latest_fingerprint: int | None
    pushed: set[int] = field(default_factory=set)
    changed: set[int] = field(default_factory=set)


class Census:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._starts: WeakTable[_Start] = WeakTable()
        self._silent: dict[Optimizer, list[int]] = {}
        """Where in each optimizer the weights are that had no signal when last measured."""

    def gradients(self, tensors: Iterable[Tensor]) -> Gradients:
        leaves = [t for t in tensors if t.is_leaf and not nn.parameter.is_lazy(t)]
        norms = measures.norms([tensor.grad for tensor in leaves])
        return {self._registry.weight(t): norm for t, norm in zip(leaves, norms, strict=True)}

    def before_update(self, optimizer: Optimizer, tensors: list[Tensor], step: int) -> Gradients:
        """Tally the gradients that an update is about to use."""
        gradients = self.gradients(tensors)
        self._silent.pop(optimizer, None)
        if len(self._silent) >= _MOST_OPTIMIZERS:
            del self._silent[next(iter(self._silent))]
        silent = self._silent[optimizer] = []
        for index, tensor in enumerate(tensors):
            weight = self._registry.weights.get(tensor)
            if weight is None or weight not in gradients or not weight.trainable:
                continue
            self._tally(weight, gradients[weight], step)
            if not gradients[weight]:
                silent.append(index)
            elif tensor.grad is not None and not tensor.grad.is_sparse:
                pushes = measures.sample(tensor.grad)
                self._start(tensor, weight).pushed |= {i for i, push in enumerate(pushes) if push}
        return gradients

    def has_silent(self, optimizer: Optimizer) -> bool:
        return bool(self._silent.get(optimizer))

    def glance(self, optimizer: Optimizer, tensors: list[Tensor], step: int) -> None:
        """Between inspections, catch a silent weight that wakes: a rare head, an idle expert."""
        silent = self._silent[optimizer]
        for turn, index in enumerate(list(silent)):
            if index >= min(len(tensors), len(optimizer.weights)):
                continue
            weight, gradient = optimizer.weights[index], tensors[index].grad
            if step - (weight.silent_since or 0) > _PATIENCE:
                silent.remove(index)
            elif gradient is None:
                self._tally(weight, None, step)
            elif not weight.steps_with_gradient or (turn == step % len(silent) and gradient.is_cpu):
                # On a GPU, only that there is a gradient; its size would cost a read.
                (norm,) = measures.norms([gradient]) if gradient.is_cpu else (1.0,)
                self._tally(weight, norm, step)
                if norm:
                    silent.remove(index)

    @staticmethod
    def _tally(weight: Weight, norm: float | None, step: int) -> None:
        weight.steps_measured += 1
        weight.steps_with_gradient += norm is not None
        weight.steps_with_signal += bool(norm)
        weight.gradient = norm
        if norm:
            weight.silent_since = None
            weight.largest_gradient = max(weight.largest_gradient, norm)
        elif weight.silent_since is None:
            weight.silent_since = step

    def _start(self, tensor: Tensor, weight: Weight) -> _Start:
        start = self._starts.get(weight)
        if start is None:
            elements, fingerprint = measures.sample(tensor), measures.digest(tensor)
            start = self._starts.set(weight, _Start(elements, fingerprint, fingerprint))
            low, high = measures.span(tensor)
            weight.magnitude = max(abs(low or 0.0), abs(high or 0.0))
        return start

    def compare(self, tensors: Iterable[Tensor]) -> bool:
        """Note how these weights differ from their first values; True if any is new since last."""
        any_changed = False
        for tensor in tensors:
            if nn.parameter.is_lazy(tensor):
                continue
            weight = self._registry.weight(tensor)
            is_new = self._starts.get(weight) is None
            start = self._start(tensor, weight)
            if is_new:
                continue
            fingerprint = measures.digest(tensor)
            any_changed |= fingerprint != start.latest_fingerprint
            start.latest_fingerprint = fingerprint
            # A weight that can't be read is never said to be stuck.
            weight.moved |= fingerprint is None or fingerprint != start.fingerprint
            if weight.stuck_share or not start.changed:
                pairs = enumerate(zip(start.elements, measures.sample(tensor), strict=False))
                start.changed |= {index for index, (then, now) in pairs if then != now}
                weight.stuck_share = len(start.pushed - start.changed) / max(1, len(start.pushed))
            if weight.moved and (weight.rows_alike or weight.steps_measured <= 8):
                weight.rows_alike = _has_equal_rows(tensor)
        return any_changed


def _has_equal_rows(tensor: Tensor) -> bool:
    """Every unit of a layer has the same weights, so that they all compute the same."""
    with measures.quietly():
        numbers = measures.dense(tensor)
        if numbers is None or numbers.dim() < 2 or len(numbers) < 4 or numbers[0].numel() < 2:
            return False
        first = numbers[0]
        scale = 1e-4 * first.abs().max().item()
        others = (numbers[i] for i in range(1, len(numbers), max(1, len(numbers) // 8)))
        return 0 < scale < math.inf and all((row - first).abs().max() <= scale for row in others)
