"""Raises an ordinary exception where a CUDA kernel would assert, and lose the context with it."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import set_eval_frame

from stepdoctor.observe import measures
from stepdoctor.observe.bounds import ENTRY_POINTS, INDEXING, Bound, Bounds
from stepdoctor.observe.scene import Scene
from stepdoctor.patching.modes import QuietMode, insert_mode, remove_mode
from stepdoctor.patching.patches import never_compile
from stepdoctor.patching.tensor_bytes import active_ledger

_PART = "index guard"


class IndexGuard:
    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._is_armed = False
        self._untraced: _EveryStep | None = None
        scene.tracer.precheck = self._before_traced_call
        # Not `is_available`, which would fix the visible cards and spoil a later fork.
        if torch.backends.cuda.is_built():
            self._arm()
        self.follow_virtual_gpu()

    def follow_virtual_gpu(self) -> None:
        """One may be entered after the watch has begun."""
        if self._untraced is None and active_ledger() is not None:
            self._arm()
            self._untraced = _EveryStep(self)
            insert_mode(self._untraced)
            self._scene.patches.callback(remove_mode, self._untraced)

    def _arm(self) -> None:
        if self._is_armed:
            return
        self._is_armed = True
        patches = self._scene.patches
        patches.callback(_forget_compilers_functions)
        for owner, name, bounds in ENTRY_POINTS:
            patches.wrap(owner, name, partial(self._around, bounds))
            # Pickle and fx find a function by these names.
            wrapper = getattr(owner, name)
            wrapper.__module__, wrapper.__qualname__ = owner.__name__, name

    @never_compile
    def _around(
        self, bounds: Bounds, original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        self.check(bounds, args, kwargs, is_counted=True)
        return original(*args, **kwargs)

    def _before_traced_call(self, op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.follow_virtual_gpu()
        if self._is_armed and op in INDEXING:
            self.check(INDEXING[op], args, kwargs, is_counted=True)

    @never_compile
    def check(self, bounds: Bounds, args: Any, kwargs: Any, *, is_counted: bool) -> None:
        """Raise if a kernel would assert. A virtual GPU sees the read only if it `is_counted`."""
        scene = self._scene
        if not scene.active or _PART in scene.failed or torch._C._get_tracing_state():
            return
        compiler = set_eval_frame(None)
        try:
            with torch._C.DisableTorchFunction(), _hidden(is_counted):
                error = _violation(bounds(*args, **kwargs))
        except RuntimeError:  # The card is full or lost, which the call itself will now say.
            return
        except Exception as fault:
            scene.fail(_PART, fault)
            return
        finally:
            set_eval_frame(compiler)
        if error:
            raise error[0](error[1])


class _EveryStep(QuietMode):
    """On a virtual GPU a read costs no stall, so indexing is checked outside the trace too."""

    def __init__(self, guard: IndexGuard) -> None:
        super().__init__()
        self._guard = guard

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            if bounds := INDEXING.get(getattr(func, "__name__", "").strip("_")):
                self._guard.check(bounds, args, kwargs or {}, is_counted=False)
            return func(*args, **kwargs) if kwargs else func(*args)
        except Exception:
            del args, kwargs  # The traceback would keep them alive.
            raise


def _hidden(is_counted: bool) -> AbstractContextManager[Any]:
    """From the script's dispatch modes, which would count or record our operators."""
    ledger = active_ledger()
    is_alone = ledger is not None and torch._C._len_torch_dispatch_stack() == ledger.dispatch_modes
    return nullcontext() if is_counted and is_alone else torch._C._DisableTorchDispatch()


def _violation(bounds: list[Bound]) -> tuple[type[Exception], str] | None:
    bounds = [b for b in bounds if measures.is_readable(b.numbers) and b.numbers.numel()]
    # A script that has asked to be told of every stall must not be told of ours.
    if not bounds or (torch.cuda.is_initialized() and torch.cuda.get_sync_debug_mode()):
        return None
    extremes = [_extremes(bound) for bound in bounds]
    verdicts = [
        (low >= bound.lowest) & (high <= bound.highest)
        for bound, (low, high) in zip(bounds, extremes, strict=True)
    ]
    if reduce(torch.logical_and, verdicts).item():
        return None
    for bound, (low, high) in zip(bounds, extremes, strict=True):
        for number in (high.item(), low.item()):
            if not bound.lowest <= number <= bound.highest:
                shown = number if isinstance(number, int) else f"{number:.9g}"
                return bound.error, bound.message.format(shown)
    return None


def _extremes(bound: Bound) -> tuple[Tensor, Tensor]:
    numbers = bound.numbers.detach()
    if bound.exempt is not None:
        numbers = numbers.long()
        numbers = numbers.masked_fill(numbers == bound.exempt, bound.lowest)
    low, high = numbers.aminmax()
    return low, high


def _forget_compilers_functions() -> None:
    """The compiler lists torch's functions once, and may have listed our wrappers for them."""
    if rules := sys.modules.get("torch._dynamo.trace_rules"):
        rules.get_torch_obj_rule_map.cache_clear()
