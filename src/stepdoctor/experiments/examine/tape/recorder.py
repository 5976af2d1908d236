"""The function mode that writes a tape."""

import copy
import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from stepdoctor.experiments.examine.tape.calls import CallRecorder
from stepdoctor.experiments.examine.tape.records import (
    Action,
    Call,
    Clip,
    Data,
    Pass,
    Result,
    Tape,
    Update,
    Weight,
    Write,
    calls_behind,
    preparation_of,
)
from stepdoctor.observe.core import Locations, Registry, WeakTable
from stepdoctor.observe.trace.mode import name_of
from stepdoctor.patching import Patches
from stepdoctor.patching.frames import real_caller, stand_in
from stepdoctor.patching.modes import HiddenMode, insert_mode, remove_mode
from stepdoctor.patching.tracebacks import past_own_frames
from stepdoctor.patching.wrappers import transparent
from stepdoctor.torch_compat.tensors import optimizer_parameters, tensors_in

MOST_STEPS, _MOST_BYTES, _MOST_CALLS = 1_000, 512 << 20, 300_000
"""These bound a tape's memory. A call's record takes about a kilobyte."""
_FEWEST_BEFORE_LOAD = 16  # Steps. An earlier copy may be part of the updates, as in Lookahead.
_SHARE_OF_MEMORY = 0.4  # Of what is free on the host, for the one copy of the weights.


class Recorder(HiddenMode):
    """Writes each step's passes, clipping and updates on a tape."""

    def __init__(self, locations: Locations, registry: Registry) -> None:
        super().__init__()
        self._locations, self._registry = locations, registry
        self._calls = CallRecorder(locations, registry)
        self._patches = Patches()
        self._paused = self._updating = 0
        self._begin()

    def _begin(self) -> None:
        self.tape = Tape()
        self._step: list[Action] = []
        self._updates: WeakTable[Update] = WeakTable()
        self._counted: set[object] = set()
        self._bytes = self._call_count = 0
        self._is_full = self._has_updated = False

    def install(self) -> None:
        patches = self._patches
        insert_mode(self)
        patches.callback(remove_mode, self)
        patches.callback(register_optimizer_step_pre_hook(self._before_update).remove)
        patches.callback(register_optimizer_step_post_hook(self._after_update).remove)
        patches.wrap(Optimizer, "__init__", self._building)
        patches.wrap(torch, "compile", self._compiling)
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            function = getattr(nn.utils.clip_grad, name)
            patches.wrap(nn.utils.clip_grad, name, partial(self._clipping, function))
            patches.replace(nn.utils, name, getattr(nn.utils.clip_grad, name))
        apply = vars(torch.autograd.Function)["apply"].__func__

        @transparent
        def applying(kind: Any, *args: Any, **kwargs: Any) -> Any:
            # The calls inside a checkpoint are recorded one by one.
            if self._is_idle or "Checkpoint" in kind.__name__:
                return apply(kind, *args, **kwargs)
            return self._make(partial(apply, kind), (kind.__name__, False), args, kwargs)

        patches.replace(torch.autograd.Function, "apply", classmethod(applying))

    def close(self) -> Tape:
        self._patches.close()
        self._end_step()
        self._is_full = True
        return self.tape

    @property
    def _is_idle(self) -> bool:
        return bool(self._paused or self._is_full or self._updating)

    @contextmanager
    def _pause(self) -> Iterator[None]:
        self._paused += 1
        try:
            yield
        finally:
            self._paused -= 1

    def _run(self, work: Callable[..., Any], *args: Any) -> Any:
        """A failure of ours ends the tape, and never the script."""
        self._paused += 1
        try:
            return work(*args)
        except Exception as error:
            self._give_up(f"its steps could not be recorded ({type(error).__name__}: {error})")
            return None
        finally:
            self._paused -= 1

    def _give_up(self, problem: str) -> None:
        self.tape.problem, self._is_full = self.tape.problem or problem, True

    @transparent
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if self._is_idle:
            return func(*args, **(kwargs or {}))
        return self._make(func, name_of(func), args, kwargs or {})

    @transparent
    def _make(self, function: Any, name: tuple[str, bool], args: Any, kwargs: Any) -> Any:
        caller, call = real_caller(sys._getframe(2)), None
        if name[0] == "backward":
            self._run(self._backward, args, kwargs)
        else:
            call = self._run(self._calls.before, function, *name, args, kwargs)
        self._paused += 1
        try:
            result = stand_in(caller)(function, args, kwargs)
        except Exception as error:
            error.__traceback__ = past_own_frames(error.__traceback__)
            raise
        finally:
            self._paused -= 1
        if call is not None:
            self._run(self._after, call, args, result)
        return result

    def _after(self, call: Call, args: Any, result: Any) -> None:
        part = self._calls.after(call, args, result)
        if not part or not self._step:  # Before the first pass, it is the weights' set-up.
            return
        calls = calls_behind([call], lambda each: each.sources)
        weights = [w for each in calls for w in each.operands if type(w) is Weight]
        if any(weight.start is None for weight in weights):
            return
        if call.op == "set_grad" and args[1] is None:
            self._step.append(weights[0])
            return
        data = (d for each in calls for d in each.operands if type(d) is Data)
        if any(each.tensor.numel() > 1 for each in data):
            is_loaded = call.op in ("copy", "set_data") and type(call.operands[-1]) is Data
            if is_loaded and len(self.tape.steps) >= _FEWEST_BEFORE_LOAD:
                self._end_step()  # Other weights, as for a last test, take the trained ones' place.
                self._is_full = True
                return
            self._give_up("the script's own update keeps a state, which a trial cannot follow")
        self.tape.is_scaled |= "unscale" in call.op
        self._step.append(Write(calls))
        self._count(calls)
        if part == "data":
            self._calls.updates += 1
            self._has_updated = True

    def _backward(self, args: Any, kwargs: Any) -> None:
        self._end_step()
        self._calls.begin_pass()
        roots = tensors_in(args[0])
        root = self._calls.known.get(roots[0]) if len(roots) == 1 else None
        if self._is_full or not isinstance(root, Result) or roots[0].numel() != 1:
            return
        calls = calls_behind([root.call], lambda call: call.sources)
        weights = dict.fromkeys(w for c in calls for w in c.operands if type(w) is Weight)
        if self._copy([*weights]):
            site = self._calls.site("backward")[0]
            self._step.append(Pass(calls, root, roots[0].item(), site))
            self._count(calls)

    def _copy(self, weights: list[Weight]) -> bool:
        """Keep the weights that are new. False if the tape ends here."""
        pairs = [(weight, live) for weight in weights if (live := weight.live()) is not None]
        new = [(weight, live) for weight, live in pairs if weight.start is None]
        needed = sum(live.nbytes for _, live in new if live.requires_grad)
        if needed > _MOST_BYTES and needed > _SHARE_OF_MEMORY * psutil.virtual_memory().available:
            self._give_up("the host has too little free memory for a copy of the weights")
            return False
        for weight, live in new:
            weight.device, weight.is_trainable = live.device, live.requires_grad
            start = live.detach()
            weight.start = start.to("cpu", copy=True) if live.requires_grad else start
            written = weight.info.written
            weight.written_at = written.location if written else None
            self.tape.weights.append(weight)
            self._bytes += start.nbytes if self.tape.steps else 0
        # A frozen weight that begins to train has no copy.
        self._is_full |= any(live.requires_grad != w.is_trainable for w, live in pairs)
        return not self._is_full

    def _count(self, calls: list[Call]) -> None:
        for call in calls + preparation_of(calls):
            if call not in self._counted:
                self._counted.add(call)
                self._call_count += 1
                for data in (each for each in call.operands if type(each) is Data):
                    key = data.tensor.data_ptr() if data.tensor.layout == torch.strided else data
                    if key not in self._counted and key is not data:
                        self._counted.add(key)
                        self._bytes += data.tensor.nbytes

    def _end_step(self) -> None:
        """Once it has changed the weights. Until then, further passes accumulate."""
        if self._has_updated and not self._is_full:
            self.tape.steps.append(self._step)
            self.tape.length += 1
            self._step, self._has_updated = [], False
        self._is_full |= (
            len(self.tape.steps) >= MOST_STEPS
            or self._bytes > _MOST_BYTES
            or self._call_count > _MOST_CALLS
        )

    @transparent
    def _compiling(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The calls inside compiled code can't be recorded."""
        self._patches.enter_context(torch.compiler.set_stance("force_eager"))
        return original(*args, **kwargs)

    @transparent
    def _building(self, original: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._run(self._note_stage, optimizer)

    def _note_stage(self, optimizer: Optimizer) -> None:
        """The verdict is on the last model, so an optimizer for a new one begins a new tape."""
        held = {id(weight.live()) for weight in self.tape.weights}
        if self.tape.steps and not held.issuperset(map(id, optimizer_parameters(optimizer))):
            self._calls.known.clear()
            self._begin()

    @transparent
    def _clipping(self, function: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_idle or not self._step:
            return original(*args, **kwargs)
        given, rest = (args[0], args[1:]) if args else (kwargs.pop("parameters"), ())
        tensors = [given] if isinstance(given, Tensor) else list(given)
        with self._pause():
            result = original(tensors, *rest, **kwargs)
            limit = rest[0] if rest else kwargs.pop("max_norm", kwargs.pop("clip_value", None))
            weights = [w for w in self._calls.known.get_all(tensors) if type(w) is Weight]
            stack = self._locations.here()
            self._step.append(Clip(function, weights, float(limit), (rest[1:], kwargs), stack))
        return result

    def _before_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        self._updating += 1
        if self._updating == 1 and not self._is_full and not self._updates.get(optimizer):
            self._run(self._note_optimizer, optimizer)
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            return None

        calls = itertools.count()

        @transparent
        def recorded() -> Any:
            if next(calls):
                self._give_up("its optimizer computes the loss several times for one update")
            depth, self._updating = self._updating, 0
            try:
                return closure()
            finally:
                self._updating = depth

        return args[:1], {**kwargs, "closure": recorded}

    def _note_optimizer(self, optimizer: Optimizer) -> None:
        weight = self._calls.weight
        groups = [list(map(weight, group["params"])) for group in optimizer.param_groups]
        state = {weight(p): copy.deepcopy(own) for p, own in optimizer.state.items() if own}
        update = Update(optimizer, self._registry.optimizer(optimizer), groups, state)
        self.tape.updates.append(self._updates.set(optimizer, update))

    def _after_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._updating -= 1
        if not self._updating and (update := self._updates.get(optimizer)):
            self._run(self._note_update, update)

    def _note_update(self, update: Update) -> None:
        groups = update.optimizer.param_groups
        self._calls.updates += 1
        self._is_full |= len(groups) != len(update.groups)
        if len(update.options) < MOST_STEPS and len(groups) == len(update.groups):
            options = [{k: v for k, v in group.items() if k != "params"} for group in groups]
            update.options.append([each | {"lr": _plain(each.get("lr"))} for each in options])
            self.tape.length += self._is_full and update is self.tape.updates[0]
        if self._step and not self._is_full:
            self._step.append(update)
            self._has_updated = True


def _plain(rate: Any) -> Any:
    return rate.item() if isinstance(rate, Tensor) else rate
