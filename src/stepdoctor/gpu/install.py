"""Attaches a virtual GPU to torch, and keeps its modes on wherever the script's code runs."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures.thread import _WorkItem
from contextlib import ExitStack, contextmanager, nullcontext
from types import ModuleType
from typing import Any

import torch
import torch.cuda.nccl
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext, _device_constructors

from stepdoctor.gpu import (
    autocast,
    checkpoints,
    constructors,
    errors,
    fused,
    optimizers,
    queries,
    randomness,
    refusals,
    several_cards,
    streams,
    warning_lines,
)
from stepdoctor.gpu.functions import FunctionMode
from stepdoctor.gpu.interception import Interception, intercept
from stepdoctor.gpu.machine import HOST, CallState, Machine, modes_off, tensors_in, unseen
from stepdoctor.gpu.operators import Operators
from stepdoctor.gpu.session import VirtualGpu
from stepdoctor.patching import Patches
from stepdoctor.patching.modes import hide_quiet_modes, insert_mode, remove_mode

_machines: weakref.WeakSet[Machine] = weakref.WeakSet()


def _after_fork() -> None:
    for machine in _machines:
        machine.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class _Modes:
    """Modes belong to a thread, and each is off while its own handler runs."""

    def __init__(self, machine: Machine, interception: Interception) -> None:
        self._machine = machine
        self._functions = FunctionMode(machine, interception)
        self._interception = interception

    def _is_on(self) -> bool:
        return self._functions in _get_current_function_mode_stack()

    @contextmanager
    def on_this_thread(self) -> Iterator[None]:
        with ExitStack() as undo:
            if not self._is_on():
                insert_mode(self._functions)
                undo.callback(remove_mode, self._functions)
                undo.enter_context(self._interception.on_this_thread())
                # A real device tensor carries this key; it has no effect until autocast is on.
                undo.enter_context(torch._C._IncludeDispatchKeyGuard(autocast.KEY))
            yield

    def run_thread(self, original: Any, *args: Any) -> Any:
        with self.on_this_thread():
            return original(*args)

    def run_backward(self, original: Any, roots: Any, *args: Any, **kwargs: Any) -> Any:
        call = CallState(max(map(self._machine.device_of, tensors_in(roots)), default=HOST))
        call.is_backward = True
        try:
            with nullcontext() if self._is_on() else self._functions:
                return self._machine.run(call, original, roots, *args, **kwargs)
        except Exception as error:
            del roots, args, kwargs
            errors.hide_our_frames(error)
            _drain_engine(original)
            raise

    def run_bookkeeping(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Spare code that asks each parameter several questions, but never its device."""
        if _get_current_function_mode_stack() != [self._functions]:
            return original(*args, **kwargs)
        with modes_off():
            return original(*args, **kwargs)

    def gather_adams_state(self, original: Any, adam: Any, group: Any, *lists: Any) -> Any:
        if group["fused"] or group["capturable"]:
            return original(adam, group, *lists)
        return self.run_bookkeeping(original, adam, group, *lists)

    def push_saved_tensor_hooks(self, original: Any, pack: Any, unpack: Any) -> None:
        original(self._seeing_devices(pack), self._seeing_devices(unpack))

    def _seeing_devices(self, hook: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def run(value: Any) -> Any:
            with nullcontext() if self._is_on() else self._functions:
                return hook(value)

        return run

    def apply_default_device(
        self, original: Any, context: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """For the factories inside torch's own Python functions, where our mode is off."""
        kwargs = kwargs or {}
        if func in _device_constructors() and kwargs.get("device") is None and not self._is_on():
            kwargs = {**kwargs, "device": context.device}
            return self._functions.__torch_function__(func, types, args, kwargs)
        return original(context, func, types, args, kwargs)


def _drain_engine(run_backward: Any) -> None:
    """Free the other branches of a failed backward pass, as a card's own engine thread would.

    The CPU's engine leaves them in its queue, with their tensors, until the next pass.
    """
    if torch._C._current_graph_task_id() != -1 or torch._C._are_functorch_transforms_active():
        return
    with unseen(), torch.inference_mode(False):
        leaf = torch.zeros((), device="cpu", requires_grad=True)
        run_backward(
            (leaf,),
            (leaf.detach(),),
            False,
            False,
            (),
            allow_unreachable=True,
            accumulate_grad=True,
        )


def _forget_default_device() -> None:
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    if context is not None and context.device.type == "cuda":
        torch.set_default_device(None)


def install(gpu: VirtualGpu, patches: Patches) -> None:
    machine = Machine(gpu)
    _machines.add(machine)
    generators = randomness.Generators(machine)
    for part in (queries, streams, constructors, autocast, optimizers, several_cards, checkpoints):
        part.install(machine, patches)
    randomness.install(machine, generators, patches)
    interception = intercept(Operators(machine, generators), patches)
    fused.install(machine, generators, interception, patches)
    refusals.install(machine, patches)
    warning_lines.install(patches)

    def run_uncompiled(dynamo: ModuleType) -> None:
        patches.enter_context(dynamo.set_stance("force_eager"))

    patches.when_imported("torch._dynamo", run_uncompiled)

    modes = _Modes(machine, interception)
    patches.enter_context(modes.on_this_thread())
    hide_quiet_modes(patches)
    patches.wrap(threading.Thread, "_bootstrap_inner", modes.run_thread)
    patches.wrap(_WorkItem, "run", modes.run_thread)  # A pool's threads may be older than we are.
    patches.wrap(torch.autograd, "_engine_run_backward", modes.run_backward)
    patches.wrap(torch.optim.Optimizer, "zero_grad", modes.run_bookkeeping)
    patches.wrap(torch.optim.Adam, "_init_group", modes.gather_adams_state)
    hooks = torch._C._autograd
    patches.wrap(hooks, "_push_saved_tensors_default_hooks", modes.push_saved_tensor_hooks)
    patches.wrap(DeviceContext, "__torch_function__", modes.apply_default_device)
    patches.callback(_forget_default_device)
    patches.callback(setattr, machine, "is_closed", True)
