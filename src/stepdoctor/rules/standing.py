"""Answers "why did this parameter not move", for the rules that share the question."""

from collections.abc import Iterator

from stepdoctor.facts import Backward, Value, Weight
from stepdoctor.facts.lineage import ancestors


def never_had_gradient(weight: Weight) -> bool:
    return weight.trainable and weight.steps_measured > 0 and not weight.steps_with_signal


class Killers:
    """Remembers, for weights whose gradient is exactly zero, the call that made it so."""

    def __init__(self) -> None:
        self._killers: dict[Weight, Value] = {}

    def note(self, backward: Backward) -> None:
        # A loss of zero, such as a hinge that is satisfied, has no gradient to give.
        if backward.killers and backward.loss != 0:
            self._killers |= {w: k for w, k in backward.killers.items() if w.optimized}

    def lasting(self, step: int) -> Iterator[tuple[Value, list[Weight]]]:
        """Each killer with its victims, where no gradient has come through since."""
        victims: dict[object, tuple[Value, list[Weight]]] = {}
        for weight, killer in self._killers.items():
            if weight.silent_since is None or weight.steps_measured < 3:
                continue
            if not weight.steps_with_signal or step - weight.silent_since >= 10:
                site = killer.place, killer.layer, killer.op
                victims.setdefault(site, (killer, []))[1].append(weight)
        return iter(victims.values())


def silence(weights: list[Weight], step: int) -> tuple[int, str]:
    """The step from which these weights have had a zero gradient, and that in words."""
    since = max(weight.silent_since or 0 for weight in weights)
    if since == 0:
        return 0, f"a gradient of exactly zero in all {weights[0].steps_measured} steps measured"
    return since, f"a gradient of exactly zero whenever measured from step {since} to {step}"


class Outsiders:
    """Collects the parameters that get a gradient and are in no optimizer."""

    def __init__(self) -> None:
        self._seen: dict[Weight, Backward] = {}

    def note(self, backward: Backward) -> None:
        for weight in backward.reached or ():
            is_outside = weight.is_parameter and not weight.optimized and backward.after.get(weight)
            if is_outside and len(self._seen) < 2_000:
                self._seen.setdefault(weight, backward)

    def unmoved(self) -> dict[Weight, Backward]:
        """Those that nothing else updates either, each with a backward call that reached it."""
        return {w: seen for w, seen in self._seen.items() if not w.optimized and not w.moved}


def frozen_near(loss: Value) -> list[Weight]:
    """Frozen weights that an optimizer holds, and that lie between the loss and any cut."""
    lineage = ancestors(loss, lambda value: not value.is_cut)
    weights = (value.weight for value in lineage if value.weight)
    return [w for w in dict.fromkeys(weights) if w.optimized and w.frozen_at and not w.trainable]
