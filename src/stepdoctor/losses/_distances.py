"""Distances between chosen pairs of rows, by differences, so that nothing cancels."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from stepdoctor.losses._numerics import result_dtype, wide_dtype

# A CPU wants blocks that stay in its cache; a GPU wants few kernels.
_CPU_BLOCK = 2**16
_GPU_BLOCK = 2**24


def squared_distances(points: Tensor, others: Tensor, partners: Tensor) -> Tensor:
    """`|points[i] - others[partners[k, i]]|²` in the wide dtype, with the shape of `partners`."""
    squares: Tensor = _SquaredDistances.apply(points, others, partners)
    return squares


class _SquaredDistances(torch.autograd.Function):
    """Saves no differences: backward forms them again, a block at a time."""

    @staticmethod
    def forward(points: Tensor, others: Tensor, partners: Tensor) -> Tensor:
        blocks = _differences(points, others, partners)
        return torch.cat([difference.square_().sum(2) for _, difference in blocks], 1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.one_set = inputs[0] is inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        points, others, partners = ctx.saved_tensors
        dtype = result_dtype(points, others)
        to_points = to_others = None
        if ctx.needs_input_grad[0]:
            to_points = torch.zeros_like(points, dtype=dtype)
        if ctx.needs_input_grad[1]:
            to_others = to_points if ctx.one_set else torch.zeros_like(others, dtype=dtype)
        factor = -2 * grad.unsqueeze(2)
        for rows, difference in _differences(points, others, partners):
            pull = (difference * factor[:, rows]).to(dtype)
            if to_points is not None:
                to_points[rows].add_(pull.sum(0))
            if to_others is not None:
                to_others.index_add_(0, partners[:, rows].flatten(), pull.flatten(0, 1).neg())
        return to_points, None if ctx.one_set else to_others, None


def _differences(
    points: Tensor, others: Tensor, partners: Tensor
) -> Iterator[tuple[slice, Tensor]]:
    """Each block of rows, with `others[partners] - points` for it."""
    wide = wide_dtype(points)
    budget = _CPU_BLOCK if points.is_cpu else _GPU_BLOCK
    step = max(1, budget // (len(partners) * points.shape[1]))
    for start in range(0, max(len(points), 1), step):
        rows = slice(start, start + step)
        chosen = partners[:, rows]
        gathered = others.index_select(0, chosen.flatten()).to(wide)
        yield rows, gathered.unflatten(0, chosen.shape).sub_(points[rows].to(wide))
