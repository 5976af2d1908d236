"""Finds the calls that behave differently in training and in evaluation."""

import ast

from stepdoctor.analysis.model_calls import model_call
from stepdoctor.editing import part, variable
from stepdoctor.facts import Location, ModuleInfo, TracedTensor, ops


def is_active(call: TracedTensor) -> bool | None:
    """Whether it drops elements or uses the batch's statistics; None if no mode changes that."""
    if call.op == "batch_norm":
        return bool(call.arg("training")) if call.operand("running_mean") else None
    if call.op in ops.DROPOUTS:
        rate, active = call.arg("p", 0.5), call.arg("training")
    elif call.op in ops.RECURRENT and call.arg("num_layers", 1) > 1:
        rate, active = call.arg("dropout"), call.arg("training")
    elif call.op == "scaled_dot_product_attention":
        rate, active = call.arg("dropout_p", 0), True
    else:
        return None
    return bool(active) if isinstance(rate, int | float) and rate > 0 else None


def repeats_of(call: TracedTensor, calls: list[TracedTensor]) -> int:
    """How often its line ran on the same input, as in Monte Carlo dropout."""

    def summary(each: TracedTensor) -> object:
        return each.stack, each.module, each.inputs[0].shape, each.inputs[0].min, each.inputs[0].max

    if call.inputs[0].op == "embedding":
        return 1  # Looked-up rows have the same range in any batch.
    return sum(summary(other) == summary(call) for other in calls)


def kind_of(call: TracedTensor) -> str:
    return "batch norm" if call.op == "batch_norm" else "dropout"


def names_of(model: ModuleInfo, call: TracedTensor) -> tuple[Location | None, ...]:
    """The expressions that stand for the model around a call, nearest first."""
    called = part(model_call(call), "callee") if call.callers[-1][0] is model else None
    is_named = called and isinstance(called.node, ast.Name | ast.Attribute)
    if called and called.code.endswith((".forward", ".generate")):
        called = part(called, "receiver")
    return called if is_named else None, *variable(model.created_at)
