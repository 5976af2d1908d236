"""The edits that join a graph again where it was cut."""

import ast

from stepdoctor.analysis.calls import in_order
from stepdoctor.analysis.graph_cuts import cuts_behind, explain, is_without_gradients
from stepdoctor.analysis.wording import defined_at
from stepdoctor.editing import Alternative, Code, Replace, SetArgument, SetCallee, part
from stepdoctor.editing.blocks import Without
from stepdoctor.editing.searching import call_of, called_name, frame_beside, holds, parent
from stepdoctor.facts import Location, TracedTensor, ancestors, ops
from stepdoctor.rules.graph._tensor_code import KeepGraph

_AFTER_THRESHOLD = ("float", "double", "to", "type", "type_as", "requires_grad_")


def cut_edits(cut: TracedTensor, loss: TracedTensor | None) -> list[Alternative]:
    at = explain(cut).location
    if at is None or (cut.by_library and not (cut.function or is_without_gradients(cut))):
        return []
    if cut.function == "checkpoint":
        return [
            SetArgument(
                call_of(at, "checkpoint", "checkpoint_sequential"), "use_reentrant", "False"
            )
        ]
    if call_of(at, "sample"):
        return [SetCallee(at, "rsample")]
    if is_without_gradients(cut):
        return _with_gradients(cut, at, loss or cut)
    if cut.op == "autograd.grad":
        return [SetArgument(at, "create_graph", "True", 4)]
    if cut.op in ("gt", "ge"):
        return [_soft(cut, at)]
    if cut.op in ops.DETACHES | ops.TO_PYTHON | {"tensor", "as_tensor", "new_tensor", "alias"}:
        entries = (value for value in ancestors(loss or cut) if _comes_back(value, cut))
        return [KeepGraph(at, next(map(defined_at, entries), None))]
    return []


def _comes_back(value: TracedTensor, cut: TracedTensor) -> bool:
    """It is a new tensor around the numbers that left the graph there."""
    if value.likely_from is not None:
        return cut in ancestors(value.likely_from)
    return value.op in ("tensor", "from_numpy", "alias") and cut in ancestors(value)


def _with_gradients(cut: TracedTensor, switch: Location, loss: TracedTensor) -> list[Alternative]:
    """What only frozen weights compute, such as a teacher's output, stays under the switch."""
    whole = switch.of(switch.statement) if switch.statement else None
    trained = (
        value
        for value in in_order(cuts_behind(loss))
        if not value.grad_enabled
        and any(v.parameter and v.parameter.optimized for v in value.inputs)
    )
    inside = (frame_beside(value.stack, switch) for value in (*trained, cut))
    first = next((at for at in inside if holds(whole, at)), switch)
    return [_call_the_model(cut, switch), Without(switch, first)]


def _call_the_model(cut: TracedTensor, switch: Location) -> Alternative:
    """`model(x)` for `model.predict(x)`, where that only calls the model without gradients."""
    match switch.scope.body if switch.scope else None:
        case [ast.With(body=[ast.Return(ast.Call(callee, given))])] if switch.scope:
            taken = [each.arg for each in switch.scope.args.args[1:]]
            is_plain = ast.unparse(callee) in ("self", "self.forward")
            if is_plain and list(map(ast.unparse, given)) == taken:
                calls = (call_of(at, switch.scope.name) for at in cut.stack)
                return Replace(next(filter(None, calls), None), "$receiver($args)")
    return None


def _soft(cut: TracedTensor, at: Location) -> Alternative:
    """The probabilities, in place of `(probabilities > 0.5).float()`."""
    given, whole = cut.inputs[0], at
    while isinstance(dot := parent(whole), ast.Attribute):
        call = parent(at.of(dot))
        if not isinstance(call, ast.Call) or called_name(call) not in _AFTER_THRESHOLD:
            return None
        whole = at.of(call)
    soft = part(at, "input")
    if whole is at or soft is None:
        return None
    if given.op in ("sigmoid", "softmax"):
        return Replace(whole, Code("$soft", soft=soft))
    is_logit = cut.arg("other") == 0
    return Replace(whole, Code("torch.sigmoid($soft)", soft=soft)) if is_logit else None
