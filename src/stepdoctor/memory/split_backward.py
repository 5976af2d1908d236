"""A backward pass that survives out-of-memory with the whole batch's gradient."""

import operator
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import nn

from stepdoctor.memory.attempts import Call, Habits, History, Result
from stepdoctor.memory.batches import Batch
from stepdoctor.memory.devices import accelerators, is_out_of_memory
from stepdoctor.memory.replicas import Replicas
from stepdoctor.memory.sizing import Sizer
from stepdoctor.memory.state import HeldGradients, modules_of, parameters_of
from stepdoctor.memory.step import Step, require_callable, require_module

_FITTED, _OUT_OF_MEMORY, _RAISED = 2, 1, 0


class SplitBackward:
    """Replaces `loss.backward()`, and splits the batch when it does not fit in memory.

        backward = SplitBackward(model)
        loss = backward(lambda x, y: F.cross_entropy(model(x), y), x, y)

    The gradient and the loss are the whole batch's; a loss for which they can't be is refused.

    Args:
        model: the module that is trained, with its DistributedDataParallel wrapper if it has one.
        max_rows: split into pieces of at most this many rows, even when more would fit.
        scaler: a GradScaler, whose scale is applied as in `scaler.scale(loss).backward()`.
    """

    def __init__(self, model: nn.Module, max_rows: int | None = None, scaler: Any = None) -> None:
        require_module(model)
        if max_rows is not None and not (hasattr(max_rows, "__index__") and max_rows >= 1):
            raise ValueError(f"max_rows must be a whole number, 1 or more, not {max_rows!r}.")
        if scaler is not None and not hasattr(scaler, "scale"):
            raise TypeError(f"scaler must be a GradScaler, not {type(scaler).__name__}.")
        self._model, self._scaler = model, scaler
        self._history = History(Sizer(None if max_rows is None else operator.index(max_rows)))
        self._replicas = Replicas.of(model)
        self._habits: dict[Hashable, Habits] = {}
        self._home: torch.device | None = None
        self._devices: list[torch.device] = []

    def __call__(
        self,
        loss_fn: Callable[..., Any],
        /,
        *batch: Any,
        count: Callable[..., Any] | None = None,
        encode: Callable[[Any], Any] | None = None,
    ) -> Any:
        """Add the gradient of `loss_fn(*batch)` to `.grad`, and return its result, detached.

        Args:
            loss_fn: returns the loss, or a tuple that starts with it. It may run several times.
            batch: tensors, or tuples, dicts or encodings of them, with rows in dimension 0.
            count: `count(*piece)` is the number of items that the loss is a mean over.
            encode: for a loss that couples rows: computes `loss_fn(encode(batch[0]), *batch[1:])`
                and splits only the encoder.
        """
        if not callable(loss_fn) or count is not None or encode is not None:
            _require_functions(loss_fn, count, encode)
        key = _code(loss_fn) if count is encode else (_code(loss_fn), _code(count), _code(encode))
        habits = self._habits.get(key) or self._habits.setdefault(key, Habits())
        modules = modules_of(self._model)
        parameters = parameters_of(modules)
        # Any parameter shows that the model has moved.
        home = next(iter(parameters.values())).device if parameters else None
        if home != self._home or habits.due_for_survey():
            self._home, self._devices = home, accelerators(parameters.values())
        held = HeldGradients(parameters)
        step = Step(loss_fn, count, encode, self._scaler, modules, self._devices, held)
        call = Call(step, habits, self._history)
        try:
            if self._replicas is None:
                loss, extras = call.until_it_fits(Batch(batch), commit=True)
            else:
                loss, extras = _in_step_with(self._replicas, call, batch)
        except BaseException:
            call.undo()
            raise
        return loss if extras is None else (loss, *extras)


def _require_functions(loss_fn: Any, count: Any, encode: Any) -> None:
    require_callable(loss_fn)
    for name, given in (("count", count), ("encode", encode)):
        if given is not None and not callable(given):
            raise TypeError(f"{name}= must be a function, not {type(given).__name__}.")
    if count is not None and encode is not None:
        raise ValueError("Pass count= or encode=, not both: with encode= the loss is not split.")


def _code(function: Any) -> Hashable:
    """The same for each of the lambdas that one line makes, step after step."""
    function = function.func if isinstance(function, partial) else function
    code: Hashable = getattr(function, "__code__", None) or type(function).__qualname__
    return code


def _in_step_with(replicas: Replicas, call: Call, arguments: tuple[Any, ...]) -> Result:
    """Have every rank finish before any gradient is shared, or else have every rank raise."""
    syncing = replicas.syncing()
    try:
        with replicas.apart():
            result = call.until_it_fits(Batch(arguments), commit=False)
    except Exception as error:
        if syncing:
            replicas.least(_OUT_OF_MEMORY if is_out_of_memory(error) else _RAISED)
        raise
    worst = replicas.least(_FITTED) if syncing else _FITTED
    if worst == _OUT_OF_MEMORY:
        raise torch.OutOfMemoryError("Another rank ran out of memory, even on one row.")
    if worst == _RAISED:
        raise RuntimeError("Another rank raised an error in this step: see its traceback.")
    call.commit()
    replicas.average_gradients()
    return result
