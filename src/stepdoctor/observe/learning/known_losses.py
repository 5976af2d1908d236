"""The best constant answer to the common losses, for which there is a formula."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stepdoctor.facts import TracedTensor, ops, source_of
from stepdoctor.observe.learning.copies import DISTRIBUTION_LOSSES, Copy, StepCopies
from stepdoctor.observe.learning.expression import Term
from stepdoctor.torch_compat.dispatch import no_modes

_HUBER_STEPS = 20
_LEAST_PROBABILITY = 1e-12


@dataclass
class KnownTerm:
    """One call of such a loss: `weight` times a mean over its targets, or the root of that."""

    key: Hashable
    """Equal for the calls that share one constant answer."""
    op: str
    options: dict[str, Any]
    targets: Copy
    class_weights: Copy | None
    classes: int
    weight: float
    items: float
    """What the mean is multiplied by: 1, or for a sum the number of its items."""
    is_root: bool

    @property
    def copies(self) -> list[Copy]:
        return [self.targets, *filter(None, [self.class_weights])]

    @property
    def rows(self) -> int:
        numbers = self.targets.numbers
        is_index = self.op in ops.CLASS_LOSSES and not numbers.is_floating_point()
        return numbers.numel() if is_index or not numbers.dim() else len(numbers)

    @property
    def counted_items(self) -> float:
        """`items`, without the labels that are ignored."""
        numbers = self.targets.numbers
        if numbers.is_floating_point():
            return self.items
        with no_modes():
            return self.items * len(_labels(self)) / numbers.numel()


def known_term(term: Term, copies: StepCopies) -> KnownTerm | None:
    """The term as one of these losses, whether torch's own or a difference written by hand."""
    value, items = term.value, 1.0
    is_root = value.op == "sqrt"
    if is_root:
        value = value.inputs[0]
        while value.op == "add" and len(value.inputs) == 1:  # An epsilon.
            value = value.inputs[0]
    while value.op in ("mean", "sum") and value.inputs:
        if value.op == "sum":
            items *= value.inputs[0].numel / max(1, value.numel)
        value = value.inputs[0]
    op, prediction, target = _as_loss(value)
    if not prediction or not target or not (targets := copies.get(target)):
        return None
    options = {k: v for k, v in value.kwargs.items() if not isinstance(v, TracedTensor)}
    weights = value.operand("weight" if op in ops.CLASS_LOSSES else "pos_weight")
    others = set(value.inputs) - {prediction, target, weights}
    if (value.op in ops.LOSSES and others) or (weights and not copies.get(weights)):
        return None
    if options.get("size_average") is not None or options.get("reduce") is not None:
        return None

    classes, size = 0, max(prediction.numel, target.numel)
    if op in DISTRIBUTION_LOSSES:
        axis = -1 if op == "kl_div" else min(1, len(prediction.shape) - 1)
        if (classes := prediction.shape[axis] if prediction.shape else 0) < 2:
            return None
        size //= classes
    elif prediction.shape != target.shape:
        size = math.prod(torch.broadcast_shapes(prediction.shape, target.shape))
    reduction = options.get("reduction", "none")
    if reduction == "sum":
        items *= size
    elif reduction == "batchmean":
        items *= size / prediction.shape[0]
    elif op == "kl_div":  # Its mean counts each class as an item.
        items /= classes
    key = value.site, source_of(prediction).module, classes
    return KnownTerm(
        key, op, options, targets, copies.get(weights), classes, term.weight, items, is_root
    )


def _as_loss(value: TracedTensor) -> tuple[str, TracedTensor | None, TracedTensor | None]:
    """The loss that a call amounts to, and its prediction and target."""
    if value.op in DISTRIBUTION_LOSSES | ops.BINARY_LOSSES | ops.DISTANCE_LOSSES:
        prediction, target = value.operand("input"), value.operand("target")
        if value.op in ops.DISTANCE_LOSSES and target and target.requires_grad:
            return value.op, target, prediction
        return value.op, prediction, target
    is_square = (
        value.op == "square"
        or (value.op == "pow" and value.arg("exponent") == 2)
        or (value.op == "mul" and len(value.inputs) == 2 and value.inputs[0] is value.inputs[1])
    )
    if is_square or value.op == "abs":
        sides = sorted(value.inputs[0].inputs, key=lambda side: not side.requires_grad)
        if value.inputs[0].op == "sub" and len(sides) == 2:
            return "mse_loss" if is_square else "l1_loss", sides[0], sides[1]
    return "", None, None


def constant_scores(terms: list[KnownTerm], *, is_all_data: bool) -> tuple[list[float], float]:
    """What one constant scores in each of these calls, and the relative error that they share.

    A constant that is fitted to a sample does better there than on the rest of the data. The
    scores are raised by the usual size of that effect, unless the sample `is_all_data`.
    """
    fit = _fit_distribution if terms[0].op in DISTRIBUTION_LOSSES else _fit_values
    means, optimism = fit(terms)
    optimism = 0.0 if is_all_data else optimism
    totals = [max(0.0, m) * t.items * (1 + optimism) for t, m in zip(terms, means, strict=True)]
    scores = (math.sqrt(x) if t.is_root else x for t, x in zip(terms, totals, strict=True))
    return [t.weight * x for t, x in zip(terms, scores, strict=True)], optimism / (1 + optimism) / 2


def _fit_distribution(terms: list[KnownTerm]) -> tuple[list[float], float]:
    """The best answer gives each class its share of the targets' weight."""
    masses = [_class_masses(term) for term in terms]
    total = torch.stack([m * t.items for t, (m, _) in zip(terms, masses, strict=True)]).sum(0)
    shares = (total / total.sum().clamp(min=_LEAST_PROBABILITY)).clamp(min=_LEAST_PROBABILITY)
    surprise = -shares.log()
    entropy, *scores = (torch.stack([shares, *(mass for mass, _ in masses)]) @ surprise).tolist()
    means = [score - own for score, (_, own) in zip(scores, masses, strict=True)]
    rows = sum(term.rows for term in terms)
    if terms[0].targets.numbers.is_floating_point():
        return means, 1 / max(1, rows - 1)
    # Miller and Madow's correction, and the share of the classes that were seen only once.
    labels = torch.cat([_labels(term) for term in terms])
    counts = torch.bincount(labels)
    missed = (float((counts > 0).sum() - 1) / 2 + float((counts == 1).sum())) / max(1, len(labels))
    missed = max(0.0, min(missed, math.log(terms[0].classes) - entropy))
    return means, missed / entropy if entropy > 0 else 0.0


def _labels(term: KnownTerm) -> Tensor:
    labels = term.targets.numbers.reshape(-1).long()
    is_class = (labels >= 0) & (labels < term.classes)
    return labels[is_class & (labels != term.options.get("ignore_index", -1))]


def _class_masses(term: KnownTerm) -> tuple[Tensor, float]:
    """The mean loss is this vector times the answer's negative logarithm, less the number."""
    numbers, classes, own = term.targets.numbers, term.classes, 0.0
    weights = term.class_weights.numbers.float() if term.class_weights else 1.0
    if numbers.is_floating_point():
        axis = -1 if term.op == "kl_div" else min(1, numbers.dim() - 1)
        rows = numbers.float().movedim(axis, -1).reshape(-1, classes)
        rows = rows.exp() if term.options.get("log_target") else rows
        counts, divisor = rows.sum(0), float(len(rows))
        if term.op == "kl_div":
            own = -float(torch.xlogy(rows, rows).sum()) / divisor
    else:
        counts = torch.bincount(_labels(term), minlength=classes).float()
        is_mean = term.options.get("reduction") == "mean"
        divisor = float((counts * weights).sum()) if is_mean else numbers.numel()
    smoothing = term.options.get("label_smoothing", 0.0)
    counts = (1 - smoothing) * counts + smoothing * counts.sum() / classes
    return counts * weights / (divisor or 1), own


def _fit_values(terms: list[KnownTerm]) -> tuple[list[float], float]:
    """The best answer has a number for each element of a row, if the rows are of one size."""
    batches = [term.targets.numbers.double().reshape(term.rows, -1) for term in terms]
    if len({batch.shape[1] for batch in batches}) > 1:
        batches = [batch.reshape(-1, 1) for batch in batches]
    rows, first = torch.cat(batches), terms[0]
    optimism = 1 / max(1, len(rows) - 1)
    if first.op in ops.BINARY_LOSSES:
        positive = _positive_weights(first, rows.shape[1])
        hits = positive * rows.mean(0)
        answer = (hits / (hits + 1 - rows.mean(0))).clamp(
            _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY
        )
        losses = [-positive * b * answer.log() - (1 - b) * (-answer).log1p() for b in batches]
        return [float(loss.mean()) for loss in losses], optimism

    answer = rows.mean(0) if first.op == "mse_loss" else rows.median(0).values
    width = {name: first.options[name] for name in ("beta", "delta") if name in first.options}
    for limit in list(width.values()) * _HUBER_STEPS:
        answer = answer + (rows - answer).clamp(-limit, limit).mean(0)
    loss = getattr(F, first.op)
    return [float(loss(answer.expand_as(b), b, **width)) for b in batches], optimism


def _positive_weights(term: KnownTerm, columns: int) -> Tensor | float:
    if term.class_weights is None:
        return 1.0
    weights = term.class_weights.numbers.double().reshape(-1)
    return weights if len(weights) == columns else weights.mean()
