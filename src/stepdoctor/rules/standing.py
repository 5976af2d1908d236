"""Answers "why did this parameter not move", for the rules that share the question."""

from stepdoctor.facts import Backward, Review, Value, Weight
from stepdoctor.facts.lineage import ancestors


def never_had_gradient(weight: Weight) -> bool:
    return weight.trainable and weight.steps_measured > 0 and not weight.steps_with_signal


def lasting_kills(review: Review) -> list[tuple[Value, list[Weight]]]:
    """Each call that zeroed some weights' gradient, with those that have had none since."""
    victims: dict[object, tuple[Value, list[Weight]]] = {}
    for weight in (weight for optimizer in review.optimizers for weight in optimizer.weights):
        killer, since = weight.killer, weight.silent_since
        if killer is None or since is None or weight.steps_measured < 3:
            continue
        if weight.loss_when_killed == 0:
            continue  # A loss of zero, such as a hinge that is satisfied, has no gradient to give.
        if not weight.steps_with_signal or review.step - since >= 10:
            site = killer.place, killer.layer, killer.op
            victims.setdefault(site, (killer, []))[1].append(weight)
    return list(victims.values())


def silence(weights: list[Weight], step: int) -> tuple[int, str]:
    """The step from which these weights have had a zero gradient, and that in words."""
    since = max(weight.silent_since or 0 for weight in weights)
    if since == 0:
        return 0, f"a gradient of exactly zero in all {weights[0].steps_measured} steps measured"
    return since, f"a gradient of exactly zero whenever measured from step {since} to {step}"


def outsiders(review: Review) -> dict[Weight, Backward]:
    """Parameters that get a gradient, and that no optimizer and nothing else updates."""
    return {w: seen for w, seen in review.outsiders.items() if not w.optimized and not w.moved}


def frozen_near(loss: Value) -> list[Weight]:
    """Frozen weights that an optimizer holds, and that lie between the loss and any cut."""
    lineage = ancestors(loss, lambda value: not value.is_cut)
    weights = (value.weight for value in lineage if value.weight)
    return [w for w in dict.fromkeys(weights) if w.optimized and w.frozen_at and not w.trainable]
