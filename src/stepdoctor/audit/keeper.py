"""Finds what a loss reads beside its arguments, and puts back whatever it changes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from stepdoctor.audit.domains import is_plain
from stepdoctor.memory.state import (
    Buffers,
    HeldGradients,
    RandomState,
    _is_writable,
    graph_leaves,
    write_back,
)
from stepdoctor.patching import Patches
from stepdoctor.patching.modes import QuietMode

_LARGEST_COPY = 256 << 20
"""A larger tensor is a data set, not a loss's state."""


class Keeper(ExitStack):
    """While it is open, every call of the loss can begin from the same state, and leave no mark."""

    def __init__(self) -> None:
        super().__init__()
        self.outsiders: dict[int, Tensor] = {}
        """Tensors that the loss reads and does not make: parameters, buffers, constants."""
        self.differentiated: set[int] = set()
        """The ids of those that it used with gradients on."""
        self.gradients = HeldGradients({})
        self.is_flattened = False
        """Make each gradient that the loss takes for itself zero, as a flat network's is."""
        self.backward_calls = 0
        self._known: dict[object, object] = {}
        self._resets: list[Callable[[], object]] = []

    def __enter__(self) -> "Keeper":
        self.callback(self.gradients.restore)
        self.callback(self.reset)
        self._resets.append(RandomState([]).restore)
        self.callback(register_module_forward_pre_hook(lambda module, _: self.keep(module)).remove)
        self.enter_context(Patches()).wrap(torch.autograd, "_engine_run_backward", self._backward)
        return self

    def reset(self) -> None:
        self.gradients.discard()
        # The earliest copy of anything is the true one, so it is written last.
        for undo in reversed(self._resets):
            undo()

    def keep(self, thing: object) -> None:
        """Remember a module's, tensor's or generator's present state."""
        if id(thing) in self._known:
            return
        if isinstance(thing, LazyModuleMixin) and thing.has_uninitialized_params():  # type: ignore[misc]
            kind = type(thing).__name__
            raise ValueError(f"an audit would initialise this {kind}: call the loss once before")
        self._known[id(thing)] = thing
        with torch._C.DisableTorchFunction():
            if isinstance(thing, torch.Generator):
                state = thing.get_state()
                self._resets.append(lambda: thing.set_state(state))
            elif isinstance(thing, Tensor):
                self._keep_tensor(thing)
            elif isinstance(thing, nn.Module):
                self._keep_module(thing)

    def keep_device(self, device: torch.device) -> None:
        if device.type not in ("cpu", "meta") and device not in self._known:
            self._known[device] = device
            self._resets.append(RandomState([device], beyond_torch=False).restore)

    def _keep_tensor(self, tensor: Tensor) -> None:
        if not (is_plain(tensor) and _is_writable(tensor)) or tensor.nbytes > _LARGEST_COPY:
            return
        saved, was_tracked = tensor.detach().clone(), tensor.requires_grad
        gradient = tensor.grad if tensor.retains_grad else None

        def undo() -> None:
            with torch._C.DisableTorchFunction():
                if not torch.equal(tensor, saved):
                    write_back(tensor, saved)
                if tensor.is_leaf:
                    tensor.requires_grad_(was_tracked)
                elif tensor.retains_grad:
                    tensor.grad = gradient

        self._resets.append(undo)

    def _keep_module(self, module: nn.Module) -> None:
        self._resets.append(Buffers([module]).restore)
        state = vars(module)
        # A loss may count its calls, keep a queue in a list, or rebind a running mean.
        tables = [state, *(v for k, v in state.items() if isinstance(v, list) and k[0] != "_")]
        self._resets += map(_refiller, tables)
        for child in module.children():
            self.keep(child)

    @contextmanager
    def surveying(self, own: list[Tensor]) -> Iterator[None]:
        """Note the outsiders of the calls in this block. `own` are the audit's copies."""
        with _Survey(self, own):
            yield

    def _backward(
        self,
        original: Callable[..., Any],
        /,
        roots: Any,
        seeds: Any,
        _: bool,
        *more: Any,
        **kw: Any,
    ) -> Any:
        self.backward_calls += 1
        if self.is_flattened:
            seeds = tuple(seed if seed is None else seed * 0 for seed in seeds)
        if kw.get("accumulate_grad"):
            leaves = graph_leaves(root for root in roots if isinstance(root, Tensor))
            self.gradients.hold(leaves)
            # Such a hook may be an optimizer's step.
            for hooks in filter(None, (leaf._post_accumulate_grad_hooks for leaf in leaves)):
                self.callback(_refiller(hooks))
                hooks.clear()
        # Part of the graph may be the caller's, who has yet to go back through it.
        return original(roots, seeds, True, *more, **kw)


def _refiller(table: Any) -> Callable[[], None]:
    contents = table.copy()

    def refill() -> None:
        table.clear()
        (table.update if isinstance(table, dict) else table.extend)(contents)

    return refill


class _Survey(QuietMode):
    def __init__(self, keeper: Keeper, own: list[Tensor]) -> None:
        super().__init__()
        self._keeper = keeper
        self._made = WeakIdKeyDictionary(dict.fromkeys(own))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keeper = self._keeper
        for thing in tree_leaves((args, kwargs)):
            if isinstance(thing, torch.Generator):
                keeper.keep(thing)
            elif isinstance(thing, Tensor) and thing not in self._made:
                keeper.keep(thing)
                keeper.keep_device(thing.device)
                keeper.outsiders[id(thing)] = thing
                if torch.is_grad_enabled():
                    keeper.differentiated.add(id(thing))
        result = func(*args, **(kwargs or {}))
        for thing in tree_leaves(result):
            if isinstance(thing, Tensor) and id(thing) not in keeper.outsiders:
                self._made[thing] = None
        return result
