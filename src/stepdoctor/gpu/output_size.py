"""Predicts a large output, so that running out of virtual memory never exhausts the real one."""

import functools
import math
from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from stepdoctor.gpu.cards import MIB
from stepdoctor.gpu.machine import NO_TENSORS, all_tensors, is_dense
from stepdoctor.torch_compat.meta import CACHED_CALLS, run_on_meta, to_forms

PREDICT_ABOVE = 64 * MIB
"""A smaller output is made first and counted afterwards, which is quicker."""

_WIDEST_ELEMENT = torch.float64.itemsize
_NO_LARGER_THAN_INPUT = frozenset(
    {"native_batch_norm", "native_group_norm", "native_layer_norm", "nll_loss_forward"}
)


def bound_for(op: Any) -> Callable[[Any], float] | None:
    """A quick and generous guess, from an operator's arguments, at the bytes that it returns."""
    if op.namespace != "aten" or "split" in op._opname:
        return None
    if op._opname in ("mm", "addmm", "bmm", "baddbmm"):
        return _product_bound
    if op._opname in _NO_LARGER_THAN_INPUT:
        return _input_bound
    if op._opname == "convolution":
        return _convolution_bound
    return _broadcast_bound if torch.Tag.pointwise in op.tags else _rough_bound


def _rough_bound(args: Any) -> float:
    bound: float = _WIDEST_ELEMENT
    for value in args:
        if isinstance(value, Tensor):
            bound *= value.numel() or 1
        elif type(value) is int:
            # The square is for `eye`.
            bound *= (abs(value) or 1) ** (2 if len(args) == 1 else 1)
        elif type(value) is list and value:
            if isinstance(value[0], (int, float)):
                bound *= abs(math.prod(filter(None, value)))
            else:
                bound *= sum(tensor.numel() for tensor in all_tensors(value))
    return bound


def _input_bound(args: Any) -> float:
    count: int = args[0].numel()
    return 3 * count * _WIDEST_ELEMENT  # Each returns up to three tensors.


def _convolution_bound(args: Any) -> float:
    image, weight, _, _, padding, _, is_transposed, *_ = args
    if is_transposed:
        return _rough_bound(args)
    widest = 2 * max(padding, default=0)
    positions: int = math.prod(side + widest for side in image.shape[2:])
    return len(image) * len(weight) * positions * _WIDEST_ELEMENT


def _have_one_shape(first: Tensor, second: Tensor) -> bool:
    return not (first.is_nested or second.is_nested) and first.shape == second.shape


def _broadcast_bound(args: Any) -> float:
    if args and isinstance(first := args[0], Tensor):
        # The commonest calls, whose result has the first argument's shape.
        last = args[-1]
        if len(args) == 1 or (len(args) == 2 and type(last) in NO_TENSORS):
            return first.numel() * _WIDEST_ELEMENT
        if len(args) == 2 and type(last) is Tensor and _have_one_shape(first, last):
            return first.numel() * _WIDEST_ELEMENT
    tensors = [value for value in args if isinstance(value, Tensor)]
    sizes = [tensor.numel() for tensor in tensors]
    if len(sizes) == 1 or math.prod(sizes) < PREDICT_ABOVE / _WIDEST_ELEMENT:
        return math.prod(sizes) * _WIDEST_ELEMENT
    shapes = [tensor.shape[::-1] for tensor in tensors if not tensor.is_nested]
    return math.prod(map(max, zip_longest(*shapes, fillvalue=1))) * _WIDEST_ELEMENT


def _product_bound(args: Any) -> float:
    left, right = args[-2:]
    if not isinstance(right, Tensor) or left.is_nested or right.is_nested or not right.dim():
        return 0
    return math.prod(left.shape[:-1], start=right.shape[-1] * _WIDEST_ELEMENT)


@functools.lru_cache(maxsize=CACHED_CALLS)
def _measure(op: Any, args: tuple[Any, ...], kwargs: tuple[tuple[str, Any], ...]) -> int:
    try:
        result = run_on_meta(op, args, kwargs)
        return sum(tensor.untyped_storage().nbytes() for tensor in all_tensors(result))
    except Exception:
        # The size depends on the values, or the call is wrong and the real kernel will say so.
        return 0


def output_bytes(op: Any, args: Any, kwargs: dict[str, Any]) -> int:
    """The bytes that an operator will return, or 0 if only running it can tell."""
    if not all(map(is_dense, all_tensors(args, kwargs))):
        return 0
    return _measure(op, to_forms(args), to_forms(tuple(kwargs.items())))
