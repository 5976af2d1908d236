"""Why equal losses give other gradients, and why equal gradients give other updates."""

import math
import re
from collections.abc import Collection

from stepdoctor.experiments.compare.causes.cause import Cause, Pair, listed
from stepdoctor.experiments.compare.causes.graph import Graph
from stepdoctor.experiments.compare.records import (
    Backward,
    Call,
    Operation,
    Parameter,
    Record,
    Totals,
    Update,
)
from stepdoctor.experiments.compare.runs import Run

_RULE = "changed-update"
_SAME_PARAMETER = 1e-3
_OTHER_UPDATE = 1e-2
"""An update is a small difference of large numbers, so its own rounding is large."""
_CLIPPING = ("clip_grad_norm_", "clip_grad_value_", "unscale_", "all_reduce")
_UNIMPORTANT = {"foreach", "error_if_nonfinite", "set_to_none", "verbose"}


def matched(theirs: list[Update], mine: list[Update]) -> list[tuple[Parameter, Parameter, Update]]:
    """Parameters are known by their values, as a refactor may rename and reorder them."""
    left, found = [p for update in theirs for p in update.parameters], []
    for update in mine:
        for own in update.parameters:
            near = [p for p in left if p.before.gap(own.before) < _SAME_PARAMETER]
            if len(near) > 1 and (gradient := own.gradient):  # Such as biases that start at zero.
                near.sort(key=lambda p: p.gradient.gap(gradient) > 0.1 if p.gradient else True)
            if near:
                left = [p for p in left if p is not near[0]]
                found.append((near[0], own, update))
    return found


def gradient_totals(updates: list[Update]) -> Totals:
    totals = Totals()
    for gradient in (p.gradient for update in updates for p in update.parameters if p.gradient):
        totals = totals.plus(gradient.totals)
    return totals


def gradient_gap(theirs: list[Update], mine: list[Update]) -> float:
    totals = gradient_totals(theirs), gradient_totals(mine)
    if not (scale := max(totals[0].norm, totals[1].norm)):
        return 0.0
    pairs = [(one.gradient, other.gradient) for one, other, _ in matched(theirs, mine)]
    gaps = [a.gap(b) * max(a.totals.norm, b.totals.norm) for a, b in pairs if a and b]
    whole = totals[0]._replace(size=0).gap(totals[1]._replace(size=0))
    return max(whole, math.hypot(*gaps) / scale)


def _calls(run: Run, step: int, names: Collection[str]) -> list[Call]:
    return [call for call in run.all(Call, step) if call.name in names]


def _order(run: Run, step: int, record: Record) -> int:
    """How many backward calls of the step came before this record."""
    earlier = run.records[: run.records.index(record)]
    return sum(isinstance(each, Backward) and each.step == step for each in earlier)


def _arguments(theirs: Call, mine: Call) -> tuple[str, str] | None:
    for name, value in mine.arguments.items():
        other = theirs.arguments.get(name, value)
        if name not in _UNIMPORTANT and _differ(value, other):
            return f"`{name}={other}`", f"`{name}={value}`"
    return None


def _differ(one: str, other: str) -> bool:
    try:
        return not math.isclose(float(one), float(other), rel_tol=1e-6)
    except ValueError:
        return one != other


def stale_gradient_cause(pair: Pair, step: int) -> Cause | None:
    """One run has gradients from earlier when its backward call begins, or loses them after it."""
    a, b = pair.a.name, pair.b.name
    theirs, mine = pair.a.all(Backward, step + pair.offset), pair.b.all(Backward, step)
    if not theirs or not mine:
        return None
    clears = _calls(pair.b, step, ["zero_grad"])
    related = [
        (pair.a.at(each.stack), f"in {a}")
        for each in _calls(pair.a, step + pair.offset, ["zero_grad"])
    ]
    for index, own in enumerate(mine):
        other = theirs[index] if len(theirs) == len(mine) else theirs[0] if not index else None
        if other and own.before.norm and not other.before.norm:
            calls = [call for call in pair.b.all(Call) if call.name == "zero_grad"]
            moved = next(filter(None, (pair.own_frame(call.stack) for call in calls)), None)
            return Cause(
                _RULE,
                moved or pair.place(own.stack),
                f"{b} adds these gradients to earlier ones, which {a} has cleared",
                "the gradients are not cleared for this backward call",
                f"call `zero_grad()` for all parameters before `backward()`, as {a} does",
                related=[(pair.b.at(own.stack), "adds to them"), *related[:1]],
            )
        is_lost = not own.before.norm and (
            other.before.norm if other else mine[index - 1].after.norm
        )
        between = [call for call in clears if _order(pair.b, step, call) == index]
        if is_lost and between and not _updates_between(pair.b, step, index):
            message = f"{b} clears gradients here that {a} keeps for the update"
            fix = "call `zero_grad()` once for each update, not for each backward call"
            return Cause(
                _RULE, pair.place(between[-1].stack), message, "zero_grad", fix, related=related[:1]
            )
    return None


def _updates_between(run: Run, step: int, index: int) -> bool:
    return index > 0 and any(_order(run, step, each) == index for each in run.all(Update, step))


def graph_cause(pair: Pair, theirs: Backward, mine: Backward) -> Cause | None:
    """The same loss, of which the runs differentiate other parts."""
    a, b = Graph(pair.a, pair.tolerance), Graph(pair.b, pair.tolerance)
    names = pair.a.name, pair.b.name
    cuts = [_cuts(a, theirs), _cuts(b, mine)]
    for is_mine, own, others in ((True, cuts[1], cuts[0]), (False, cuts[0], cuts[1])):
        other = a if is_mine else b
        for cut in own:
            if any(a.match(cut.outputs[0], each.outputs[0]) for each in others):
                continue
            same = [o for o in other.operations if a.match(o.outputs[0], cut.outputs[0])]
            if not (same := [o for o in same if o.outputs[0].requires_grad and o.step == cut.step]):
                continue
            users = (o for o in b.operations if any(a.match(i, cut.outputs[0]) for i in o.inputs))
            stacks = [cut.stack] if is_mine else [same[-1].stack, *(o.stack for o in users)]
            location = next(filter(None, map(pair.own_frame, stacks)), None) or pair.b.at(stacks[0])
            return Cause(
                "changed-gradient",
                location,
                f"the gradient stops at this value in {names[is_mine]}, and flows on in"
                f" {names[not is_mine]}",
                "detached" if is_mine else "not detached",
                f"use `detach()` and `no_grad` where {names[0]} does, and nowhere else",
                ["the losses are equal, and their gradients are not"],
                [(pair.place_in_a(same[-1].stack if is_mine else cut.stack), f"in {names[0]}")],
            )
    return None


def _cuts(graph: Graph, backward: Backward) -> list[Operation]:
    """The operations before a loss that take a gradient's path and do not carry it on."""
    operations = [each for each in graph.operations if each.step == backward.step]
    used = {
        t.key
        for i in graph.ancestry(backward.loss, len(graph.operations))
        for t in graph.operations[i].inputs
    }
    return [
        each
        for each in operations
        if each.outputs[0].key in used and not each.outputs[0].requires_grad
        if "float" in each.outputs[0].dtype
        if any(t.requires_grad for t in each.inputs) or each.name == "tensor"
    ]


def gradient_work_cause(pair: Pair, step: int) -> Cause | None:
    """What is done to the gradients between backward and the update."""
    a, b = pair.a.name, pair.b.name
    theirs, mine = _calls(pair.a, step + pair.offset, _CLIPPING), _calls(pair.b, step, _CLIPPING)
    fix = f"clip and scale the gradients as {a} does: once, after backward and before the update"
    related = [(pair.place_in_a(each.stack), f"in {a}") for each in theirs[:1]]
    clips = [[call for call in calls if "clip" in call.name] for calls in (theirs, mine)]
    for other, own in zip(*clips, strict=False):
        message = ""
        if own.name != other.name:
            message = f"{b} calls `{own.name}` where {a} calls `{other.name}`"
        elif changed := _arguments(other, own):
            message = f"`{own.name}` gets {changed[1]} in {b}, and {changed[0]} in {a}"
        elif _after(pair.b, step, own) != _after(pair.a, step + pair.offset, other):
            message = f"`{own.name}` comes at another point of the step in {b} than in {a}"
        if message:
            return Cause(
                _RULE,
                pair.place(own.stack),
                message,
                "the gradients differ from here",
                fix,
                related=related,
            )
    if len(clips[1]) > len(clips[0]):
        message = (
            f"{b} calls `{clips[1][-1].name}` more often in a step than {a}, or on other parts"
        )
        message = message if clips[0] else f"{b} calls `{clips[1][0].name}`, and {a} does not"
        return Cause(_RULE, pair.place(clips[1][0].stack), message, "clips", fix, related=related)
    if len(clips[0]) > len(clips[1]):
        late = [call for call in pair.b.all(Call, step + 1) if "clip" in call.name]
        stacks = [each.stack for each in (*late[:1], *pair.b.all(Update, step))]
        message = f"{a} calls `{clips[0][0].name}` before this update, and {b} does not"
        own = next(
            (line.stack for line in pair.b.lines if "clip_grad" in pair.b.text(line.stack[0])), None
        )
        return Cause(
            _RULE,
            pair.place(own or stacks[0]),
            message,
            "not clipped for the update",
            fix,
            related=related,
        )
    return None


def _after(run: Run, step: int, call: Call) -> tuple[bool, bool]:
    """Whether a call follows the step's last backward call, and a scaler's `unscale_`."""
    earlier = run.records[: run.records.index(call)]
    is_unscaled = any(
        isinstance(c, Call) and (c.step, c.name) == (step, "unscale_") for c in earlier
    )
    return _order(run, step, call) == len(run.all(Backward, step)), is_unscaled


def parameters_cause(pair: Pair, theirs: list[Update], mine: list[Update]) -> Cause | None:
    """The runs train other parameters."""
    pairs, a, b = matched(theirs, mine), pair.a.name, pair.b.name
    both = [(one, other) for one, other, _ in pairs if one.gradient and other.gradient]
    trained = [[p for u in each for p in u.parameters if p.gradient] for each in (theirs, mine)]
    only = [
        [p for p in trained[side] if not any(p is each[side] for each in both)] for side in (0, 1)
    ]
    if not mine or bool(only[0]) == bool(only[1]):
        return None
    side = bool(only[1])
    names = listed([p.name or str(list(p.before.shape)) for p in only[side]])
    freezing = (
        line.stack for line in pair.b.lines if "requires_grad" in pair.b.text(line.stack[0])
    )
    location = next(filter(None, map(pair.own_frame, freezing)), None) or pair.place(mine[0].built)
    return Cause(
        _RULE,
        location,
        f"only {(a, b)[side]} trains {names}",
        "other parameters",
        f"register, freeze and give the optimizer the same parameters as {a} does",
        related=[(pair.place_in_a(theirs[0].built), f"the optimizer of {a}")] if theirs else [],
    )


def update_cause(pair: Pair, step: int, theirs: list[Update], mine: list[Update]) -> Cause | None:
    pairs, a, b = matched(theirs, mine), pair.a.name, pair.b.name
    pairs = [each for each in pairs if each[0].gradient and each[1].gradient]
    gaps = sorted(one.change.gap(other.change) for one, other, _ in pairs)
    if not gaps or all(one.change.key == other.change.key for one, other, _ in pairs):
        return None
    related = [(pair.place_in_a(theirs[0].built), f"in {a}")]
    for one, own, update in pairs:
        other = next(each for each in theirs if any(p is one for p in each.parameters))
        names = [n for n, v in own.settings.items() if _differ(v, one.settings.get(n, v))]
        if one.settings.get("weight_decay") == own.settings.get("weight_decay") == "0.0":
            names = [name for name in names if name != "decoupled_weight_decay"]
        if names and one.change.key != own.change.key:
            cause = _setting_cause(pair, step, update, names[0], one, own)
            if other.optimizer != update.optimizer:
                cause.evidence.append(
                    f"the optimizer is `{update.optimizer}` in {b}, and `{other.optimizer}` in {a}"
                )
            cause.related = [*cause.related, *related]
            return cause
    # Adam turns the rounding of a gradient that should be zero into a full step, in a few tensors.
    if gaps[(len(gaps) - 1) // 2] < max(_OTHER_UPDATE, pair.tolerance):
        return None
    update, fix = pairs[0][2], f"update the weights as {a} does, if the change is not meant"
    if update.optimizer != theirs[0].optimizer:
        message = (
            f"the optimizer is `{update.optimizer}` in {b}, and `{theirs[0].optimizer}` in {a}"
        )
    elif any(one.state and not own.state for one, own, _ in pairs):
        message = (
            f"{b} builds the optimizer anew, so it loses the state, such as moments, that {a} keeps"
        )
        fix = "build the optimizer once, before the loop"
    else:
        message = f"the optimizer makes another update in {b} from the same gradients and settings"
    return Cause(
        _RULE,
        pair.place(update.built or update.stack),
        message,
        "the optimizer",
        fix,
        related=related,
    )


def _setting_cause(
    pair: Pair, step: int, update: Update, name: str, one: Parameter, own: Parameter
) -> Cause:
    a, b = pair.a.name, pair.b.name
    values = [_short(each.settings[name]) for each in (one, own)]
    setting = "the learning rate `lr`" if name == "lr" else f"the optimizer's `{name}`"
    message = f"{setting} is {values[1]} in {b}, and {values[0]} in {a}"
    evidence = [
        f"the gradients are the same; the first update that differs is that of `{own.name}`"
    ]
    cause = Cause(
        _RULE,
        pair.place(update.built),
        message,
        f"sets `{name}`",
        f"give it `{name}={values[0]}`, if the change is not meant",
        evidence if own.name else [],
    )
    earlier = pair.b.records[: pair.b.records.index(update)]
    assigning = re.compile(rf"\['{re.escape(name)}'\] \S?=")
    by_hand = [
        line
        for line in pair.b.lines
        if line.step <= step and assigning.search(pair.b.text(line.stack[0]))
    ]
    built, stepped = (
        [
            [
                c
                for c in records
                if isinstance(c, Call)
                and c.owner == owner
                and c.step <= step
                and c.name != "load_state_dict"
            ]
            for records in (pair.a.records, earlier)
        ]
        for owner in ("new scheduler", "scheduler")
    )
    optimizers = [
        [c for c in run.all(Call) if c.owner == "new optimizer"] for run in (pair.a, pair.b)
    ]
    is_built_so = all(optimizers) and any(
        _differ(x.arguments.get(name, ""), y.arguments.get(name, ""))
        for x, y in zip(*optimizers, strict=False)
    )
    if is_built_so or (name not in ("lr", "momentum", "betas") and not by_hand):
        return cause
    schedule_fix = (
        f"follow the schedule of {a}: the same scheduler and arguments, stepped at the same points"
    )
    if by_hand:
        cause.location, cause.fix = pair.place(by_hand[-1].stack), schedule_fix
        if not pair.own_frame(by_hand[-1].stack):
            returning = [
                line
                for line in pair.b.lines
                if line.step == by_hand[-1].step
                and any(pair.b.value(d).text == own.settings[name] for d in line.writes.values())
            ]
            cause.location = next(
                filter(None, (pair.own_frame(line.stack) for line in returning)), cause.location
            )
        return cause
    cause.fix = schedule_fix if any(built) else cause.fix
    for other, mine in zip(*built, strict=False):
        changed = (
            _arguments(other, mine)
            if other.name == mine.name
            else (f"`{other.name}`", f"`{mine.name}`")
        )
        if changed:
            cause.location, cause.label = pair.place(mine.stack), "the scheduler"
            cause.evidence.append(f"the scheduler has {changed[1]} in {b}, and {changed[0]} in {a}")
            cause.related = [(pair.place_in_a(other.stack), f"the scheduler of {a}")]
            return cause
    # Its constructor steps it once.
    steps = [
        [c for c in calls if all(c.stack != new.stack for new in made)]
        for calls, made in zip(stepped, built, strict=True)
    ]
    if built[1]:
        cause.location, cause.label = pair.place(built[1][-1].stack), "the scheduler"
    if len(built[0]) == len(built[1]) and (
        len(steps[0]) != len(steps[1]) or (steps[1] and pair.own_frame(steps[1][-1].stack))
    ):
        later = [
            c
            for c in pair.b.all(Call)
            if (c.owner, c.name) == ("scheduler", "step")
            and all(c.stack != new.stack for new in built[1])
        ]
        if calls := steps[1] or later:
            cause.location, cause.label = pair.place(calls[-1].stack), "steps the scheduler"
        cause.evidence.append(
            f"before this update, the count of `scheduler.step()` is {len(steps[1])} in {b}, and"
            f" {len(steps[0])} in {a}"
        )
        cause.related = [(pair.a.at(each.stack), f"{a} steps it here") for each in steps[0][-1:]]
    return cause


def _short(text: str) -> str:
    try:
        return f"{float(text):.6g}"
    except ValueError:
        return text
