"""Walks and trims the autograd graph of a penalty."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

# The second derivative of each of these is zero, yet torch sends that zero back through the whole
# network, at the price of an ordinary backward pass. It is each node's second result.
_PIECEWISE_LINEAR = {
    f"{operation}BackwardBackward0"
    for operation in (
        *("Threshold", "LeakyRelu", "Hardtanh"),
        *("MaxPool2DWithIndices", "MaxPool3DWithIndices", "AdaptiveMaxPool2D", "AdaptiveMaxPool3D"),
        *("AvgPool2D", "AvgPool3D", "AdaptiveAvgPool2D", "AdaptiveAvgPool3D"),
        *("ReflectionPad1D", "ReflectionPad2D", "ReplicationPad1D", "ReplicationPad2D"),
    )
}


def nodes_behind(tensor: Tensor, known: Iterable[Any] = ()) -> Iterator[Any]:
    """Each node that `tensor` depends on, short of the `known` ones."""
    seen = {None, *known}
    pending = [tensor.grad_fn]
    while pending:
        node: Any = pending.pop()
        if node not in seen:
            seen.add(node)
            yield node
            pending.extend(child for child, _ in node.next_functions)


def prune_zero_branches(penalty: Tensor, forward: list[Any]) -> list[Tensor]:
    """Prunes the graph that `penalty` adds to the `forward` one.

    Returns the leaves of that one which may now get no gradient, and could take a dense zero.
    """
    settled = set()
    for node in nodes_behind(penalty, known=forward):
        if node.name() in _PIECEWISE_LINEAR:
            node.register_hook(lambda results, _: (results[0], None, *results[2:]))
            continue
        for child, _ in node.next_functions:
            # A weight is used as it is, or through a transposition or a cast.
            while child is not None and child.name() in ("TBackward0", "ToCopyBackward0"):
                child = child.next_functions[0][0]
            settled.add(child)
    for node in forward:
        if node.name().startswith("Embedding") and getattr(node, "_saved_sparse", False):
            settled.add(node.next_functions[0][0])
    return [node.variable for node in forward if hasattr(node, "variable") and node not in settled]


class ReachLeaves(torch.autograd.Function):
    """Passes a value on, and adds zero to each leaf's gradient.

    No penalty depends on the last bias, and after pruning none may reach the other biases either.
    DistributedDataParallel would wait for their gradients in vain.
    """

    @staticmethod
    def forward(ctx: Any, value: Tensor, *leaves: Tensor) -> Tensor:
        ctx.leaves = leaves  # Not saved: only their shapes matter, so they are free to change.
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return grad, *map(torch.zeros_like, ctx.leaves)
