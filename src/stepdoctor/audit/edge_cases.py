"""The inputs that break losses, each made from the example and within its domain."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations, islice, product
from statistics import multimode
from typing import TypeVar

import torch
from torch import Tensor

from stepdoctor.audit.arguments import Argument, Inputs, listed
from stepdoctor.audit.domains import Kind, is_plain
from stepdoctor.audit.loss_under_test import LossUnderTest

T = TypeVar("T")

_MOST_TRIALS = 16
"""Of each kind, so that a loss of many arguments is still quick to check."""
_IGNORED, _LABELS_COUNTED = -100, 4_096
"""torch's label for no class; and enough labels to find a common one."""


@dataclass(frozen=True)
class Trial:
    """One set of inputs to try the loss on."""

    words: str
    """Completes "tried with ..."."""
    inputs: Inputs
    flat: bool = False
    is_large: bool = False
    is_half: bool = False
    is_compound: bool = False
    """Two edge cases at once, which few runs meet."""


def edge_cases(tested: LossUnderTest) -> Iterator[Trial]:
    values = [*_equal(tested), *_duplicates(tested), *_zeros(tested), *_extremes(tested)]
    yield from values
    yield from _labels(tested)
    yield from _one_row(tested)
    if tested.takes_gradients:
        words = "a network that is flat at a sample, so that its gradient there is exactly zero"
        yield Trial(words, {}, flat=True)
    if any(argument.given.dtype is torch.float32 for argument in tested.free):
        outputs = {a: a.example for a in tested.outputs}
        yield Trial("the example in float16", tested.cast(outputs, torch.float16), is_half=True)
        for trial in (trial for trial in values if not trial.is_large):
            inputs = tested.cast({**outputs, **trial.inputs}, torch.float16)
            words = f"{trial.words}, in float16"
            yield replace(trial, words=words, inputs=inputs, is_half=True, is_compound=True)


def rows_from(source: Tensor, count: int, dim: int = 0) -> Tensor:
    """Its rows, repeated or cut to this many."""
    return source.index_select(dim, torch.arange(count, device=source.device) % source.shape[dim])


def batched(tested: LossUnderTest, dim: int = 0) -> list[Argument]:
    """The arguments that have a sample, or a point, at each index of this dimension."""
    able = [a for a in tested.arguments if is_plain(a.given) and a.given.dim() > dim]
    lead = next((a.given for a in able if a.is_trained), able[0].given if able else None)
    if lead is None or not lead.numel() or any(a.is_linked for a in tested.arguments):
        return []
    rows, row = lead.shape[: dim + 1], lead.shape[dim + 1 :]

    def is_batched(tensor: Tensor) -> bool:
        has_such_rows = bool(row and tensor.numel()) and tensor.shape[dim + 1 :] == row
        return has_such_rows or tensor.shape[: dim + 1] == rows

    return [a for a in able if is_batched(a.given)]


def _copied(source: Tensor, into: Argument) -> Inputs | None:
    example = into.example
    if not is_plain(source) or not source.numel() or source.dtype is torch.bool:
        return None
    if source.shape != example.shape:
        if source.dim() != example.dim() or source.dim() < 2:
            return None
        dim = next(d for d in range(source.dim()) if source.shape[d] != example.shape[d])
        source = rows_from(source, example.shape[dim], dim) if dim < source.dim() - 1 else source
    fits = source.shape == example.shape and into.domain.holds(source)
    return {into: source.to(example)} if fits else None


def _first(tested: LossUnderTest, trials: Iterable[T]) -> list[T]:
    found = list(islice(trials, _MOST_TRIALS + 1))
    if len(found) > _MOST_TRIALS:
        tested.untried[f"hard inputs past the first {_MOST_TRIALS} of a kind"] = "many-arguments"
    return found[:_MOST_TRIALS]


def _equal(tested: LossUnderTest) -> Iterator[Trial]:
    floats = [*tested.outputs, *tested.arguments]
    floats = [a for a in floats if a.given.is_floating_point() and a.given.dim()]
    pairs = (
        Trial(f"`{first.name}` equal to `{second.name}`", inputs)
        for first, second in combinations(floats, 2)
        if (inputs := _copied(second.example, first) or _copied(first.example, second))
    )
    yield from _first(tested, pairs)
    # The loss may apply the activation itself.
    for scores, target in product(floats, floats):
        if scores.is_trained and not target.is_trained and scores.domain.kind is Kind.REAL:
            is_chance = target.domain.kind in (Kind.PROBABILITY, Kind.DISTRIBUTION)
            if is_chance and scores.given.shape == target.given.shape and not target.feeds_model:
                chances = target.domain.decode(scores.example).to(target.example)
                words = (
                    f"`{target.name}` equal to the probabilities that `{scores.name}` stands for"
                )
                yield Trial(words, {scores: scores.example, target: chances})
    weights = {id(parameter) for model in tested.models for parameter in model.parameters()}
    held = [t.detach() for key, t in tested.captured.items() if key not in weights]
    trained = [a for a in tested.free if a.is_trained]
    matches = (_copied(t, a) for t in held if t.is_floating_point() for a in trained)
    for inputs in _first(tested, filter(None, matches)):
        yield Trial(f"{listed(inputs)} equal to a tensor that the loss itself holds", inputs)


def _duplicates(tested: LossUnderTest) -> Iterator[Trial]:
    rows = [a for a in tested.free if len(a.given) > 1 and a.domain.dim != 0]
    if rows:
        twice = {a: torch.cat([a.example[:1], a.example[:1], a.example[2:]]) for a in rows}
        yield Trial(f"two equal rows in {listed(twice)}", twice)
        alike = {a: rows_from(a.example[:1], len(a.given)) for a in rows}
        yield Trial(f"all rows of {listed(alike)} the same", alike)


def _each_and_all(
    tested: LossUnderTest, arguments: list[Argument], change: Callable[[Argument], Tensor | None]
) -> Iterator[Inputs]:
    changed = {a: tensor for a in arguments if (tensor := change(a)) is not None}
    yield from ({a: tensor} for a, tensor in _first(tested, changed.items()))
    together = {a: tensor for a, tensor in changed.items() if not a.feeds_model}
    if len(together) > 1:
        yield together


def _zeros(tested: LossUnderTest) -> Iterator[Trial]:
    able = [a for a in tested.free if a.domain.holds(torch.zeros_like(a.example))]
    for inputs in _each_and_all(tested, able, lambda a: torch.zeros_like(a.example)):
        yield Trial(f"{listed(inputs)} all zero", inputs)


def _extremes(tested: LossUnderTest) -> Iterator[Trial]:
    for inputs in _each_and_all(tested, tested.free, lambda a: a.domain.certain(a.example)):
        yield Trial(f"probabilities of exactly 0 and 1 in {listed(inputs)}", inputs)
    for inputs in _each_and_all(tested, tested.free, lambda a: a.domain.large(a.example)):
        yield Trial(f"large values, around 100, in {listed(inputs)}", inputs, is_large=True)


def _labels(tested: LossUnderTest) -> Iterator[Trial]:
    for a in tested.arguments:
        example = a.example
        if a.domain.kind is Kind.BINARY:
            for fill, mask in enumerate(("an empty mask", "a full mask")):
                words = f"`{a.name}` all {fill}: {mask}, or one class"
                yield Trial(words, {a: torch.full_like(example, fill)})
        elif a.domain.kind is Kind.ONE_HOT:
            yield Trial(f"one class in `{a.name}`", {a: rows_from(example[:1], len(example))})
        elif a.domain.kind is Kind.LABELS:
            classes = example[example != _IGNORED][:_LABELS_COUNTED].tolist() or [_IGNORED]
            usual = min(multimode(classes))
            yield Trial(f"one class in `{a.name}`", {a: torch.full_like(example, usual)})
    kinds = Kind.PROBABILITY, Kind.BINARY
    both = [
        a for kind in kinds for a in [*tested.outputs, *tested.arguments] if a.domain.kind is kind
    ]
    if len({a.domain.kind for a in both}) == len(kinds):
        yield Trial(f"{listed(both)} all zero", {a: torch.zeros_like(a.example) for a in both})


def _one_row(tested: LossUnderTest) -> Iterator[Trial]:
    arguments = batched(tested)
    rows = min((len(a.given) for a in arguments), default=0)
    # A loss that is built for one batch size, or for pairs of rows, has no batch of one.
    sizes = rows + 1, max(rows - 1, 2)
    resized = ({a: rows_from(a.example, size) for a in arguments} for size in sizes)
    if rows > 1 and not any(tested.run(inputs, backward=False).error for inputs in resized):
        yield Trial("a batch of one row", {a: a.example[:1] for a in arguments})
    elif rows > 1:
        tested.untried["a batch of one row, as the loss does not run on other sizes"] = "one-row"
