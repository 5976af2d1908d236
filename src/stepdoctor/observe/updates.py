"""Listens to optimizers and schedulers."""

import math
import sys
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling
from torch.optim import lr_scheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from stepdoctor.facts import Gradients, Optimizer, Stack, Step, Weight, ZeroGrad
from stepdoctor.observe.bad_numbers import BadNumbers
from stepdoctor.observe.census import Census
from stepdoctor.observe.clock import Clock
from stepdoctor.observe.history import History
from stepdoctor.observe.reader import Reader
from stepdoctor.observe.registry import parameters_of
from stepdoctor.observe.scene import Scene
from stepdoctor.patching.patches import never_compile

_PART = "updates"


@dataclass(slots=True)
class _Update:
    record: Optimizer
    frame: int
    """The id of the frame that runs it: if it raises, no hook says that it is over."""
    has_closure: bool
    is_inspected: bool
    gradients: Gradients | None = None


class Updates:
    def __init__(
        self,
        scene: Scene,
        clock: Clock,
        census: Census,
        bad_numbers: BadNumbers,
        history: History,
        reader: Reader,
    ) -> None:
        self._scene = scene
        self._clock = clock
        self._census = census
        self._bad_numbers = bad_numbers
        self._history = history
        self._reader = reader
        self._update: _Update | None = None
        self.latest: dict[object, Step] = {}
        """By optimizer record, for the latest few."""

        self._is_express = self._is_nested = False
        for handle in (
            register_optimizer_step_pre_hook(self._pre_hook),
            register_optimizer_step_post_hook(self._post_hook),
        ):
            scene.patches.callback(handle.remove)
        scene.listen(_PART, torch.optim.Optimizer, "__init__", after=self._built)
        for owner in (torch.optim.Optimizer, nn.Module):
            scene.listen(
                _PART,
                owner,
                "zero_grad",
                self._cleared,
                opaque=True,
                only_if=lambda: scene.traced or clock.leader is None,
            )
        scene.recorder.on_clear = self._cleared_by_hand
        for kind in (lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau):
            scene.listen(_PART, kind, "__init__", after=self._scheduled)

    @never_compile
    def _pre_hook(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if is_compiling():
            return
        scene = self._scene
        express = scene.express
        if (
            express.steps_left
            and id(optimizer) == express.optimizer_id
            and len(args) + len(kwargs) == 1
        ):
            self._is_express = True
        elif scene.is_listening():
            self._is_express = False
            scene.run(_PART, self._before, optimizer, args, kwargs, sys._getframe(1))

    @never_compile
    def _post_hook(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if is_compiling():
            return
        scene = self._scene
        if self._is_express:
            self._is_express = False
            scene.express.steps_left = max(0, scene.express.steps_left - 1)
            rates = [group["lr"] for group in optimizer.param_groups]
            scene.express.backlog.append((self._after_express, rates, None))
        elif scene.is_listening():
            scene.run(_PART, self._after, optimizer, args, kwargs, sys._getframe(1))

    def _after_express(self, rates: list[Any], _: None) -> None:
        record = self._clock.leader
        assert record is not None
        self._conclude(
            Step(
                self._scene.step,
                (record.first_stepped,) if record.first_stepped else (),
                record,
                _largest(rates),
            )
        )

    def _allow_express(self, optimizer: torch.optim.Optimizer, update: _Update) -> None:
        scene, record = self._scene, update.record
        is_plain = not (update.has_closure or self._is_nested or _has_peers() or scene.traced)
        is_plain = is_plain and all("lr" in group for group in optimizer.param_groups)
        is_calm = not (self._bad_numbers.pending or self._census.has_silent(record))
        if is_plain and is_calm and scene.audience.may_lag():
            scene.express.optimizer_id = id(optimizer)
            scene.express.steps_left = scene.schedule.uneventful_from(scene.step)

    @property
    def in_closure(self) -> bool:
        return self._update is not None and self._is_running()

    def _is_running(self) -> bool:
        """Is the open update still on the stack? If it raised, close it."""
        assert self._update is not None
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if id(frame) == self._update.frame and "pre_hook" in frame.f_code.co_varnames:
                return True
            frame = frame.f_back
        self._close()
        return False

    def _close(self) -> None:
        if self._update and not self._update.has_closure:
            self._scene.pauses -= 1
        self._update = None

    def _built(self, args: Any, kwargs: Any, result: None) -> None:
        record = self._scene.registry.optimizer(args[0], self._scene.places.here())
        self._bad_numbers.start_afresh()
        self._scene.express.steps_left = 0  # It may have the id of one that has died.
        self._scene.notice(("optimizer", record.place, self._scene.step > 0), steps=2)

    def _scheduled(self, args: Any, kwargs: Any, result: None) -> None:
        optimizer = args[0].optimizer
        record = self._scene.registry.optimizers.get(getattr(optimizer, "optimizer", optimizer))
        if record is not None:
            record.scheduler = type(args[0]).__name__
            record.scheduler_born = self._scene.places.here()

    def _cleared(self, args: Any, kwargs: Any) -> None:
        scene, owner = self._scene, args[0]
        is_optimizer = isinstance(owner, torch.optim.Optimizer)
        if is_optimizer and self._clock.leader is None:
            scene.registry.optimizer(owner)
            self._clock.clearings += 1
        if scene.traced:
            tensors = parameters_of(owner) if is_optimizer else owner.parameters()
            weights = [scene.registry.weight(tensor) for tensor in tensors]
            scene.emit("zero_grad", ZeroGrad(scene.step, scene.places.here(), weights))

    def _cleared_by_hand(self, weight: Weight, stack: Stack) -> None:
        self._scene.run(
            _PART, self._scene.emit, "zero_grad", ZeroGrad(self._scene.step, stack, [weight])
        )

    def _before(self, optimizer: Any, args: Any, kwargs: Any, frame: FrameType) -> None:
        if self._update is not None:
            # A frame's id may be reused by the very next update.
            if id(frame) != self._update.frame and self._is_running():
                self._is_nested = True
                return  # One optimizer inside another.
            self._close()
        scene = self._scene
        record = scene.registry.optimizer(optimizer)
        if self._clock.leader is None:
            self._clock.appoint(record)
        has_closure = (args[1] if len(args) > 1 else kwargs.get("closure")) is not None
        is_inspected = record.steps < 3 or (
            scene.inspected and not self._clock.is_repeating(record)
        )
        update = self._update = _Update(record, id(frame), has_closure, is_inspected)
        scene.pauses += not has_closure
        if is_inspected:
            scene.registry.refresh(optimizer)
            self._census.compare(parameters_of(optimizer) if record.steps == 0 else ())
        if not has_closure:
            update.gradients = self._read_gradients(optimizer, update)

    def _read_gradients(self, optimizer: Any, update: _Update) -> Gradients | None:
        scene, record = self._scene, update.record
        is_leader = record is self._clock.leader
        if update.is_inspected:
            silent_before = sum(
                w.silent_since is not None or not w.trainable for w in record.weights
            )
            gradients = self._census.before_update(record, parameters_of(optimizer), scene.step)
            if is_leader:
                self._history.current.gradient_norm = math.hypot(*filter(None, gradients.values()))
            silent = [norm for norm in gradients.values() if not norm]
            if (
                record.steps
                and len(silent) > silent_before
                and (0 in silent or len(silent) == len(gradients))
            ):
                scene.trace_ahead(2)  # Only a trace can tell what has just killed them.
            return gradients
        if self._census.has_silent(record):
            self._census.glance(record, parameters_of(optimizer), scene.step)
        if is_leader and self._history.wants_gradient_norm:
            self._sample_gradient_norm(optimizer)
        return None

    def _sample_gradient_norm(self, optimizer: Any) -> None:
        gradients = [p.grad for p in parameters_of(optimizer) if p.grad is not None]
        plain = [g for g in gradients if type(g) is torch.Tensor and g.layout is torch.strided]
        if plain and len(plain) == len(gradients) and not any(g.requires_grad for g in plain):
            point = self._history.current

            def note(norms: list[float]) -> None:
                point.gradient_norm = math.hypot(*norms)

            self._reader.later(list(torch._foreach_norm(plain)), note)

    def _after(self, optimizer: Any, args: Any, kwargs: Any, frame: FrameType) -> None:
        update = self._update
        if update is None or update.frame != id(frame):
            return
        self._close()
        scene, record = self._scene, update.record
        if update.has_closure:
            update.gradients = self._read_gradients(optimizer, update)
        rate = _largest([group.get("lr") for group in optimizer.param_groups])
        step = Step(scene.step, scene.places.here(1), record, rate, update.gradients)
        if self._bad_numbers.pending:
            # A fused optimizer is called even when the scaler wants the step skipped.
            is_fused_with_scaler = getattr(optimizer, "found_inf", None) is not None
            self._bad_numbers.after_update(record, was_skipped=is_fused_with_scaler)
        if update.gradients is not None:
            tensors = parameters_of(optimizer)
            self._census.compare(tensors)
            step.left = self._census.gradients(tensors)
            for weight, norm in step.left.items():
                weight.gradient = norm
            bad = not all(math.isfinite(norm or 0) for norm in update.gradients.values())
            self._bad_numbers.check_weights(record, step.stack, bad)
            scene.registry.survey()
        if record is self._clock.leader or record.steps == 0:
            scene.express.steps_left = 0
        self._conclude(step)
        if record is self._clock.leader:
            self._allow_express(optimizer, update)

    def _conclude(self, step: Step) -> None:
        scene, record = self._scene, step.optimizer
        record.steps += 1
        step.is_first = record.steps == 1
        if step.is_first:
            record.first_stepped = step.place
            scene.notice(("first update", step.place, scene.step > 0), steps=2)
            if len(self.latest) > 16:
                del self.latest[next(iter(self.latest))]
        self.latest[record] = step
        if record is self._clock.leader:
            self._history.current.learning_rate = step.learning_rate
        scene.emit("step", step)
        self._clock.after_update(record)


def _has_peers() -> bool:
    """Ranks are compared step by step, so none may be told of late."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _largest(rates: list[Any]) -> float | None:
    """Of the groups' learning rates. One kept in a tensor is not read: it may be on a GPU."""
    return max([rate for rate in rates if isinstance(rate, float | int)], default=None)
