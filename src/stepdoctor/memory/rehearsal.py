"""Lets real training steps run, then puts back all that they changed."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map

from stepdoctor.memory.state import Buffers, RandomState, write_back
from stepdoctor.memory.step import Step


def optimized(optimizer: Optimizer | None) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"]] if optimizer else []


def optimizer_state(optimizer: Optimizer | None) -> list[Tensor]:
    found = tree_leaves(list(optimizer.state.values())) if optimizer else []
    return [leaf for leaf in found if isinstance(leaf, Tensor)]


@contextmanager
def rehearsal(step: Step, optimizer: Optimizer | None) -> Iterator[None]:
    """The copies are kept on the host, where they don't take the room that is being measured."""
    with ExitStack() as undo:
        undo.callback(step.gradients.restore)
        step.gradients.move_to_host()
        undo.callback(RandomState(step.devices).restore)
        undo.callback(Buffers(step.modules, on_host=True).restore)
        # Without an optimizer too: an embedding with `max_norm` rewrites its rows.
        for tensor in (*step.gradients.tensors(), *optimizer_state(optimizer)):
            undo.callback(write_back, tensor, tensor.detach().to("cpu", copy=True))
        if optimizer is not None:
            # New containers around the same tensors, whose values are restored above.
            state = {p: tree_map(lambda leaf: leaf, kept) for p, kept in optimizer.state.items()}
            undo.callback(_refill, optimizer.state, state)
            for table in (vars(optimizer), *optimizer.param_groups):
                undo.callback(_refill, table, dict(table))
        yield


def _refill(table: dict[Any, Any], contents: dict[Any, Any]) -> None:
    table.clear()
    table.update(contents)
