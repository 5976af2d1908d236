"""Splits a loss into the terms that are added up in it."""

from dataclasses import dataclass

from stepdoctor.facts import Value
from stepdoctor.facts.lineage import CASTS, RESHAPES, graph_of

LOSSES = frozenset(
    {"cross_entropy", "nll_loss", "kl_div", "ctc_loss", "mse_loss", "l1_loss", "smooth_l1_loss"}
    | {"huber_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits"}
    | {"poisson_nll_loss", "gaussian_nll_loss", "soft_margin_loss", "multi_margin_loss"}
    | {"multilabel_soft_margin_loss"}
)
"""torch's losses that take a prediction and a target, in that order."""
LAYER_CALLS = frozenset(
    {"linear", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "addmm"}
    | {"conv_transpose3d", "bilinear", "matmul", "mm", "embedding", "embedding_bag"}
    | {"lstm", "gru", "rnn_tanh", "rnn_relu", "multi_head_attention_forward"}
)
_LINEAR = RESHAPES | CASTS | {"mean", "sum", "stack", "cat", "clone", "squeeze", "unsqueeze"}


@dataclass
class Term:
    value: Value
    sign: int
    joined_by: Value | None
    """The addition or subtraction that brought it in."""


def terms_of(loss: Value) -> tuple[list[Term], list[Value]]:
    """The terms, and the additions that join them."""
    terms, sums = [], []
    pending, seen = [Term(loss, 1, None)], set()
    while pending:
        term = pending.pop()
        value, sign = term.value, term.sign
        if (value, sign) in seen:
            continue
        seen.add((value, sign))
        tracked = [source for source in value.inputs if source.tracked]
        if not value.tracked or value.weight or not value.inputs:
            terms.append(term)
        elif value.op in ("add", "sub", "rsub"):
            sums.append(value)
            signs = {"add": (1, 1), "sub": (1, -1), "rsub": (-1, 1)}[value.op]
            for position, side in enumerate(signs):
                if operand := value.operand(position, "other"):
                    pending.append(Term(operand, sign * side, value))
        elif value.op in _LINEAR or value.op == "neg":
            side = -1 if value.op == "neg" else 1
            joint = value if len(value.inputs) > 1 else term.joined_by
            pending += [Term(source, sign * side, joint) for source in value.inputs]
        elif (factor := _factor(value, tracked)) is not None:
            if factor:
                pending.append(Term(tracked[0], sign if factor > 0 else -sign, term.joined_by))
        else:
            terms.append(term)
    return terms, sums


def _factor(value: Value, tracked: list[Value]) -> float | None:
    """The constant that a product or quotient scales its one tracked operand by."""
    if value.op not in ("mul", "div") or len(tracked) != 1:
        return None
    other = value.arg(1, "other") if tracked[0] is value.arg(0) else value.arg(0)
    if value.op == "div" and tracked[0] is not value.arg(0):
        return None
    if isinstance(other, Value):
        return other.high if other.numel == 1 else None
    return other if isinstance(other, int | float) else None


def loss_calls(loss: Value) -> list[Value]:
    """The calls of torch's own losses that `loss` trains."""
    return [value for value in graph_of(loss) if value.op in LOSSES and value.operand(0, "input")]


def applies_weights(value: Value) -> bool:
    """It is a layer's call, such as `linear`, on a parameter."""
    operands = (source.inputs[0] if source.op in ("t", "T") else source for source in value.inputs)
    return value.op in LAYER_CALLS and any(s.weight and s.weight.is_parameter for s in operands)
