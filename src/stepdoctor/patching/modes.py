"""Function modes that come and go out of order, and that torch's fast paths don't notice."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from stepdoctor.patching.patches import Patches


class QuietMode(TorchFunctionMode):
    """A mode that must not change which kernels run."""


def _take_stack() -> list[Any]:
    """Empty this thread's mode stack and return it, bottom first."""
    depth = torch._C._len_torch_function_stack()
    return [torch._C._pop_torch_function_stack() for _ in range(depth)][::-1]


def _put_stack(modes: Iterable[Any]) -> None:
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def insert_mode(mode: QuietMode) -> None:
    """Add a mode beneath the script's own, whose `__exit__` pops whatever is on top."""
    stack = _take_stack()
    ours = [index for index, other in enumerate(stack) if _stays_below(other)]
    stack.insert(ours[-1] + 1 if ours else 0, mode)
    _put_stack(stack)


def _stays_below(mode: Any) -> bool:
    # `set_default_device` insists on finding its mode at the very bottom.
    default_device = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return isinstance(mode, QuietMode) or mode is default_device


def remove_mode(mode: QuietMode) -> bool:
    """Take a mode off this thread's stack, wherever it is. False if it was not there."""
    stack = _take_stack()
    kept = [other for other in stack if other is not mode]
    _put_stack(kept)
    return len(kept) < len(stack)


def hide_quiet_modes(patches: Patches) -> None:
    """Keep the transformer layers' fused inference path, which any visible mode turns off."""

    def has_torch_function(original: Callable[..., bool], arguments: Any) -> bool:
        stack = _take_stack()
        _put_stack(mode for mode in stack if not isinstance(mode, QuietMode))
        try:
            return original(arguments)
        finally:
            _take_stack()
            _put_stack(stack)

    patches.wrap(torch.overrides, "has_torch_function", has_torch_function)
