"""Keeps torch's tracers out of code that branches on values, uses NumPy or walks a graph."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch

Wrapped = TypeVar("Wrapped", bound=Callable[..., Any])


def uncompiled(function: Wrapped) -> Wrapped:
    """`torch.compiler.disable`, without the seconds that importing the compiler takes."""

    @wraps(function)
    def run(*arguments: Any, **options: Any) -> Any:
        chosen = torch.compiler.disable(function) if torch.compiler.is_compiling() else function
        return chosen(*arguments, **options)

    return cast(Wrapped, run)


def opaque(search: Wrapped) -> Wrapped:
    """Hides a search, which returns a tuple of indices, from the compiler and from `torch.func`."""

    @wraps(search)
    def run(*arguments: Any) -> Any:
        if torch._C._are_functorch_transforms_active():
            return _Unwrapped.apply(search, *arguments)  # type: ignore[no-untyped-call]
        return search(*arguments)

    return cast(Wrapped, uncompiled(run))


class _Unwrapped(torch.autograd.Function):
    """Under `torch.func.grad`, a function's forward is given the plain tensors."""

    @staticmethod
    def forward(search: Callable[..., Any], *arguments: Any) -> Any:
        return search(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.mark_non_differentiable(*output)
