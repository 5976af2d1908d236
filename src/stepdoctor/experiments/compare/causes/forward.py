"""Words the difference between two operations, and finds the user's line that decided it."""

import re

from stepdoctor.experiments.compare.causes.cause import GENERATOR_NAMES, Cause, Pair, covers
from stepdoctor.experiments.compare.causes.draws import changed_draws
from stepdoctor.experiments.compare.causes.flow import History
from stepdoctor.experiments.compare.causes.graph import (
    Departure,
    Walk,
    changed_arguments,
    is_rearranging,
)
from stepdoctor.experiments.compare.records import (
    Call,
    Forward,
    Operation,
    Record,
    Stack,
    Summary,
    Update,
)
from stepdoctor.experiments.compare.runs import Run
from stepdoctor.facts import Location

_LOSS = re.compile("loss|entropy|kl_div")
_FROM_COMMAND_LINE = re.compile(r"parse_\w*args|argv|environ")
_LOADER_SETTINGS = ("batch_size", "shuffle", "drop_last", "num_workers")
_ITERATING = re.compile(r"for |.*\bnext\(")


def forward_cause(
    pair: Pair, theirs: Summary, Update, mine: Summary, tolerance: float
) -> Cause | None:
    walk = Walk(pair, tolerance)
    if (found := walk.departure(theirs, mine)) is None:
        return None
    cause = _missing(pair, found) if found.mine is None else _cause(pair, walk, found, found.mine)
    return _at_loader(pair, cause) if cause and cause.rule == "changed-data" else cause


def _at_loader(pair: Pair, cause: Cause) -> Cause:
    """A loop over a loader only delivers what the loader was built to give."""
    history, at = History(pair.b, pair.b), cause.location
    for index, line in enumerate(history.lines):
        if at and line.stack[0][:2] == (at.file, at.line) and _ITERATING.match(history.text(index)):
            for name, digest in line.reads.items():
                origin = history.origin(index, name)
                if pair.b.value(digest).kind == "loader" and origin is not None:
                    built = [call.stack for call in pair.b.all(Call) if call.owner == "new loader"]
                    own = [
                        s
                        for s in built
                        if history.lines[origin].stack[0].line in (e.line for e in s)
                    ]
                    cause.location, cause.label = pair.place((own or built)[0]), "the loader"
                    cause.message = f"the loader gives other batches in {pair.b.name}"
                    return loader_cause(pair) or cause
    return cause


def _cause(pair: Pair, walk: Walk, found: Departure, operation: Operation) -> Cause:
    if "step" in (operation.name, found.theirs and found.theirs.name):
        return _by_hand(pair, operation, found.theirs)
    changed = (
        changed_arguments(found.theirs, operation) if _is_same_call(found) and found.theirs else []
    )
    if any(name == "training" for name, _, _ in changed) and operation.layer:
        return _mode(pair, operation)
    index = line_of(pair.b, operation)
    is_outside = not all(
        walk.a.has(each) or walk.b.maker(each, 1 << 62) for each in operation.inputs
    )
    is_data = not operation.outputs[0].requires_grad and not operation.layer
    cause = None
    if index is not None and is_data and _ITERATING.match(pair.b.text(operation.stack[0])):
        cause = loader_cause(pair) or changed_draws(pair, "<torch>", index)
    if index is not None and operation.is_random and not changed and _is_same_call(found):
        cause = cause or changed_draws(pair, "<torch>", index)
    if (is_outside or not operation.inputs) and not changed and not operation.is_random:
        cause = cause or (loader_cause(pair) if is_outside else None) or _python_cause(pair, index)
    return cause or _changed(pair, walk, found, changed, index)


def _by_hand(pair: Pair, mine: Operation, theirs: Operation | None) -> Cause:
    """One run has an optimizer, and the other changes its weights itself."""
    a, b = pair.a.name, pair.b.name
    built = [each.built for each in pair.b.all(Update) if mine.name == "step"]
    return Cause(
        "changed-update",
        pair.place([*built, mine.stack][0]),
        f"{b} makes another update than {a}, from the same gradients",
        "changes the weights",
        f"update the weights as {a} does, if the change is not meant",
        related=[(pair.place_in_a(theirs.stack), f"in {a}")] if theirs else [],
        step=mine.step,
    )


def _is_same_call(found: Departure) -> bool:
    return bool(found.mine and found.theirs and found.mine.name == found.theirs.name)


def line_of(run: Run, record: Operation | Forward) -> int | None:
    """The execution of the statement in which a call was made."""
    count, has_passed, last = 0, False, None
    for each in run.records:
        has_passed = has_passed or each is record
        if count < len(run.lines) and each is run.lines[count]:
            if covers(run.lines[count], record.stack) and not run.lines[count].is_call:
                if has_passed:
                    return count
                last = count
            count += 1
    return last


def _rule(pair: Pair, operation: Operation) -> str:
    """By where the operation lies: before the model, after it, or inside."""
    records: list[Record] = pair.b.records if operation in pair.b.records else pair.a.records
    position = records.index(operation)
    later = next((r for r in records[position:] if isinstance(r, Forward)), None)
    is_inside = later and later.step == operation.step and _is_within(operation.stack, later.stack)
    if operation.is_random and "training" not in operation.arguments:
        return "changed-draws"
    if _LOSS.search(operation.name):
        return "changed-loss"
    if is_rearranging(operation) and operation.outputs[0].requires_grad:
        return "changed-layout"
    if is_inside or operation.layer:
        return "changed-operation"
    return "changed-loss" if operation.outputs[0].requires_grad else "changed-data"


def _is_within(inner: Stack, outer: Stack) -> bool:
    return bool(outer) and inner[-len(outer) :] == outer


def _place(pair: Pair, operation: Operation, in_a: bool = False) -> Location | None:
    return (pair.place_in_a if in_a else pair.place)(operation.built or operation.stack)


def _name(operation: Operation) -> str:
    return f"`{operation.layer if operation.built and not operation.is_random else operation.name}`"


def _changed(
    pair: Pair,
    walk: Walk,
    found: Departure,
    changed: list[tuple[str, str | None, str | None]],
    index: int | None,
) -> Cause:
    mine, theirs, a, b = found.mine, found.theirs, pair.a.name, pair.b.name
    assert mine
    location, fix = _place(pair, mine), f"compute it as {a} does, if the change is not meant"
    related = [(_place(pair, theirs, in_a=True), f"in {a}")] if theirs else []
    evidence = ["this is the first operation on the way to that result whose output differs"]
    is_shared = not pair.own_frame(mine.built or mine.stack)
    if changed and theirs:
        texts = [
            " and ".join(_argument(each[0], each[side]) for each in changed[:3]) for side in (1, 2)
        ]
        message = f"{_name(mine)} gets {texts[1]} in {b}, and {texts[0]} in {a}"
        label, fix = "another argument", f"give it {texts[0]}, if the change is not meant"
        if is_shared and (defined := _number_origin(pair, mine, index)):
            location, related = defined, [(location, "used here"), *related]
    elif theirs is None:
        message, label = f"{b} applies {_name(mine)} here, and {a} does not", f"only in {b}"
    elif theirs.name == mine.name:
        message, label = f"{_name(mine)} gets other tensors in {b} than in {a}", "other inputs"
        if sorted(each.digest for each in mine.inputs) == sorted(e.digest for e in theirs.inputs):
            message = f"{_name(mine)} gets its tensors in another order in {b} than in {a}"
        if mine.is_random:
            message, label = f"{_name(mine)} draws other numbers in {b} than in {a}", "this draw"
        elif walk.same_inputs(theirs, mine):
            message, label = f"{_name(mine)} gives another result in {b} than in {a}", "same inputs"
        elif mine.built and (own := pair.own_frame(mine.stack)):
            location = own
    else:
        message = f"{b} computes {_name(mine)} here, where {a} computes {_name(theirs)}"
        label = "another operation"
        if (mine.built and not theirs.built) or is_shared:
            location = pair.own_frame(mine.stack) or location
    if is_shared and not changed and not pair.own_frame(mine.stack):
        # The line is the same in both, so what differs is how its input was chosen.
        chosen = pair.own_frame(found.source.stack) if found.source else None
        chosen = chosen or _only_in_a(pair, theirs, location) or _passing_line(pair, index)
        if chosen:
            location, related = chosen, [(location, "the result differs from here"), *related]
    if theirs and (kinds := {each.outputs[0].dtype for each in (mine, theirs)}) and len(kinds) > 1:
        evidence.append(
            f"its dtype is {mine.outputs[0].dtype} in {b}, and {theirs.outputs[0].dtype} in {a}"
        )
    if theirs and mine.outputs[0].layout != theirs.outputs[0].layout:
        shapes = [list(each.outputs[0].shape) for each in (mine, theirs)]
        evidence.append(f"its shape is {shapes[0]} in {b}, and {shapes[1]} in {a}")
    if mine.built:
        related.append((pair.b.at(mine.stack), "called here"))
    return Cause(_rule(pair, mine), location, message, label, fix, evidence, related)


def _argument(name: str, value: str | None) -> str:
    if value is None:
        return "no such argument" if name.isdecimal() else f"no `{name}`"
    return f"`{value}`" if name.isdecimal() else f"`{name}={value}`"


def _only_in_a(pair: Pair, theirs: Operation | None, mine: Location | None) -> Location | None:
    """A line of `a` that lies in the same file, in a branch that `b` does not take."""
    own = Pair(pair.b, pair.a, 0, 0).own_frame((*theirs.stack, *theirs.built)) if theirs else None
    return own if own and mine and own.file == mine.file else None


def _passing_line(pair: Pair, index: int | None) -> Location | None:
    """A statement of `b` alone that gave this one a value."""
    history = History(pair.b, pair.b)
    for name in history.lines[index].reads if index is not None else ():
        origin = history.origin(index or 0, name)
        if origin is not None and (own := pair.own_frame(history.lines[origin].stack[:1])):
            return own
    return None


def _missing(pair: Pair, found: Departure) -> Cause | None:
    if (theirs := found.theirs) is None:
        return None
    a, b = pair.a.name, pair.b.name
    stacks = [each.stack for each in (found.source, found.user) if each]
    stacks = stacks or [pair.b.all(Operation)[-1].stack]
    if found.user is None:  # The loss itself, which `a` goes on to change.
        made = (
            o
            for o in pair.b.all(Operation)
            if theirs.inputs[:1] and o.outputs[0].gap(theirs.inputs[0]) < pair.tolerance
        )
        stacks = [each.stack for each in made][-1:] or stacks
    location = next(filter(None, map(pair.own_frame, stacks)), None)
    location = location or _only_in_a(pair, theirs, pair.b.at(stacks[0])) or pair.b.at(stacks[0])
    return Cause(
        _rule(pair, theirs),
        location,
        f"{a} applies {_name(theirs)} to this value, and {b} does not",
        f"no {_name(theirs)} in {b}",
        f"apply it in {b} too, if the change is not meant",
        ["up to here the runs compute the same"],
        [(_place(pair, theirs, in_a=True), f"in {a}")],
    )


def _mode(pair: Pair, operation: Operation) -> Cause:
    a, b = pair.a.name, pair.b.name
    is_training = operation.arguments.get("training") == "True"
    now, wanted = ("training", "eval") if is_training else ("evaluation", "train")
    earlier = pair.b.records[: pair.b.records.index(operation)]
    switches = [each for each in earlier if isinstance(each, Call) and each.name == "train"]
    theirs = [
        each for each in pair.a.all(Call) if each.name == "train" and each.step <= operation.step
    ]
    theirs = [each for each in theirs if each.arguments.get("mode") == str(not is_training)]
    forward = next(
        (
            each.stack
            for each in pair.b.all(Forward, operation.step)
            if _is_within(operation.stack, each.stack)
        ),
        operation.stack,
    )
    location = pair.place(forward)
    if switches and (not is_training or pair.own_frame(switches[-1].stack)):
        location = pair.place(switches[-1].stack)
    return Cause(
        "changed-mode",
        location,
        f"`{operation.layer}` runs in {now} mode in {b}, and not in {a}",
        f"{now} mode",
        f"call `model.{wanted}()` before the model runs there, as {a} does",
        ["dropout and batch norm compute something else in each mode"],
        [
            (pair.b.at(forward), "runs the model"),
            (pair.a.at(theirs[-1].stack) if theirs else None, f"in {a}"),
        ],
    )


def loader_cause(pair: Pair) -> Cause | None:
    built = [[c for c in run.all(Call) if c.owner == "new loader"] for run in (pair.a, pair.b)]
    for theirs, mine in zip(*built, strict=False):
        for name in _LOADER_SETTINGS:
            values = [
                each.arguments.get(name, "None").replace("None", "False") for each in (theirs, mine)
            ]
            if values[0] != values[1] and (name != "num_workers" or "0" in values):
                a, b = pair.a.name, pair.b.name
                return Cause(
                    "changed-data",
                    pair.place(mine.stack),
                    f"the loader has `{name}={values[1]}` in {b}, and `{name}={values[0]}` in {a}",
                    "gives other batches",
                    f"give it `{name}={values[0]}`, if the change is not meant",
                    related=[(pair.place_in_a(theirs.stack), f"in {a}")],
                )
    return None


def _unknown_reads(pair: Pair, history: History, index: int, known: set[object]) -> list[str]:
    reads = history.lines[index].reads
    return [
        name
        for name, digest in reads.items()
        if (digest if pair.b.value(digest).kind != "number" else (name, digest)) not in known
    ]


def _known(pair: Pair) -> set[object]:
    """The digests that `a` has, alone and with their names, and those of arrays that are near."""
    lines = [line for log in pair.a.logs for line in log.lines]
    items = {item for line in lines for item in (*line.reads.items(), *line.writes.items())}
    theirs = {value.totals for value in pair.a.values.values() if value.totals}
    theirs |= {output.totals for each in pair.a.all(Operation) for output in each.outputs}
    near = (
        value.digest
        for value in pair.b.values.values()
        if value.totals and any(0 < value.totals.gap(each) < pair.tolerance for each in theirs)
    )
    outputs = (output.digest for each in pair.a.all(Operation) for output in each.outputs)
    return {*items, *(digest for _, digest in items), *near, *outputs}


def _number_origin(pair: Pair, operation: Operation, index: int | None) -> Location | None:
    """Where a number that the statement reads, and that `a` does not have, was chosen."""
    history, known, found = History(pair.b, pair.b), _known(pair), None
    if operation.built:
        index = next(
            (i for i, line in enumerate(history.lines) if covers(line, operation.built)), None
        )
    while index is not None:
        reads = history.lines[index].reads
        names = [
            n
            for n in _unknown_reads(pair, history, index, known)
            if pair.b.value(reads[n]).kind == "number"
        ]
        origins = [origin for name in names if (origin := history.origin(index, name)) is not None]
        index = next((o for o in origins if not _FROM_COMMAND_LINE.search(history.text(o))), None)
        if index is not None and (
            "if " in history.text(index) or history.text(index) not in pair.a.texts
        ):
            found = pair.b.at(history.lines[index].stack)
            if history.text(index) not in pair.a.texts:
                break
    return found


def _python_cause(pair: Pair, index: int | None) -> Cause | None:
    """For a tensor made from Python's or NumPy's values: the first of those that `a` never had."""
    history, known = History(pair.b, pair.b), _known(pair)
    pending, found = [] if index is None else [index], []
    for index in pending:
        line = history.lines[index]
        names = _unknown_reads(pair, history, index, known)
        for generator in (name for name in line.writes if name in GENERATOR_NAMES):
            if cause := changed_draws(pair, generator, index):
                return cause
        names = [n for n in names if pair.b.value(line.reads[n]).kind not in ("number", "module")]
        origins = [origin for name in names if (origin := history.origin(index, name)) is not None]
        origins += [
            i
            for i in range(index - line.nested, index)
            if history.lines[i].writes.get("return", 0) not in known | {0}
        ]
        origins = [o for o in origins if not _FROM_COMMAND_LINE.search(history.text(o))]
        pending += [origin for origin in dict.fromkeys(origins) if origin not in pending]
        if not origins:
            found.append(index)
    own = [i for i in sorted(pending) if pair.own_frame(history.lines[i].stack[:1])]
    stacks = [history.lines[i].stack for i in own]
    for log in pair.b.logs:  # A loader's workers make the batches.
        if log.process.worker is not None:
            new = (
                line
                for line in log.lines
                if set(line.writes.values()) - known and pair.own_frame(line.stack[:1])
            )
            stacks = [line.stack for line in new][:1] + stacks
    stacks += [history.lines[i].stack for i in sorted(found)]
    if not stacks:
        return None
    a, b = pair.a.name, pair.b.name
    message = f"{b} prepares other data here than {a} does"
    fix = f"prepare it as {a} does, if the change is not meant"
    evidence = [f"this is the first value on the way to the model's input that {a} never has"]
    return Cause("changed-data", pair.place(stacks[0]), message, "another value", fix, evidence)
