"""Finds the largest batch that fits, from tiny probes and a trial."""

import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from stepdoctor.memory.batches import Batch
from stepdoctor.memory.calm import eagerly
from stepdoctor.memory.devices import accelerators, free_bytes, is_out_of_memory, reclaim, release
from stepdoctor.memory.forecast import MOST_ROWS, Forecast
from stepdoctor.memory.meter import Meter, Trace, storages
from stepdoctor.memory.rehearsal import optimized, optimizer_state, rehearsal
from stepdoctor.memory.replicas import Replicas
from stepdoctor.memory.state import HeldGradients, modules_of, parameters_of
from stepdoctor.memory.step import Step, loss_and_extras, require_callable, require_module
from stepdoctor.patching.frames import unwatched

_TRIALS = 3
_MARGIN = 0.01
"""Left free, for the little that a loop keeps from one step to the next."""
_NEAR = 0.96
"""A size this close to the best one is good enough."""


def find_batch_size(
    model: nn.Module,
    loss_fn: Callable[..., Any],
    /,
    *few_rows: Any,
    optimizer: Optimizer | None = None,
    budget: int | None = None,
) -> int:
    """The most rows for which `loss_fn(*batch).backward()` and `optimizer.step()` fit in memory.

    The size has been tried. The model, optimizer, gradients and generators are left as they were.

    Args:
        model: the module that is trained.
        loss_fn: takes a batch and returns the loss, or a tuple that starts with it.
        few_rows: a small batch, which is repeated to make larger ones. Give its longest rows.
        optimizer: counted with its state, even before its first step.
        budget: the bytes that tensors may take on a device, weights included. A CPU needs one.
    """
    require_module(model)
    require_callable(loss_fn)
    _require_usable(model, optimizer, budget)
    batch, modules = Batch(few_rows), modules_of(model)
    parameters = parameters_of(modules) | {id(p): p for p in optimized(optimizer)}
    devices = accelerators([*parameters.values(), *batch.tensors()])
    if budget is None and (not devices or any(device.type != "cuda" for device in devices)):
        raise ValueError(
            f"The model is on the {devices[0].type if devices else 'CPU'}, which has no limit to "
            "search against, so find_batch_size needs a budget in bytes: budget=8 * 2**30. Or "
            "move the model to a GPU, real or stepdoctor.virtual_gpu()."
        )
    replicas, rows = Replicas.of(model), 0
    step = Step(loss_fn, None, None, None, modules, devices, HeldGradients(parameters))
    try:
        with ExitStack() as stack:
            stack.enter_context(rehearsal(step, optimizer))
            if replicas is not None:
                stack.enter_context(replicas.apart())
            for context in (unwatched(), eagerly(), torch.enable_grad()):
                stack.enter_context(context)
            rows = _Search(step, batch, optimizer, budget).run()
    finally:
        # Also after an error, which the other ranks would otherwise wait out for ever.
        rows = rows if replicas is None else replicas.least(rows)
    if rows == 0:
        raise RuntimeError("Another rank found no batch size: see its traceback.")
    return rows


def _require_usable(model: nn.Module, optimizer: Any, budget: Any) -> None:
    if budget is not None and not (isinstance(budget, int | float) and 1 <= budget < sys.maxsize):
        raise ValueError(f"budget must be a number of bytes, such as 8 * 2**30, not {budget!r}.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("The model has lazy layers that have no size yet. Run it once first.")
    if optimizer is None:
        return
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}.")
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise ValueError(
            f"{type(optimizer).__name__} needs a closure, so one step does not show its memory. "
            "Leave optimizer= out, and pass a budget= that leaves room for its history."
        )


class _Search:
    def __init__(
        self, step: Step, batch: Batch, optimizer: Optimizer | None, budget: int | None
    ) -> None:
        self._step, self._batch, self._optimizer = step, batch.detached()[0], optimizer
        self._devices = step.devices or [torch.device("cpu")]
        reclaim(self._devices, thoroughly=True)
        self._limits = [
            sys.maxsize if budget is None else int(budget) - self._resident(device)
            for device in self._devices
        ]
        self._meter = Meter(self._devices, self._limits)
        self._traces: list[Trace] = []
        self._fits, self._fails = 0, MOST_ROWS + 1
        self._error = ""

    def _resident(self, device: torch.device) -> int:
        if device.type == "cuda":
            return torch.cuda.memory_allocated(device)
        buffers = [buffer for module in self._step.modules for buffer in module._buffers.values()]
        kept = [self._step.gradients.tensors(), buffers, optimizer_state(self._optimizer)]
        sizes = {s._cdata: s.nbytes() for tensor, s in storages(kept) if tensor.device == device}
        return sum(sizes.values())

    def run(self) -> int:
        # Whole repeats of the rows, so that what depends on their values grows evenly too.
        unit = min(max(self._batch.rows, 2), 4)
        # The first step makes the optimizer's state, which later steps carry throughout.
        while not self._try(unit) and unit > 1:
            unit //= 2
        self._traces.clear()
        self._fits = 0
        sizes = [unit * times for times in (1, 2, 3, 4)]
        if all(rows < self._fails and self._try(rows) for rows in sizes):
            self._confirm()
        else:
            self._bisect()
        return self._fits

    def _bisect(self) -> None:
        """The answer is among the probes' own sizes."""
        while self._fails - self._fits > 1:
            self._try((self._fits + self._fails) // 2)
        if self._fits == 0:
            raise torch.OutOfMemoryError(
                f"{self._error}\nfind_batch_size: even 1 row does not fit."
            )

    def _confirm(self) -> None:
        rows = self._predict()
        nearer = max(rows // 4, 3 * self._fits)
        if not Forecast(self._traces).is_exact and 2 * nearer <= rows:
            # Memory is not a polynomial in the rows, so the forecast needs a point nearer.
            self._try(nearer)
            rows = self._predict()
        trials = failures = 0
        has_fitted = False
        while rows > self._fits and (trials < _TRIALS or not has_fitted):
            trials += 1
            if self._try(rows):
                has_fitted = True
                if failures or (rows := self._predict()) * _NEAR <= self._fits:
                    return
            else:
                failures += 1
                rows = int(rows * _NEAR) if failures == 1 else self._safe_size(rows)

    def _predict(self) -> int:
        room = []
        for device, limit, counted in zip(
            self._devices, self._limits, self._meter.ledger.devices, strict=True
        ):
            free = free_bytes(device)
            room.append(limit if free is None else min(limit, free + counted.live))
        rows = min(Forecast(self._traces).most_rows(room), self._fails - 1)
        if rows >= MOST_ROWS:
            raise ValueError(
                "The step's memory does not grow with its rows, so there is no largest batch. "
                "Does the loss function use the batch that it is given?"
            )
        return rows - int(rows * _MARGIN)

    def _safe_size(self, failed: int) -> int:
        """Where workspaces or fragmentation take much, trust only the bytes that were reached."""
        reached = [counted.peak for counted in self._meter.ledger.devices]
        return max(min(Forecast(self._traces).most_rows(reached), int(failed * 0.9)), failed // 2)

    def _try(self, rows: int) -> bool:
        try:
            self._traces.append(self._train(rows))
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            release(error)
            self._error, self._fails = str(error), min(self._fails, rows)
            return False
        finally:
            self._step.gradients.discard()
            torch.clear_autocast_cache()
            reclaim(self._devices)
        self._fits = max(self._fits, rows)
        return True

    def _train(self, rows: int) -> Trace:
        step, meter = self._step, self._meter
        with meter.tracing(rows) as trace:
            meter.phase = "forward"
            batch = self._batch.take(range(rows))
            result = step.loss_fn(*batch)
            meter.phase = "backward"
            step.backward(loss_and_extras(result)[0])
            if self._optimizer is not None:
                meter.phase = "step"
                # The memory is the same, and the weights don't drift over the probes.
                step.gradients.scale(0)
                self._optimizer.step()
        return trace
