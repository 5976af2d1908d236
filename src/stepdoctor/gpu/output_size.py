"""Foresees a large output, so that running out of virtual memory never exhausts the real one."""

import functools
import math
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepdoctor.gpu.machine import tensors_in

_WIDEST_ELEMENT = 8


class _Outline(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


def rough_bound(is_pointwise: bool, args: Any, tensors: list[Tensor]) -> float:
    """A cheap and generous guess at the most bytes that an operator returns."""
    if is_pointwise:
        if len(tensors) == 1:
            return tensors[0].numel() * _WIDEST_ELEMENT
        sizes = zip_longest(*[tensor.shape[::-1] for tensor in tensors], fillvalue=1)
        return math.prod(map(max, sizes)) * _WIDEST_ELEMENT
    bound: float = _WIDEST_ELEMENT
    for value in args:
        if isinstance(value, Tensor):
            bound *= value.numel() or 1
        elif type(value) is int:
            # The square is for `eye`.
            bound *= (abs(value) or 1) ** (1 if tensors else 2)
        elif type(value) is list and value:
            if isinstance(value[0], (int, float)):
                bound *= math.prod(filter(None, map(abs, value)))
            else:
                bound *= sum(tensor.numel() for tensor in tensors_in(value))
    return bound


def _outline(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _Outline(value.shape, value.dtype)
    if isinstance(value, (list, tuple)):
        return tuple(map(_outline, value))
    return None if isinstance(value, torch.Generator) else value


def _on_meta(value: Any) -> Any:
    if isinstance(value, _Outline):
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    if isinstance(value, tuple):
        return list(map(_on_meta, value))
    return torch.device("meta") if isinstance(value, torch.device) else value


@functools.lru_cache(maxsize=4096)
def _measure(op: Any, args: tuple[Any, ...], kwargs: tuple[tuple[str, Any], ...]) -> int:
    try:
        result = op(*map(_on_meta, args), **{name: _on_meta(value) for name, value in kwargs})
        return sum(tensor.untyped_storage().nbytes() for tensor in tensors_in([result]))
    except Exception:
        # The size depends on the values, or the call is wrong and the real kernel will say so.
        return 0


def output_bytes(op: Any, args: Any, kwargs: dict[str, Any]) -> int:
    """The bytes that an operator will return, or 0 if only running it can tell."""
    return _measure(op, _outline(args), _outline(tuple(kwargs.items())))
