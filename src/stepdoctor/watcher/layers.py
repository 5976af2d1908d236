"""Sums up, layer by layer, where gradient flows."""

import math
from typing import Literal

from stepdoctor.facts import Optimizer, Weight
from stepdoctor.findings import LayerGradient

_MOST_LAYERS = 2_000


def layer_gradients(optimizers: list[Optimizer]) -> list[LayerGradient]:
    groups: dict[object, list[Weight]] = {}
    for weight in dict.fromkeys(
        w for optimizer in optimizers if optimizer.steps for w in optimizer.weights
    ):
        groups.setdefault(weight.layer or weight, []).append(weight)
    return [_summary(weights) for weights in list(groups.values())[:_MOST_LAYERS]]


def _summary(weights: list[Weight]) -> LayerGradient:
    norms = [weight.gradient for weight in weights if weight.gradient is not None]
    norm = math.hypot(*norms) if norms else None
    state: Literal["flowing", "zero", "none", "frozen", "non-finite"]
    if norm is None:
        state = "none" if any(weight.trainable for weight in weights) else "frozen"
    else:
        state = "non-finite" if not math.isfinite(norm) else "flowing" if norm else "zero"
    owner = weights[0].layer or weights[0]
    return LayerGradient(owner.name, sum(math.prod(w.shape) for w in weights), state, norm)
