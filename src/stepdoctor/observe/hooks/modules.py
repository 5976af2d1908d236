"""Observes modules: where they are built, and when their mode or the grad mode changes."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from stepdoctor.facts import Location, ModeSwitch, ModuleInfo
from stepdoctor.observe.core import Locations, Registry, StepCounter
from stepdoctor.observe.core.fast_path import users_place
from stepdoctor.observe.core.locations import DEEPEST_STACK
from stepdoctor.observe.core.weak import unreferenced
from stepdoctor.observe.observer import Observer
from stepdoctor.patching.frames import is_users
from stepdoctor.patching.wrappers import transparent
from stepdoctor.torch_compat import private
from stepdoctor.torch_compat.compiler import never_compile_within

_SWITCH_FRAMES = 3
"""Enough to tell that a helper made the switch."""


@dataclass
class ModuleObserver(Observer):
    """Registers modules, publishes `ModeSwitch`, and has each new evaluation traced."""

    name = "modules"
    counter: StepCounter
    locations: Locations
    registry: Registry
    pretrained_at: set[Location] = field(default_factory=set)
    """The user's calls that have led to a `from_pretrained`."""
    last_built_at: Location | None = None
    _without_grad_at: set[object] = field(default_factory=set)
    _last_switch: object = None

    def install(self) -> None:
        self.listen(nn.Module, "__init__", after=self._built)
        self.listen(nn.Module, "__setstate__", after=self._copied)
        self.listen(nn.Module, "train", self._switching, opaque=True, is_repeat=self._trains_on)
        for switch in (torch.no_grad, torch.inference_mode, torch.set_grad_enabled):
            self.listen(switch, "__enter__", self._entering_grad_mode, is_repeat=self._is_known)
        self.patches.wrap(torch.utils, "swap_tensors", _swap_tensors)

    def _built(self, args: Any, kwargs: Any, result: None) -> ModuleInfo:
        initialisers = (vars(kind).get("__init__") for kind in type(args[0]).__mro__)
        own = {id(getattr(initialiser, "__code__", None)) for initialiser in initialisers}
        calls: list[tuple[CodeType, int]] = []
        running, is_pretrained = None, False
        frame: FrameType | None = sys._getframe(1)
        while frame := frame and frame.f_back:
            if (code := frame.f_code) is private.MODULE_CALL_CODE:
                running = running or self.registry.running(frame)
            elif not is_users(frame):
                is_pretrained |= not calls and code.co_name == "from_pretrained"
            elif calls or id(code) not in own:
                calls.append((code, frame.f_lasti))
        info = self.registry.module(args[0], self.locations.stack(calls[:DEEPEST_STACK]))
        info.created_in = running[0] if running else None
        self.last_built_at = info.location
        if is_pretrained and info.location:
            info.is_pretrained = True
            self.pretrained_at.add(info.location)
        if self.counter.step and type(args[0]).__module__ == nn.MSELoss.__module__:
            return info  # Models build their loss in `forward`, and a new one makes a new graph.
        if self.counter.step:
            self.trace.trace_if_new(("late module", info.location), steps=3)
            if not self.trace.is_on:  # The same lines build another model, for another purpose.
                self.trace.trace_if_new(("late model", info.created_at[1:]), steps=0)
        elif self.trace.budget.is_spent and not running:  # Set-up's data have used the budget.
            self.trace.trace_if_new(("module", info.location), steps=0)
        return info

    def _copied(self, args: Any, kwargs: Any, result: None) -> None:
        self._built(args, kwargs, result).copied = True

    @never_compile_within
    def _trains_on(self, args: Any, kwargs: Any) -> bool:
        """The same line asks for training mode again, with no other switch between."""
        is_training = (args[1] if len(args) > 1 else kwargs.get("mode", True)) is True
        is_fast = is_training and self.guard.fast_path.steps_left > 0
        return is_fast and self._last_switch == (id(args[0]), True, users_place())

    @never_compile_within
    def _is_known(self, args: Any, kwargs: Any) -> bool:
        """It turns nothing off, or this line has done so before."""
        if not _turns_grad_off(args[0]):
            return not self.trace.is_on
        return (users_place(), self.counter.step > 0) in self._without_grad_at

    def _switching(self, args: Any, kwargs: Any) -> None:
        training = bool(args[1] if len(args) > 1 else kwargs.get("mode", True))
        step, stack = self.counter.step, self.locations.here(_SWITCH_FRAMES)
        self._last_switch = id(args[0]), training, users_place()
        if not training:
            self.trace.trace_if_new(("eval", stack[:1], step > 0))
        self.bus.publish(ModeSwitch(step, stack, self.registry.module(args[0]), training))

    def _entering_grad_mode(self, args: Any, kwargs: Any) -> None:
        if _turns_grad_off(args[0]):
            self._without_grad_at.add((users_place(), self.counter.step > 0))
            self.trace.trace_if_new(("no_grad", self.locations.here(1), self.counter.step > 0))


def _turns_grad_off(switch: object) -> bool:
    if isinstance(switch, torch.set_grad_enabled):  # It has made its switch already.
        return not switch.mode
    return torch.is_grad_enabled()


@transparent
def _swap_tensors(original: Callable[..., None], t1: Any, t2: Any) -> None:
    """torch refuses to swap tensors that have weak references. A parameter stays the same one."""
    with (
        unreferenced(t1, keep_records=isinstance(t1, nn.Parameter)),
        unreferenced(t2, keep_records=False),
    ):
        original(t1, t2)
