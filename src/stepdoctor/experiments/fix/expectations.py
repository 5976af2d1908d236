"""What the repair of each kind of fault may do to a run's results."""

from collections.abc import Iterable
from dataclasses import dataclass

from stepdoctor.findings import Finding

FLATTERS_SCORES = {
    "future-tokens",
    "metric-broadcast",
    "metric-not-reset",
    "target-leak",
    "validation-overlap",
    "wrong-denominator",
}
"""With these faults the script's scores are not true, so a repair may lower them."""

CHANGES_LOSS = {
    "constant-labels",
    "end-token-not-learnt",
    "future-tokens",
    "ignored-labels",
    "label-shift",
    "padding-not-masked",
    "penalty-norm",
    "target-leak",
    "truncated-text",
    "unbounded-loss",
}
"""After their repair the loss measures another task, in training and in evaluation."""

EASES_TRAINING = {
    "detached-term",
    "evaluated-in-train-mode",
    "misdirected-term",
    "repeated-batches",
    "sorted-batches",
    "trained-in-eval-mode",
    "validation-overlap",
}
"""These switch off a penalty or dropout, or change the batches: training's loss may rise."""

CHOICES = {
    "dead-activation",
    "divergence",
    "excessive-decay",
    "excessive-dropout",
    "harmful-loss-setting",
    "harmful-operation",
    "harmful-optimizer-setting",
    "harmful-preparation",
    "input-scale",
    "learning-rate-too-high",
    "majority-class",
    "saturation",
    "signal-scale",
    "target-scale",
    "update-too-small",
}
"""These blame a choice for its outcome. Another choice is a repair only if it does better."""

_NO_HARM = {"anomaly-detection", "unstable-ids"}  # To what one run learns.
MAY_NOT_SHOW = _NO_HARM | {"accumulation-weight", "ineffective-clipping"}
"""Their repair may leave every number as it was."""

_TRAINING = {"graph", "loss", "update"}
_EVALUATION = {"checkpoint", "metric", "mode"}
_RESOURCES = {"device", "memory"}


@dataclass(frozen=True)
class Expectation:
    """What to ask of a run in which some findings have been repaired."""

    scores_may_fall: bool = False
    scores_may_dip: bool = False
    """In train mode, batch norm fits itself to the data that are scored."""
    loss_changes: bool = False
    loss_may_rise: bool = False
    must_improve: bool = False
    must_learn: bool = False
    changes_training: bool = False
    changes_scores: bool = False
    mends_scores: bool = False
    mends_overflow: bool = False

    @classmethod
    def of(cls, findings: Iterable[Finding]) -> "Expectation":
        family = {finding.rule: finding.family for finding in findings}
        rules = family.keys()
        showing = {family[rule] for rule in rules - MAY_NOT_SHOW}
        return cls(
            scores_may_fall=bool(rules & FLATTERS_SCORES),
            scores_may_dip="evaluated-in-train-mode" in rules,
            loss_changes=bool(rules & CHANGES_LOSS),
            loss_may_rise=bool(rules & (CHANGES_LOSS | EASES_TRAINING)),
            must_improve=bool(rules & CHOICES),
            must_learn=bool({family[r] for r in rules - _NO_HARM} - _EVALUATION - _RESOURCES),
            changes_training=bool(showing & _TRAINING or rules & CHANGES_LOSS),
            changes_scores=bool(showing - _RESOURCES),
            mends_scores=bool(showing & _EVALUATION),
            mends_overflow="numerics" in showing,
        )
