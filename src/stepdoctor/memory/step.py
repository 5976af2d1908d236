"""One call's loss function and model, and the passes that are made with them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm

from stepdoctor.memory.state import Buffers, HeldGradients, RandomState, graph_leaves


def require_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")


def require_callable(loss_fn: Any) -> None:
    if not callable(loss_fn):
        raise TypeError(
            f"Pass a function that computes the loss, not a {type(loss_fn).__name__}: for "
            "example `lambda x, y: criterion(model(x), y)`, and then x and y."
        )


def loss_and_extras(result: Any) -> tuple[Tensor, tuple[Any, ...] | None]:
    """Take apart what a loss function returned."""
    has_extras = isinstance(result, tuple | list) and len(result) > 0
    loss = result[0] if has_extras else result
    if not isinstance(loss, Tensor):
        raise TypeError(
            "The loss function must return the loss as a tensor, or a tuple that starts with it, "
            f"not {type(loss).__name__}."
        )
    if loss.numel() != 1:
        raise ValueError(
            f"The loss must be a scalar, but has shape {tuple(loss.shape)}. Take its mean or sum."
        )
    return loss, tuple(result[1:]) if has_extras else None


@contextmanager
def _without_autocast(devices: Sequence[torch.device]) -> Iterator[None]:
    with ExitStack() as stack:
        for kind in {"cpu", *(device.type for device in devices)}:
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def _is_spectral_norm(module: nn.Module) -> bool:
    hooks = module._forward_pre_hooks.values()
    return isinstance(module, _SpectralNorm) or any(isinstance(h, SpectralNorm) for h in hooks)


@dataclass(slots=True)
class Step:
    loss_fn: Callable[..., Any]
    count: Callable[..., Any] | None
    encode: Callable[[Any], Any] | None
    scaler: Any
    modules: list[nn.Module]
    devices: Sequence[torch.device]
    gradients: HeldGradients

    def backward(self, loss: Tensor, *, survey: bool = True) -> None:
        """`survey` looks for leaves outside the model first, so that theirs can be undone too."""
        if survey:
            self.gradients.hold(graph_leaves([loss]))
        self._backward(loss if self.scaler is None else self.scaler.scale(loss), None)

    def backward_from(self, outputs: list[Tensor], gradients: list[Tensor]) -> None:
        """Carry on a backward pass that stopped at `outputs`."""
        if outputs:
            self.gradients.hold(graph_leaves(outputs))
            self._backward(outputs, gradients)

    def _backward(self, outputs: Tensor | list[Tensor], gradients: list[Tensor] | None) -> None:
        # A call inside `with autocast` must match a backward pass that follows the block.
        if torch._C._is_any_autocast_enabled():
            with _without_autocast(self.devices):
                torch.autograd.backward(outputs, gradients)
        else:
            torch.autograd.backward(outputs, gradients)

    def bookmark(self) -> Callable[[], None]:
        """A function that returns buffers and generators to what they are now."""
        generators, buffers = RandomState(self.devices), Buffers(self.modules)

        def go_back() -> None:
            generators.restore()
            buffers.restore()

        return go_back

    def each_piece(self, spans: Sequence[range]) -> Iterator[range]:
        """The spans, each starting spectral norm's power iteration where the whole batch would."""
        vectors = Buffers(filter(_is_spectral_norm, self.modules))
        for span in spans:
            vectors.restore()
            yield span
