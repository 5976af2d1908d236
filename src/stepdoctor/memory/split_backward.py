"""A backward pass that survives out-of-memory with the whole batch's gradient."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from stepdoctor.memory.attempts import Attempts, SplitState, Task
from stepdoctor.memory.batches import SplittableBatch
from stepdoctor.memory.ddp import DDPWrappers
from stepdoctor.memory.devices import accelerators
from stepdoctor.memory.python_state import PythonState
from stepdoctor.memory.sizing import Sizer
from stepdoctor.memory.step import (
    Refusals,
    StepContext,
    require_callable,
    require_module,
    run_post_accumulate_hooks,
)
from stepdoctor.patching import Patches
from stepdoctor.patching.saved_state import HeldGradients
from stepdoctor.torch_compat.errors import is_out_of_memory
from stepdoctor.torch_compat.modules import parameters_of

# How a rank's step ended. The lowest decides for all.
_FITTED, _OUT_OF_MEMORY, _RAISED = 2, 1, 0


class SplitBackward:
    """Replaces `loss.backward()`, and splits the batch when it does not fit in memory.

        backward = SplitBackward(model)
        loss = backward(lambda x, y: F.cross_entropy(model(x), y), x, y)

    After the call, gradients, parameters and buffers are what the plain step would leave, up to
    rounding and dropout's draws. Or else it raised, and changed nothing.

    Args:
        model: the module that is trained, with its DistributedDataParallel wrapper if it has one.
        max_rows: split into pieces of at most this many rows, even when more would fit.
        scaler: a GradScaler, whose scale is applied as in `scaler.scale(loss).backward()`.
        batch_norm_per_piece: let batch norm normalise each piece by its own rows, as gradient
            accumulation does. A split step then differs from the plain one.
    """

    def __init__(
        self,
        model: nn.Module,
        max_rows: int | None = None,
        scaler: Any = None,
        *,
        batch_norm_per_piece: bool = False,
    ) -> None:
        require_module(model)
        if max_rows is not None and not (hasattr(max_rows, "__index__") and max_rows >= 1):
            raise ValueError(f"max_rows must be a whole number, 1 or more, not {max_rows!r}.")
        if scaler is not None and not hasattr(scaler, "scale"):
            raise TypeError(f"scaler must be a GradScaler, not {type(scaler).__name__}.")
        self._model, self._scaler = model, scaler
        self._state = SplitState(Sizer(None if max_rows is None else operator.index(max_rows)))
        self._ddp, self._refusals = DDPWrappers(model), Refusals()
        self._batch_norm_per_piece = batch_norm_per_piece

    def __call__(
        self,
        loss_fn: Callable[..., Any],
        /,
        *batch: Any,
        count: Callable[..., Any] | None = None,
        encode: Callable[[Any], Any] | None = None,
        **named: Any,
    ) -> Any:
        """Add the gradient of `loss_fn(*batch, **named)` to `.grad`. Return its result, detached.

        Args:
            loss_fn: returns the loss, a tuple that starts with it, or a mapping or object with a
                `loss`. It may run several times.
            batch: tensors with rows in dimension 0, or lists of samples, in any containers.
            count: `count(*piece)` is a Python number that the loss divides a sum by.
            encode: computes `loss_fn(encode(batch[0]), *batch[1:])`, and splits only `encode`.
        """
        _require_functions(loss_fn, count, encode)
        if encode is not None and not batch:
            raise ValueError("encode= needs its input, as the first argument after the function.")
        roots = self._model, loss_fn, encode
        python = PythonState(*roots)
        parameters = parameters_of(python.modules)
        step = StepContext(
            python.modules,
            accelerators(parameters.values()),
            HeldGradients(parameters),
            self._scaler,
            self._batch_norm_per_piece,
            roots,
            self._refusals,
        )
        task = Task(loss_fn, SplittableBatch(batch, named), count, encode)
        attempts = Attempts(step, task, python, self._state)
        patches = _keep_inference_path(python.modules)
        try:
            if self._ddp.wrappers:
                result, hooked = _on_every_rank(self._ddp, attempts, step)
            else:
                result, hooked = attempts.run(commit=True), attempts.hooked
        except BaseException:
            attempts.undo()
            raise
        finally:
            patches.close()
        run_post_accumulate_hooks(hooked)
        self._ddp.average_gradients()
        return result


def _keep_inference_path(modules: list[nn.Module]) -> Patches:
    """Our function modes would turn off attention's fused path, where padding comes out as 0."""
    patches, plain = Patches(), {torch.Tensor, nn.Parameter, type(None)}
    if any(isinstance(module, nn.MultiheadAttention) and not module.training for module in modules):
        patches.replace(
            torch.overrides,
            "has_torch_function",
            lambda items: any(
                isinstance(each, torch.Tensor) for each in items if type(each) not in plain
            ),
        )
    return patches


def _require_functions(loss_fn: Any, count: Any, encode: Any) -> None:
    require_callable(loss_fn)
    for name, given in (("count", count), ("encode", encode)):
        if given is not None and not callable(given):
            raise TypeError(f"{name}= must be a function, not {type(given).__name__}.")
    if count is not None and encode is not None:
        raise ValueError("Pass count= or encode=, not both: with encode= the loss is not split.")


def _on_every_rank(ddp: DDPWrappers, attempts: Attempts, step: StepContext) -> tuple[Any, Any]:
    """Have every rank finish before any gradient is shared, or else have every rank raise."""
    can_agree = ddp.syncing() and not ddp.is_joinable()
    try:
        with ddp.no_sync():
            result = attempts.run(commit=False)
        ddp.require_all_used()
    except Exception as error:
        if can_agree:
            ddp.min_over_ranks(_OUT_OF_MEMORY if is_out_of_memory(error) else _RAISED)
        raise
    worst = ddp.min_over_ranks(_FITTED) if can_agree else _FITTED
    if worst == _OUT_OF_MEMORY:
        raise torch.OutOfMemoryError("Another rank ran out of memory, and could not split enough.")
    if worst == _RAISED:
        raise RuntimeError("Another rank raised an error in this step: see its traceback.")
    return result, step.commit()
