"""Runs an operator on the shapes and dtypes of its arguments alone."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

CACHED_CALLS = 4096  # More than a model has, and a bound for shapes that keep changing.


class Form(NamedTuple):
    """A tensor without its numbers."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class _Number(NamedTuple):
    value: float
    kind: type


def to_forms(value: Any) -> Any:
    """Arguments or results, as a key for a cache."""
    if isinstance(value, Tensor):
        return Form(tuple(value.shape), value.dtype)
    if isinstance(value, list | tuple):
        return tuple(map(to_forms, value))
    if isinstance(value, int | float):
        return _Number(value, type(value))  # 1, 1.0 and True are equal, but give other dtypes.
    return None if isinstance(value, torch.Generator) else value


def run_on_meta(operator: Any, args: Any, kwargs: Any) -> Any:
    """Takes `to_forms` of the arguments, and of the keywords' items."""
    return operator(*_on_meta(args), **dict(_on_meta(kwargs)))


def _on_meta(value: Any) -> Any:
    if isinstance(value, Form):
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    if isinstance(value, _Number):
        return value.value
    if isinstance(value, tuple):
        return list(map(_on_meta, value))
    return torch.device("meta") if isinstance(value, torch.device) else value
