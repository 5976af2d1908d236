"""Walks from a value back to those that it was made from."""

from collections.abc import Callable, Iterator

from stepdoctor.facts.parts import Weight
from stepdoctor.facts.values import Value

RESHAPES = frozenset({"view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "ravel"})
PERMUTES = frozenset({"transpose", "permute", "t", "T", "mT", "swapaxes", "swapdims", "movedim"})
CASTS = frozenset(
    {"to", "float", "double", "half", "bfloat16", "type", "type_as", "cpu", "cuda", "long", "int"}
)
COPIES = CASTS | {"clone", "contiguous", "detach", "data", "alias", "requires_grad", "pin_memory"}
REARRANGES = (
    RESHAPES
    | PERMUTES
    | COPIES
    | {"squeeze", "unsqueeze", "expand", "expand_as", "repeat", "getitem", "index_select"}
    | {"narrow", "select", "chunk", "split", "unbind", "cat", "stack", "flip", "roll"}
)
"""Calls that move numbers about without changing them."""


def ancestors(start: Value, through: Callable[[Value], bool] = lambda _: True) -> Iterator[Value]:
    """`start` and what it came from, nearest first. Values that fail `through` are dead ends."""
    found, seen = [start], {start}
    for value in found:
        yield value
        if through(value):
            fresh = [source for source in value.inputs if source not in seen]
            seen.update(fresh)
            found += dict.fromkeys(fresh)


def within_step(start: Value) -> Iterator[Value]:
    """The ancestors that were computed in the same step as `start`."""
    walk = ancestors(start, lambda value: value.step == start.step)
    return (value for value in walk if value.step == start.step)


def graph_of(start: Value) -> list[Value]:
    """The ancestors that backward would visit."""
    walk = ancestors(start, lambda value: value.tracked and value.weight is None)
    return [value for value in walk if value.tracked]


def weights_behind(start: Value) -> list[Weight]:
    """The weights that a gradient at `start` would reach."""
    return list(dict.fromkeys(value.weight for value in graph_of(start) if value.weight))


def parameters_behind(start: Value) -> list[Weight]:
    """The parameters that `start` was computed from, whether or not the graph still says so."""
    weights = (value.weight for value in ancestors(start))
    return list(dict.fromkeys(w for w in weights if w and (w.is_parameter or w.optimized)))


def source_of(value: Value, through: frozenset[str] = REARRANGES) -> Value:
    """The call that computed these numbers, before they were only moved about."""
    while value.op in through and value.inputs:
        value = value.inputs[0]
    return value


def consumers(root: Value) -> dict[Value, list[Value]]:
    """For each ancestor of `root`, those among them that took it as an input."""
    found: dict[Value, list[Value]] = {root: []}
    for value in ancestors(root):
        for source in dict.fromkeys(value.inputs):
            found.setdefault(source, []).append(value)
    return found
