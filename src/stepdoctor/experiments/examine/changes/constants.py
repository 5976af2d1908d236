"""Changes to the numbers between input and loss: factors, offsets, terms and arguments."""

import ast
import math
from collections.abc import Iterator
from typing import Any

from stepdoctor.analysis.wording import number
from stepdoctor.editing import RemoveArgument
from stepdoctor.experiments.examine.case import Case, maker_of
from stepdoctor.experiments.examine.changes.hypothesis import (
    Hypothesis,
    Rank,
    at_calls,
    by_place,
    name_of,
    on_line,
    rank_if,
    rule_for,
)
from stepdoctor.experiments.examine.tape.records import Call, Data, Operand, Result, parameters_of
from stepdoctor.experiments.examine.tape.replay import Options, with_argument
from stepdoctor.facts import Setting, ops
from stepdoctor.rules.data._source import callee
from stepdoctor.rules.update.rate._settings import rounded

_NEAR, _FAR = 3.0, 10.0
"""A factor nearer to 1 than the first changes little. One beyond the second is abnormal."""
_SMALL_PART = 0.05  # Of what it is added to: the size that a term or noise is brought down to.
_LEAST_DROPOUT, _SEVERE_DROPOUT, _MILD_DROPOUT = 0.25, 0.6, 0.1
_MILD_SMOOTHING = 0.3
_CLASS_WEIGHTS = ("weight", "pos_weight")


def dropout(case: Case) -> Iterator[Hypothesis]:
    """All dropouts with one rate together, as a script often passes one value to them all."""
    groups: dict[float, list[Call]] = {}
    for call in case.calls:
        if (key := call.dropout_key) and _LEAST_DROPOUT <= call.at(key) <= 1:
            groups.setdefault(call.at(key), []).append(call)
    for rate, calls in groups.items():
        better = min(round(1 - rate, 4), _MILD_DROPOUT) if rate > _SEVERE_DROPOUT else 0.0

        def rewrite(call: Call, args: list[Any], kwargs: Options, better: float = better) -> Any:
            return with_argument(call.dropout_key or 1, better)(call, args, kwargs)

        site = max(calls, key=lambda call: call.site.is_users).site
        argument = ("p", 0 if site.layer else 1) if site.is_users else ("dropout",)
        argument = argument if site.op in ops.DROPOUTS else ("dropout",)
        yield Hypothesis(
            "excessive-dropout",
            "dropout",
            f"a dropout of {better:g}",
            at_calls(calls, rewrite),
            rank_if(rate > _SEVERE_DROPOUT),
            location=site.location,
            message=f"a dropout of {rate:g} removes too much for the model to learn",
            label=f"drops {rate:.0%}",
            fix=f"use a dropout of {better:g}: it is the share to drop, not the share to keep",
            setting=Setting("dropout", argument, rate, better, site.chosen_at),
        )


def _scalar(call: Call) -> float | None:
    """The number that the user's own arithmetic combines with a tensor."""
    at, given = call.site.location, call.args[1] if len(call.args) == 2 else None
    if at is None or call.site.layer or call.site.by_library:
        return None
    if isinstance(at.node, ast.Call) and not callee(at.node).startswith(call.op):
        return None
    if isinstance(given, Data) and given.tensor.numel() == 1 and not given.source:
        given = given.tensor.item()
    return given if isinstance(given, int | float) and math.isfinite(given) else None


def _partner(case: Case, call: Call) -> Operand | None:
    """What this call's result is added to."""
    for user in case.users[call]:
        others = [each for each in user.operands if maker_of(each) is not call]
        if user.op in ("add", "sub") and len(others) == 1:
            return others[0]
    return None


def _distance(size: float) -> float:
    """From 1, as a factor."""
    return max(size, 1 / size) if size else math.inf


def factors(case: Case) -> Iterator[Hypothesis]:
    scaling = (c for c in case.calls if c.op in ("mul", "div") and _scalar(c) is not None)
    for calls in by_place(scaling):
        call, value = calls[0], _scalar(calls[0]) or 0.0
        before, after = case.signal(call.operands[0]).size, case.signal(call).size
        harm = _distance(after) / _distance(before) if before else 1.0
        has_whole_numbers = not call.has_weights and not call.operands[0].tensor.is_floating_point()  # type: ignore[union-attr]
        if partner := _partner(case, call):
            share = after / (case.signal(partner).size or math.inf)
            # A penalty's gradient can outweigh the task's while its value does not.
            shrink = _SMALL_PART / max(share, 1 if not call.shape else 0, _SMALL_PART)
            if share > 1 / _NEAR or (not call.shape and value):
                better = rounded(value * shrink if call.op == "mul" else value / shrink)
                yield _number(case, calls, value, better, rank_if(share > _NEAR))
        if _distance(abs(value)) > _NEAR and (harm > 1 or not call.shape) and not has_whole_numbers:
            is_abnormal = harm > _FAR and not (partner and call.shape)
            yield _number(case, calls, value, math.copysign(1.0, value), rank_if(is_abnormal))


def offsets(case: Case) -> Iterator[Hypothesis]:
    for calls in by_place(c for c in case.calls if c.op in ("add", "sub") and _scalar(c)):
        call, value = calls[0], _scalar(calls[0]) or 0.0
        before = case.signal(call.operands[0]).size
        if (
            call.shape
            and case.signal(call).size > _NEAR * before
            and isinstance(value, float | int)
        ):
            yield _number(case, calls, value, 0, rank_if(abs(value) > _FAR * before))


def _number(case: Case, calls: list[Call], value: float, better: float, rank: Rank) -> Hypothesis:
    call, (rule, subject) = calls[0], rule_for(case, calls[0])
    source, role = maker_of(call.operands[0]), "offset" if call.op in ("add", "sub") else "scale"
    is_noise = isinstance(call.operands[0], Data) and call.operands[0].is_noise
    if is_noise:
        role = "strength of the noise"
    elif not call.shape and _partner(case, call):
        role = "weight of this term"
    does = {"mul": "multiplies by", "div": "divides by", "add": "adds", "sub": "subtracts"}[call.op]
    sizes = [number(case.signal(each).size) for each in (call.operands[0], call)]
    evidence = [f"it turns numbers of about {sizes[0]} into numbers of about {sizes[1]}"]
    if partner := _partner(case, call):
        other = number(case.signal(partner).size)
        evidence = [f"it gives about {sizes[1]}, which is added to about {other}"]
    is_penalty = source is not None and source.has_weights and not source.has_data
    return Hypothesis(
        rule,
        subject,
        f"{better:g} for {value:g} {on_line(call)}",
        at_calls(calls, with_argument(1, better)),
        rank,
        location=call.site.location,
        message=f"the {role}, {value:g}, keeps the model from learning",
        label=f"{does} {value:g}",
        fix=f"use {better:g} in place of {value:g}",
        evidence=[
            *evidence,
            "the term is a penalty on the weights" * (is_penalty and not call.shape),
        ],
        setting=Setting("factor", ("other",), value, better, call.site.stack),
        same_as=("excessive-decay",) if is_penalty else (),
    )


def terms(case: Case) -> Iterator[Hypothesis]:
    """One side of a sum that has no factor of its own: a term of the loss, noise, an encoding."""
    sums = (c for c in case.calls if c.op in ("add", "sub") and len(c.operands) == len(c.args) == 2)
    for calls in by_place(c for c in sums if not c.site.layer and not c.site.by_library):
        call = calls[0]
        is_in_loss = call.has_weights and not call.shape
        for side, operand in enumerate(call.operands):
            source, other = maker_of(operand), call.operands[1 - side]
            share = case.signal(operand).size / (case.signal(other).size or math.inf)
            has_factor = source and source.op in ("mul", "div") and _scalar(source) is not None
            is_task = isinstance(operand, Result) and operand.call is case.layout.comparison
            if has_factor or is_task or call is case.layout.comparison:
                continue
            if is_in_loss or share > _NEAR:
                yield _term(case, calls, side, rounded(_SMALL_PART / max(share, 1)), share)


def _term(case: Case, calls: list[Call], side: int, factor: float, share: float) -> Hypothesis:
    def rewrite(call: Call, args: list[Any], kwargs: Options) -> Any:
        return with_argument(side, args[side] * factor)(call, args, kwargs)

    call, at = calls[0], calls[0].site.location
    operand, source = call.operands[side], maker_of(call.operands[side])
    written = at.argument(side, "") if at and at.is_operator else ""
    is_noise = isinstance(operand, Data) and operand.is_noise
    name = "the noise" if is_noise else f"`{written}`" if written else "one term"
    is_penalty = source is not None and source.has_weights and not source.has_data
    return Hypothesis(
        *rule_for(case, call),
        f"{name} times {factor:g} {on_line(call)}",
        at_calls(calls, rewrite),
        rank_if(share > _FAR),
        location=at,
        message=f"{name} outweighs what it is added to, so the model does not learn",
        label=f"{number(share)} times as large as the other side",
        fix=f"scale it down: give it a weight of {factor:g}",
        evidence=["the term is a penalty on the weights" * (is_penalty and not call.shape)],
        related=[(source.site.location if source else None, "it is computed here")],
    )


def arguments(case: Case) -> Iterator[Hypothesis]:
    """Those of torch's functions and layers that are not at their default."""
    for calls in by_place(call for call in case.calls if call.has_weights):
        call = calls[0]
        for name, parameter in parameters_of(call.function).items():
            value, default = call.arg(name), parameter.default
            is_number = isinstance(default, float) and isinstance(value, int | float)
            is_of_loss = call.op in ops.LOSSES and (
                (name in _CLASS_WEIGHTS and value is not None)
                or (name, value) == ("reduction", "sum")
                or (name == "ignore_index" and value >= 0)
            )
            is_setting = name != "momentum" and call.keys().get(name) != call.dropout_key
            is_tiny = name == "eps" and is_number and value < default
            if (is_number or is_of_loss) and is_setting and value != default and not is_tiny:
                yield _argument(case, calls, name, value, default)


def _argument(case: Case, calls: list[Call], name: str, value: Any, default: Any) -> Hypothesis:
    call, is_plain = calls[0], isinstance(value, int | float | str)
    written = f"`{name}={value!r}`" if is_plain else f"`{name}`"
    is_mild = not isinstance(value, int | float) or value <= _MILD_SMOOTHING
    return Hypothesis(
        *rule_for(case, call),
        f"`{name}={default!r}` {on_line(call)}",
        at_calls(calls, with_argument(call.keys()[name], default)),
        rank_if(name in ("label_smoothing", "eps") and not is_mild),
        location=call.site.location,
        message=f"{written} of {name_of(call)} keeps the model from learning",
        label=f"takes {written}",
        fix=f"use `{name}={default!r}`" if is_plain else f"leave `{name}` out, or make it milder",
        setting=Setting(name, (name,), value, default, call.site.chosen_at) if is_plain else None,
        edits=[RemoveArgument(call.site.location, name)],
    )
