"""Finds the calls that behave differently in training and in evaluation."""

from stepdoctor.facts import Value

_DROPOUTS = frozenset({"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"})


def dropout_state(call: Value) -> bool | None:
    """Whether this call's dropout is active; None if it has none."""
    if call.op in _DROPOUTS:
        rate, active = call.arg(1, "p", 0.5), call.arg(2, "training", call.kwargs.get("train"))
    elif call.op in ("lstm", "gru", "rnn_tanh", "rnn_relu") and len(call.args) == 9:
        rate, active = (call.args[5] if call.args[4] > 1 else 0), call.args[6]
    elif call.op == "scaled_dot_product_attention":
        rate, active = call.arg(4, "dropout_p", 0), True
    else:
        return None
    return bool(active) if isinstance(rate, int | float) and rate > 0 else None


def batch_norm_state(call: Value) -> bool | None:
    """Whether this call uses the batch's statistics; None if it has no others to use."""
    if call.op == "batch_norm" and call.operand(1, "running_mean") is not None:
        return bool(call.arg(5, "training"))
    return None


def kind_of(call: Value) -> str:
    return "batch norm" if call.op == "batch_norm" else "dropout"
