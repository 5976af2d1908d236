"""Why a resumed run does not go on as the unbroken one does."""

import ast
import re
from typing import Any

from stepdoctor.experiments.compare.causes.cause import (
    GENERATOR_NAMES,
    SEEDING,
    Cause,
    Pair,
    covers,
    listed,
)
from stepdoctor.experiments.compare.causes.draws import parting
from stepdoctor.experiments.compare.causes.flow import Flow, Root, flows
from stepdoctor.experiments.compare.records import Call, Load, Stack, State, Value
from stepdoctor.facts import Location

_RULE = "state-not-restored"
_RESTORE = {
    "<torch>": "`torch.get_rng_state()`, and restore it with `torch.set_rng_state`",
    "<numpy>": "`np.random.get_state()`, and restore it with `np.random.set_state`",
    "<random>": "`random.getstate()`, and restore it with `random.setstate`",
}
_OBJECTS = {
    "parameter": "the model's weights",
    "buffer": "the model's buffers, such as the statistics of batch norm",
    "attribute": "an attribute of the model",
    "state": "the optimizer's state, such as its moments",
    "setting": "the optimizer's settings, such as the learning rate",
    "scheduler": "the learning rate scheduler's state",
    "scaler": "the gradient scaler's state",
}
_FROM_COMMAND_LINE = re.compile(r"parse_\w*args|argv|environ")


class Resume:
    """The search in one pair, of which `b` is the resumed run."""

    def __init__(self, pair: Pair) -> None:
        self._pair, self._run = pair, pair.b
        self._flows = flows(pair, is_resume=True)
        self._flow = self._flows[0]
        reads = [load.stack for load in self._run.all(Load)]
        self._load: Stack = reads[-1] if reads else self._first_load()
        self._save = self._run.search("torch.save") or self._run.search("save_file")

    def _first_load(self) -> Stack:
        """For a checkpoint that no function of torch reads."""
        own = (line.stack for line in self._run.lines if self._pair.own_frame(line.stack[:1]))
        return next((stack for stack in own if "load" in self._run.text(stack[0])), ())

    def cause(self, differing: list[str]) -> Cause | None:
        step = self._pair.step
        if "weights" in differing and step == 0:
            return self._object(step, "parameter")
        if "weights" in differing:
            found = self._object(step - 1, "state", "scaler", "scheduler")
            found = found or self._object(0, "state") or self.variable(self._setting_lines())
            found = found or self._object(step - 1, "setting")
            if found:
                found.step = step - 1
                return found
        found = self.variable(self._flow.training_lines())
        found = found or self._object(step, "scaler", "buffer", "parameter", "attribute")
        return found or self._inside_library(differing)

    def early_end(self) -> Cause | None:
        """Why one run ends where the other goes on. None if their commands ask for that."""
        flow, pair = self._flow, self._pair
        mine = [i for i, line in enumerate(flow.lines) if line.step == pair.step]
        theirs = [line for line in pair.a.lines if line.step == pair.step + pair.offset]
        branch = None
        for index, other in zip(mine, theirs, strict=False):
            if flow.text(index) != pair.a.text(other.stack[0]):
                break
            if isinstance(self._run.statement(other.stack[0]), ast.If | ast.While | ast.For):
                branch = index
        roots = flow.roots([] if branch is None else [branch])
        origins = (flow.origin(root.index, name) for root in roots for name in root.stale)
        names = [name for root in roots for name in root.stale]
        if not names or any(o is None or _FROM_COMMAND_LINE.search(flow.text(o)) for o in origins):
            return None
        return self.variable([] if branch is None else [branch])

    def _setting_lines(self) -> list[int]:
        flow = self._flow
        return [index for index in flow.others if re.search(r"\['\w+'\] \S?=", flow.text(index))]

    # Objects of torch's, which are compared whoever holds them.

    def _object(self, step: int, *wanted: str) -> Cause | None:
        pair = self._pair
        mine, theirs = pair.b.all(State, step), pair.a.all(State, step + pair.offset)
        for kind in wanted:
            for state, other in zip(mine[::-1], theirs[::-1], strict=False):
                for value, expected, built in _counterparts(pair, state, other):
                    if parts := _differing_parts(value, expected, kind):
                        return self._lost(kind, value, expected, parts, built)
        return None

    def _lost(
        self,
        kind: str,
        value: Value,
        expected: Value,
        parts: list[str],
        built: Stack,
        variable: str = "",
    ) -> Cause:
        what, names = _OBJECTS[kind], [part.rpartition(" ")[2] for part in parts]
        if kind == "parameter" and variable.isidentifier() and variable not in ("self", "model"):
            what = f"the weights of `{variable}`"
        evidence = [f"{listed(names)} of the `{value.text}` differ from the unbroken run's"]
        own, other = self._run.value(value.parts.get(parts[0])), expected.parts.get(parts[0])
        if own.kind == "number" == self._pair.a.value(other).kind:
            evidence = [self._numbers(f"{value.text}.{names[0]}", own, self._pair.a.value(other))]
        elif len(names) == 1:
            evidence = [evidence[0].replace(" differ ", " differs ")]
        loads = [call for call in self._run.all(Call, 0) if call.name == "load_state_dict"]
        loads = [call for call in loads if call.owner == value.kind]
        changes = self._changes(value, parts[0], variable)
        loading = [i for i in changes if any(covers(self._run.lines[i], c.stack) for c in loads)]
        related = [
            (self._run.at(built), "built here"),
            (self._save, "the checkpoint is saved here"),
        ]
        if later := self._overwritten(value, parts[0], other, changes):
            message = f"the resumed run restores {what}, and then this changes it"
            fix = "do this before the checkpoint is loaded, or only in a fresh run"
            related = [(self._run.at(self._load), "reads the checkpoint")]
            return Cause(_RULE, later, message, "after the load", fix, evidence, related)
        fix = f"save the `state_dict()` of the `{value.text}`, and load it when resuming"
        if kind == "attribute" and names[0].endswith("training"):
            fix = "call `model.train()` where the unbroken run has it in training mode"
        elif kind == "attribute":
            fix = f"make `{names[0]}` a buffer with `register_buffer`, so that it is saved"
        location, label = self._run.at(self._load), "nothing restores it from here"
        is_only = sum(each.kind == value.kind for each in self._objects()) == 1
        if loading or (loads and is_only):
            stack = self._run.lines[loading[-1]].stack if loading else loads[-1].stack
            location, label = self._run.at(stack), "this does not restore it"
            if loading and kind not in ("buffer", "attribute"):
                fix = "save it whole and unchanged, after all of the last step's updates to it"
        message = f"the resumed run does not get back {what}"
        return Cause(_RULE, location or self._run.at(built), message, label, fix, evidence, related)

    def _objects(self) -> list[Value]:
        states = self._run.all(State)[-1:]
        found = [self._run.value(digest) for state in states for digest in state.values.values()]
        return [each for each in found if any(not p.startswith("attribute") for p in each.parts)]

    def _changes(self, like: Value, part: str, variable: str) -> dict[int, tuple[Any, Any]]:
        """The statements before the first update that changed this part, with both its digests."""
        lines = [line for line in self._run.lines if line.step == 0]
        # Another object may be of the same class, as a model's moving average is.
        is_named = any(variable in line.writes and "." not in variable for line in lines)
        changes = {}
        for _index, line in enumerate(lines):
            for name, digest in line.writes.items():
                new, old = self._run.value(digest), self._run.value(line.reads.get(name))
                digests = old.parts.get(part), new.parts.get(part)
                is_same = name == variable if is_named else new.text == like.text
                if is_same and old.digest and digests[0] != digests[1]:
                    changes[self._run.lines.index(line)] = digests
        return changes

    def _overwritten(
        self, like: Value, part: str, wanted: int | None, changes: dict[int, tuple[Any, Any]]
    ) -> Location | None:
        """The statement after which a part that was right is wrong again."""
        right = [i + (old != wanted) for i, (old, new) in changes.items() if wanted in (old, new)]
        training = min(self._flow.training_lines(), default=len(self._run.lines))
        for index in range(right[0], training) if right else ():
            line = self._run.lines[index]
            values = (self._run.value(digest) for digest in line.writes.values())
            if any(v.text == like.text and v.parts.get(part) != wanted for v in values):
                return self._run.at(line.stack)
        return None

    # The script's own variables, and the generators.

    def variable(self, starts: list[int]) -> Cause | None:
        flow, roots = self._flow, self._flow.roots(starts)

        def is_sure(root: Root) -> bool:
            """A container may differ in ways that do not matter, such as the order of its keys."""
            reads = flow.lines[root.index].reads
            kinds = [self._run.value(reads[name]).kind for name in root.stale]
            return "number" in kinds or any(name in GENERATOR_NAMES for name in root.stale)

        roots.sort(key=lambda root: not (is_sure(root) and flow.differing_writes(root.index)))
        for root in roots:
            if cause := self._stale(flow, root):
                return cause
        for helper in self._flows[1:] if roots else ():
            returns = [i for i in helper.others if "return" in helper.lines[i].writes]
            for root in helper.roots(returns):
                if cause := self._stale(helper, root):
                    return cause
        for root in roots:
            if not root.stale and re.match(r"for |.*\bnext\(", flow.text(root.index)):
                return self._position(flow.lines[root.index].stack)
        return None

    def _stale(self, flow: Flow, root: Root) -> Cause | None:
        line, step = flow.lines[root.index], self._pair.step
        numbers = [
            name for name in root.stale if self._run.value(line.reads[name]).kind == "number"
        ]
        for name in sorted(root.stale, key=lambda n: (n not in GENERATOR_NAMES, n not in numbers)):
            if name in GENERATOR_NAMES:
                if flow is self._flow and (cause := self._generator(name, root.index)):
                    return cause
                continue
            value = self._run.value(line.reads[name])
            expected = self._pair.a.value(flow.others[root.index].reads[name])
            origin = flow.origin(root.index, name)
            if value.kind in ("module", "optimizer", "scheduler", "scaler"):
                for kind in _OBJECTS:
                    if parts := _differing_parts(value, expected, kind):
                        return self._lost(
                            kind, value, expected, parts, self._stack(flow, origin), name
                        )
                found = self._object(step, "buffer", "parameter", "attribute")
                if found:
                    return found
            elif origin is None or not _FROM_COMMAND_LINE.search(flow.text(origin)):
                return self._plain(flow, root, name, value, expected)
        return None

    def _stack(self, flow: Flow, index: int | None) -> Stack:
        return () if index is None else flow.lines[index].stack

    def _plain(self, flow: Flow, root: Root, name: str, value: Value, expected: Value) -> Cause:
        origin, line = flow.origin(root.index, name), flow.lines[root.index]
        # Back past the steps that only carried it on, and the calls that only passed it.
        while origin is not None and (
            name in flow.lines[origin].reads or flow.lines[origin].is_call
        ):
            reads = flow.lines[origin].reads
            passed = [
                n for n in reads if n == name or reads[n] == flow.lines[origin].writes.get(name)
            ]
            if not passed or (earlier := flow.origin(origin, passed[0])) is None:
                break
            if covers(flow.lines[origin], self._load) or self._pair.own_frame(
                self._stack(flow, origin)[:1]
            ):
                break
            origin, name = earlier, passed[0]
        what, evidence = f"`{name}`", []
        parts = [part for part, digest in value.parts.items() if expected.parts.get(part) != digest]
        kinds = {value.kind, *(self._run.value(value.parts[part]).kind for part in parts)}
        if "generator" in kinds:
            what = f"the state of the random generator in `{name}`"
        elif value.kind in ("loader", "sampler"):
            what = f"the state of `{name}`, such as its sampler's epoch or generator"
        if value.kind == "number":
            evidence = self._consequences(flow, root)
        elif parts and not parts[0].isdecimal():
            evidence = [f"it differs from the unbroken run's in {listed(parts)}"]
        made = self._run.at(self._stack(flow, origin))
        used = self._run.at(line.stack), "first matters here"
        loaded = [i for i, each in enumerate(flow.lines) if covers(each, self._load)]
        if origin is not None and loaded and origin >= loaded[0]:
            message = f"the resumed run goes on with another value of {what} than the unbroken run"
            fix = "set it to what the unbroken run has at this point, from the checkpoint"
            if value.kind == "number":
                fix += "; a count of finished epochs or steps is not the number of the last one"
            related = [used, (self._save, "the checkpoint is saved here")]
            return Cause(_RULE, made, message, "gives it this value", fix, evidence, related)
        return Cause(
            _RULE,
            self._run.at(self._load) or made,
            f"the resumed run does not get back {what}",
            "nothing restores it from here",
            f"save {what} in the checkpoint, and restore it when resuming",
            evidence,
            [(made, "so it starts again from here"), used],
        )

    def _consequences(self, flow: Flow, root: Root) -> list[str]:
        line, other = flow.lines[root.index], flow.others[root.index]
        mine, theirs = line.reads | line.writes, other.reads | other.writes
        for name in [*flow.differing_writes(root.index), *root.stale]:
            own, expected = self._run.value(mine.get(name)), self._pair.a.value(theirs.get(name))
            if own.kind == expected.kind == "number":
                text = self._numbers(name, own, expected)
                if own.text.isdecimal() and expected.text.isdecimal():
                    is_behind = int(own.text) < int(expected.text)
                    text += (
                        ": it goes back to an earlier count" if is_behind else ": it skips ahead"
                    )
                return [text]
        return []

    def _numbers(self, name: str, own: Value, expected: Value) -> str:
        return f"`{name}` is {own.text} in the resumed run, and {expected.text} in the unbroken run"

    def _generator(self, name: str, index: int) -> Cause | None:
        if (found := parting(self._pair, name, index)) is None:
            return None
        generator, lines = GENERATOR_NAMES[name], self._run.lines
        used = self._run.at(lines[index].stack), "so this draws other random numbers"
        related = [used, (self._save, "the checkpoint is saved here")]
        restores = [
            line
            for line in lines[: found.index + 1]
            if name in line.writes and "state" in (text := self._run.text(line.stack[0]))
            if SEEDING.search(text)
        ]
        if not restores:
            message = f"the resumed run does not get back the state of {generator}"
            fix = f"save {_RESTORE[name]} just before the loop"
            location, label = self._run.at(self._load), "nothing restores the RNG state from here"
            return Cause(_RULE, location or used[0], message, label, fix, related=related)
        restored = self._run.at(restores[-1].stack)
        is_shared = (
            found.index in self._flow.others and name in self._flow.others[found.index].writes
        )
        if found.line is restores[-1] or (found.in_a and is_shared):
            if found.in_a and re.match("for ", self._flow.text(found.index)):
                if self._pair.a.text(found.in_a.stack[0]) not in self._pair.b.texts:
                    related.append((self._pair.a.at(found.in_a.stack), "draws after the save"))
                else:
                    return self._position(found.line.stack)
            message = f"the saved state of {generator} is not the one that the run goes on with"
            fix = (
                "take the RNG state last, after every draw before the next step, such as"
                " validation's"
            )
            return Cause(_RULE, restored, message, "restores another state", fix, related=related)
        return Cause(
            _RULE,
            self._run.at(found.line.stack),
            f"the resumed run restores {generator}, and then this changes its state",
            "seeds it again"
            if found.is_seeding
            else "draws numbers that the unbroken run does not",
            "restore the RNG state last, just before the loop",
            related=[(restored, "restores it"), used],
        )

    def _position(self, stack: Stack) -> Cause:
        return Cause(
            _RULE,
            self._run.at(stack),
            "the resumed run does not go on from the same position in the data",
            "gives other batches",
            "save the position within the epoch and the state that shuffled it, and skip the"
            " batches that were done; or save only at the end of an epoch",
            ["a loader or sampler that is started anew begins again with an epoch's first batch"],
            [(self._run.at(self._load), "reads the checkpoint")],
        )

    def _inside_library(self, differing: list[str]) -> Cause | None:
        """A framework's loop has no statements of the user's."""
        if "inputs" in differing:
            return self._position(self._load)
        step, offset = self._pair.step, self._pair.offset
        if self._pair.a.marks["torch"][step + offset] == self._run.marks["torch"][step]:
            return None
        message = f"the resumed run does not get back the state of {GENERATOR_NAMES['<torch>']}"
        fix = f"save {_RESTORE['<torch>']}, or seed it at the start of each epoch"
        return Cause(_RULE, self._run.at(self._load), message, "restores no RNG state", fix)


def _counterparts(pair: Pair, mine: State, theirs: State) -> list[tuple[Value, Value, Stack]]:
    """By where they were built, or else by their order among those of their class."""
    left = {label: pair.a.value(digest) for label, digest in theirs.values.items()}
    found = []
    for label in sorted(mine.values, key=lambda label: label not in left):
        value = pair.b.value(mine.values[label])
        alike = [key for key, other in left.items() if other.text == value.text]
        if alike and (label in left or len(mine.values) == len(theirs.values) or len(alike) == 1):
            found.append((value, left.pop(label if label in left else alike[0]), mine.built[label]))
    return found


def _differing_parts(value: Value, expected: Value, kind: str) -> list[str]:
    names = dict.fromkeys([*expected.parts, *value.parts])
    parts = [name for name in names if value.parts.get(name) != expected.parts.get(name)]
    if kind in ("scheduler", "scaler"):
        return sorted(parts, key=lambda name: name[0] == "_") if value.kind == kind else []
    return [part for part in parts if part.startswith(f"{kind} ")]
