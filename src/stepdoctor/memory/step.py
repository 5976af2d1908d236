"""What every way of running a step shares."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from traceback import walk_tb
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stepdoctor.memory.counters import Counters
from stepdoctor.memory.tracking.totals import Root
from stepdoctor.patching.frames import is_users
from stepdoctor.patching.saved_state import Buffers, HeldGradients, RandomState, restorer
from stepdoctor.torch_compat import private
from stepdoctor.torch_compat.autograd import graph_leaves, leaf_hooks
from stepdoctor.torch_compat.operators import without_autocast


def require_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")


def require_callable(loss_fn: Any) -> None:
    if not callable(loss_fn):
        raise TypeError(
            f"Pass a function that computes the loss, not a {type(loss_fn).__name__}: for "
            "example `lambda x, y: criterion(model(x), y)`, and then x and y."
        )


def is_raised_by_script(error: BaseException) -> bool:
    """Not by an operator: the function itself refuses, as one that enforces a limit of its own."""
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    in_operator = any(frame.f_code.co_name == "__torch_dispatch__" for frame in frames)
    return is_users(frames[-1]) and not in_operator and error.__context__ is None


def loss_in(result: Any) -> Tensor:
    loss = result
    if isinstance(result, Mapping):
        loss = result.get("loss", result)
    elif not isinstance(result, Tensor):
        is_sequence = isinstance(result, tuple | list) and len(result) > 0
        loss = getattr(result, "loss", result[0] if is_sequence else result)
    if not isinstance(loss, Tensor):
        raise TypeError(
            "The loss function must return the loss as a tensor, a tuple that starts with it, or "
            f"a mapping or object with a `loss`, not {type(loss).__name__}."
        )
    if loss.numel() != 1:
        raise ValueError(
            f"The loss must be a scalar, but has shape {tuple(loss.shape)}. Take its mean or sum."
        )
    return loss


class _Edge(NamedTuple):
    """A place in the graph, in the form that the graph's walk takes."""

    grad_fn: Any


def as_tensors(roots: Iterable[Root]) -> list[Any]:
    return [root if isinstance(root, Tensor) else _Edge(root.node) for root in roots]


@contextmanager
def without_hooks(leaves: Iterable[Tensor]) -> Iterator[None]:
    with ExitStack() as undo:
        for hooks in (hooks for leaf in leaves for hooks in leaf_hooks(leaf) if hooks):
            undo.callback(restorer(hooks))
            hooks.clear()
        yield


def run_post_accumulate_hooks(leaves: Iterable[Tensor]) -> None:
    """Last of all, since such a hook may be an optimizer's step, which can't be undone."""
    for leaf in leaves:
        for hook in list((leaf_hooks(leaf)[1] or {}).values()):
            with torch.no_grad():
                hook(leaf)


class Snapshot(NamedTuple):
    """The generators and buffers, which a forward pass may change."""

    generators: RandomState
    buffers: Buffers

    def restore(self) -> None:
        self.generators.restore()
        self.buffers.restore()


@dataclass(slots=True)
class Refusals:
    """Shared by all calls of one `SplitBackward`."""

    has_refused: bool = False
    """The script's own `raise` has refused a batch as too large."""


@dataclass(slots=True)
class StepContext:
    """One call's model, and the gradients that it accumulates."""

    modules: list[nn.Module]
    devices: Sequence[torch.device]
    gradients: HeldGradients
    scaler: Any = None
    batch_norm_per_piece: bool = False
    roots: tuple[Any, ...] = ()
    """The model and the user's functions, from which their state is found."""
    refusals: Refusals = field(default_factory=Refusals)
    reached: dict[int, Tensor] = field(default_factory=dict)
    """The leaves of this attempt's backward passes."""

    def scaled(self, loss: Tensor) -> Tensor:
        return loss if self.scaler is None else self.scaler.scale(loss)

    def backward(self, roots: Sequence[Root], gradients: Sequence[Any] | None = None) -> None:
        """Hooks on leaves wait for `commit`: they are to see the whole gradient, and only once."""
        leaves = graph_leaves(as_tensors(roots))
        self.gradients.hold(leaves)
        self.reached.update((id(leaf), leaf) for leaf in leaves)
        with without_hooks(self.gradients.tensors()):
            # A call inside `with autocast` must match a backward pass that follows the block.
            if private.is_any_autocast_enabled():
                with without_autocast("cpu", *(device.type for device in self.devices)):
                    torch.autograd.backward(roots, gradients)  # type: ignore[arg-type]
            else:
                torch.autograd.backward(roots, gradients)  # type: ignore[arg-type]

    def discard(self) -> None:
        self.gradients.discard()
        self.reached.clear()

    def commit(self) -> list[Tensor]:
        """Add this attempt's gradients to the earlier ones. Returns the leaves that have hooks."""
        # In the order of the backward pass. Reentrant checkpoints hide leaves from its graph.
        leaves = self.reached | {id(tensor): tensor for tensor in self.gradients.tensors()}
        hooked = [t for t in leaves.values() if any(leaf_hooks(t)) and t.grad is not None]
        for leaf in hooked:
            for hook in list((leaf_hooks(leaf)[0] or {}).values()):
                with torch.no_grad():
                    if (changed := hook(leaf.grad)) is not None:
                        leaf.grad = changed.clone()
        self.gradients.commit()
        return hooked

    def counters(self) -> Counters:
        return Counters(self.modules, *self.roots)

    def snapshot_for_pieces(self) -> Snapshot:
        """All that a tracked run may change."""
        modules = self.modules if self.batch_norm_per_piece else ()
        return Snapshot(RandomState(self.devices), Buffers(modules))

    def snapshot(self, **options: Any) -> Snapshot:
        """`options` are those of `Buffers`."""
        return Snapshot(RandomState(self.devices), Buffers(self.modules, **options))
