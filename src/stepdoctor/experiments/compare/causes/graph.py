"""Walks back from a tensor that differs to the operation that made it differ."""

from bisect import bisect
from collections import defaultdict
from dataclasses import dataclass
from itertools import takewhile
from operator import attrgetter

from stepdoctor.experiments.compare.causes.cause import Pair
from stepdoctor.experiments.compare.records import Operation, Summary
from stepdoctor.experiments.compare.runs import Run
from stepdoctor.facts.ops import group

_REARRANGING = group(
    "view reshape transpose t T mT permute flatten unflatten contiguous squeeze unsqueeze expand"
    " view_as reshape_as movedim swapaxes clone detach data to float chunk split unbind"
)
_NORM_SLACK = 4
"""Tensors whose projections match have norms within so many times the tolerance."""
_norm = attrgetter("totals.norm")
_PLAIN = group("mean sub rsub square")


class Graph:
    """One run's operations. A tensor is known by its contents, so no source needs aligning."""

    def __init__(self, run: Run, tolerance: float) -> None:
        self.operations, self._tolerance = run.all(Operation), tolerance
        self._makers: dict[object, list[int]] = defaultdict(list)
        self._by_layout: dict[tuple[int, ...], dict[int, Summary]] = defaultdict(dict)
        for index, operation in enumerate(self.operations):
            given = {each.key for each in operation.inputs}
            for output in operation.outputs:
                if output.key not in given:
                    self._makers[output.key].append(index)
            for each in (*operation.inputs, *operation.outputs):
                self._by_layout[each.layout][each.digest] = each
        self._by_norm = sorted(
            (e for alike in self._by_layout.values() for e in alike.values()), key=_norm
        )
        self._is_near: dict[object, bool] = {}

    def has(self, tensor: Summary) -> bool:
        alike = self._by_layout.get(tensor.layout, {})
        if tensor.digest not in alike and tensor.key not in self._is_near:
            norm, width = tensor.totals.norm, _NORM_SLACK * self._tolerance
            first, last = (
                bisect(self._by_norm, norm * (1 + w), key=_norm) for w in (-width, width)
            )
            self._is_near[tensor.key] = any(
                self.match(tensor, e) for e in self._by_norm[first:last]
            )
        return tensor.digest in alike or self._is_near[tensor.key]

    def match(self, one: Summary, other: Summary) -> bool:
        return one.key == other.key or (self._tolerance > 0 and one.gap(other) < self._tolerance)

    def maker(self, tensor: Summary, before: int) -> int | None:
        return next((i for i in reversed(self._makers.get(tensor.key, ())) if i < before), None)

    def ancestry(self, tensor: Summary, before: int, other: "Graph | None" = None) -> list[int]:
        """The operations that led to a tensor, back to values that the other run has too."""
        found = [] if (last := self.maker(tensor, before)) is None else [last]
        seen = set(found)
        for index in found:
            operation = self.operations[index]
            # What a draw or an initialisation overwrites does not matter.
            is_overwriting = (
                operation.is_random
                and len(operation.inputs) == 1
                and (operation.name.endswith(("uniform", "normal")))
            )
            for each in () if is_overwriting else operation.inputs:
                maker = self.maker(each, index)
                if maker is not None and maker not in seen and not (other and other.has(each)):
                    seen.add(maker)
                    found.append(maker)
        return sorted(found)


@dataclass(frozen=True)
class Departure:
    """The first operations of the two runs that differ. One run may have none."""

    mine: Operation | None
    theirs: Operation | None
    user: Operation | None = None
    """The operation of `b` that takes the result."""
    source: Operation | None = None
    """The one that made the input of `mine`, or where there is none, of `user`."""


class Walk:
    """The search in one pair of runs."""

    def __init__(self, pair: Pair, tolerance: float) -> None:
        self.a, self.b = Graph(pair.a, tolerance), Graph(pair.b, tolerance)

    def departure(self, theirs: Summary, mine: Summary) -> Departure | None:
        in_a = self._unshared(self.a, theirs, len(self.a.operations))
        in_b = self._unshared(self.b, mine, len(self.b.operations))
        return self._among(in_a, in_b, None, mine) if in_a or in_b else None

    def _among(
        self, in_a: list[int], in_b: list[int], user: int | None, given: Summary
    ) -> Departure:
        operations, used = self.b.operations, None if user is None else self.b.operations[user]
        first_in_a = self.a.operations[_first(self.a, self.b, in_a)] if in_a else None
        if not in_b:
            if first_in_a and (idle := self._told_otherwise(first_in_a, self.b)):
                return Departure(idle, first_in_a, used)
            maker = self.b.maker(given, len(operations) if user is None else user)
            return Departure(None, first_in_a, used, None if maker is None else operations[maker])
        if found := self._with_other_arguments(in_a, in_b):
            return found
        index = _first(self.b, self.a, in_b)
        mine, other = operations[index], self._counterpart(operations[index], in_a)
        if other is None and (idle := self._told_otherwise(mine, self.a)):
            return Departure(mine, idle, used)
        if other is None and in_a:
            other = _first(self.a, self.b, in_a)
        theirs = None if other is None else self.a.operations[other]
        if other is not None and theirs and not _is_filled(mine):
            for their_input, my_input in self._differing_inputs(theirs, mine):
                before_a = self._unshared(self.a, their_input, other)
                before_b = self._unshared(self.b, my_input, index)
                if before_b or (before_a and self.a.has(my_input)):
                    return self._among(before_a, before_b, index, my_input)
        if theirs and _is_spelt_out(theirs, mine):
            mine = _likeliest([operations[i] for i in in_b if i >= index], self._later(in_a))
        makers = [self.b.maker(each, index) for each in mine.inputs[:1]]
        source = next((operations[maker] for maker in makers if maker is not None), None)
        return Departure(mine, theirs, used, source)

    def _unshared(self, graph: Graph, tensor: Summary, before: int) -> list[int]:
        other = self.b if graph is self.a else self.a
        return [] if other.has(tensor) else graph.ancestry(tensor, before, other)

    def _differing_inputs(
        self, theirs: Operation, mine: Operation
    ) -> list[tuple[Summary, Summary]]:
        """Those that account for the other result, if the operations themselves may be the same."""
        pairs = [p for p in zip(theirs.inputs, mine.inputs, strict=False) if not self.b.match(*p)]

        def is_alike(their_input: Summary, my_input: Summary) -> bool:
            """One run may take row by row what the other takes at once."""
            return len(their_input.shape) == len(my_input.shape) or not self.a.has(my_input)

        if theirs.name == mine.name:
            return [] if changed_arguments(theirs, mine) else [p for p in pairs if is_alike(*p)]
        return [p for p in pairs if p[0].layout == p[1].layout and not self.a.has(p[1])]

    def _told_otherwise(self, operation: Operation, graph: Graph) -> Operation | None:
        """The same call where it changes nothing, such as a dropout in evaluation mode."""
        for other in graph.operations if operation.inputs and not is_rearranging(operation) else ():
            is_alike = other.name == operation.name and self.same_inputs(other, operation)
            if is_alike and other.outputs[0].key == other.inputs[0].key:
                return other
        return None

    def _later(self, in_a: list[int]) -> set[tuple[str, tuple[int, ...]]]:
        operations = (self.a.operations[index] for index in in_a)
        return {(each.name, each.outputs[0].layout) for each in operations}

    def _counterpart(self, mine: Operation, in_a: list[int]) -> int | None:
        """An operation of the same name that shares an input."""
        for index in in_a:
            theirs = self.a.operations[index]
            pairs = ((one, other) for one in theirs.inputs for other in mine.inputs)
            if theirs.name == mine.name and any(self.a.match(*each) for each in pairs):
                return index
        return None

    def _with_other_arguments(self, in_a: list[int], in_b: list[int]) -> Departure | None:
        """The surest sign: the same operation on the same tensors, told to do something else."""
        for mine in (self.b.operations[index] for index in in_b):
            if (
                mine.name in _REARRANGING
                or not mine.inputs
                or not all(map(self.a.has, mine.inputs))
            ):
                continue
            if (index := self._counterpart(mine, in_a)) is not None:
                theirs = self.a.operations[index]
                is_told = changed_arguments(theirs, mine) and not _is_spelt_out(theirs, mine)
                if is_told and self.same_inputs(theirs, mine):
                    return Departure(mine, theirs)
        return None

    def has_outside_input(self, mine: Operation) -> bool:
        """One that `a` lacks and no operation made, such as a batch from a worker."""
        end = len(self.b.operations)
        return any(not self.a.has(e) and self.b.maker(e, end) is None for e in mine.inputs)

    def same_inputs(self, theirs: Operation, mine: Operation) -> bool:
        is_as_long = len(theirs.inputs) == len(mine.inputs)
        return is_as_long and all(map(self.a.match, theirs.inputs, mine.inputs))


def _is_spelt_out(theirs: Operation, mine: Operation) -> bool:
    """`mine` is the first of several operations that take the place of the other run's."""
    if theirs.name == mine.name:  # Such as a loss without its reduction.
        is_reduced = "reduction" in mine.arguments or not changed_arguments(theirs, mine)
        return is_reduced and len(theirs.outputs[0].shape) != len(mine.outputs[0].shape)
    return mine.name in _PLAIN and theirs.name not in _PLAIN


def _likeliest(mine: list[Operation], shared: set[tuple[str, tuple[int, ...]]]) -> Operation:
    """None of their results can be compared, so take the one in which there is most to choose."""
    rest = takewhile(lambda each: (each.name, each.outputs[0].layout) not in shared, mine[1:])
    own = [mine[0], *(each for each in rest if not is_rearranging(each))]
    spreads = [each for each in own if each.name in ("var", "std")]
    divisions = [each for each in own[1:] if each.name in ("div", "truediv", "mean")]
    return [*spreads, *divisions[-1:], *(each for each in own if each.name not in _PLAIN), *own][0]


def _is_filled(operation: Operation) -> bool:
    return operation.name.endswith(("uniform", "normal", "zero", "zeros", "fill", "constant"))


def _first(graph: Graph, other: Graph, indices: list[int]) -> int:
    """The first that computes something on the way to the loss.

    Masks, constants and reshapes may differ in form alone. They are examined once the operation
    that takes them has proved to be the same in both runs.
    """
    computing = [i for i in indices if graph.operations[i].name not in _REARRANGING]
    learning = [
        index
        for index in computing
        if graph.operations[index].outputs[0].requires_grad
        and not _is_filled(graph.operations[index])
    ]
    from_data = [i for i in computing if any(map(other.has, graph.operations[i].inputs))]
    drawing = [i for i in computing if graph.operations[i].is_random]
    return (learning or sorted(from_data + drawing) or computing or indices)[0]


def changed_arguments(
    theirs: Operation, mine: Operation
) -> list[tuple[str, str | None, str | None]]:
    """Each name, with its value in `a` and in `b`."""
    names = dict.fromkeys([*mine.arguments, *theirs.arguments])
    values = ((name, theirs.arguments.get(name), mine.arguments.get(name)) for name in names)
    changed = [each for each in values if each[1] != each[2] and each[0] != "inplace"]
    # One run may name an argument that the other gives by its position.
    is_moved = sorted(v for _, v, _ in changed if v) == sorted(v for _, _, v in changed if v)
    return [] if is_moved and all(None in each for each in changed) else changed


def is_rearranging(operation: Operation) -> bool:
    return operation.name in _REARRANGING
