"""Joins what a loss function returns beside the loss."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from stepdoctor.memory.batches import Path, leaves, map_leaves
from stepdoctor.memory.weights import Weightings


def detach_all(tree: Any) -> Any:
    return map_leaves(lambda leaf, _: leaf.detach() if isinstance(leaf, Tensor) else leaf, tree)


def _is_number(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | int | float) and not isinstance(leaf, bool)


def _is_whole_number(leaf: Any) -> bool:
    return not leaf.is_floating_point() if isinstance(leaf, Tensor) else isinstance(leaf, int)


def _weigh(parts: Sequence[Any], weights: Sequence[float]) -> Any:
    if all(weight == 1 for weight in weights):
        return sum(parts)
    return sum(part * weight for part, weight in zip(parts, weights, strict=True) if weight)


def _matches(joined: Any, whole: Any) -> bool:
    left, right = (torch.as_tensor(value).detach().cpu().double() for value in (joined, whole))
    rounding = 1e-4
    if isinstance(whole, Tensor) and whole.is_floating_point():
        rounding = max(rounding, 4 * torch.finfo(whole.dtype).eps)
    return torch.allclose(left, right, rtol=rounding, atol=1e-6, equal_nan=True)


class Joiner:
    """Concatenates values that have rows, and adds up or averages those that don't."""

    def __init__(self) -> None:
        self._dimensions: dict[Path, int] = {}
        self._rules: dict[Path, list[Hashable]] = {}

    def learn(self, whole: Any, pieces: Sequence[Any], weightings: Weightings) -> list[str]:
        """Narrow down each value's rule. Returns the places of values that no rule fits."""
        unfit = []
        columns = [leaves(piece) for piece in pieces]
        for path, value in leaves(whole).items():
            parts = [column.get(path) for column in columns]
            if not all(map(_is_number, (value, *parts))):
                continue
            shapes = zip(getattr(value, "shape", ()), getattr(parts[0], "shape", ()), strict=False)
            grown = [dimension for dimension, (a, b) in enumerate(shapes) if a != b]
            if grown:
                self._dimensions[path] = grown[0]
            elif all(getattr(part, "shape", ()) == getattr(value, "shape", ()) for part in parts):
                rules = self._rules.get(path, _by_likelihood(value, weightings))
                self._rules[path] = [
                    rule
                    for rule in rules
                    if rule not in weightings or _matches(_weigh(parts, weightings[rule]), value)
                ]
                if not self._rules[path]:
                    unfit.append("result" + "".join(f"[{k!r}]" for k in (path[0] + 1, *path[1:])))
        return unfit

    def join(self, pieces: Sequence[Any], weightings: Weightings) -> Any:
        columns = [leaves(piece) for piece in pieces]

        def join_leaf(first: Any, path: Path) -> Any:
            parts = [column[path] for column in columns if path in column]
            if isinstance(first, list):
                return list(itertools.chain.from_iterable(parts))
            if not _is_number(first):
                return _concatenate_arrays(parts) if getattr(first, "ndim", 0) else first
            if isinstance(first, Tensor) and first.ndim and path not in self._rules:
                return torch.cat(parts, self._dimensions.get(path, 0))
            rules = self._rules.get(path) or _by_likelihood(first, weightings)
            return _weigh(parts, weightings[next((r for r in rules if r in weightings), "rows")])

        return map_leaves(join_leaf, pieces[0])


def _by_likelihood(value: Any, weightings: Weightings) -> list[Hashable]:
    terms = [rule for rule in weightings if rule not in ("sum", "rows")]
    return ["sum", *terms, "rows"] if _is_whole_number(value) else [*terms, "rows", "sum"]


def _concatenate_arrays(parts: Sequence[Any]) -> Any:
    import numpy

    return numpy.concatenate(parts)
