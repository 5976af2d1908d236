"""Writes one mark for each step: cheap digests and sums of what the step read and computed."""

import os
import sys
from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from xxhash import xxh3_64_intdigest

from stepdoctor.experiments.compare.recording.log import Log
from stepdoctor.experiments.compare.recording.tensors import MASK, Sums
from stepdoctor.experiments.compare.records import MARK, Halt, Load
from stepdoctor.patching import Patches
from stepdoctor.patching.modes import is_script_observing
from stepdoctor.patching.wrappers import transparent
from stepdoctor.torch_compat import private
from stepdoctor.torch_compat.compiler import never_compile, never_compile_within
from stepdoctor.torch_compat.dispatch import is_symbolic, no_modes
from stepdoctor.torch_compat.modules import buffer_dicts, modules_of, parameters_of
from stepdoctor.torch_compat.tensors import optimizer_parameters, tensors_in

_NOT_SETTINGS = {"params", "param_names", "foreach", "fused", "capturable", "initial_lr"}
"""Entries of a parameter group that do not decide what an update computes."""
_NUMBERS = {bool, int, float}
"""Their hashes are the same in every process."""
_IDLE_UPDATES = 65
"""When another optimizer has made so many and the first none, the other counts the steps."""
_MOST_BACKWARDS = 2_048
"""So many before any update are no accumulation, and the run is ended to be counted otherwise."""
_FEW_MODELS = 64


class StepRecorder:
    """A step ends with an update by the first optimizer, or where there is none, with backward."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self.optimizers: list[ref[Optimizer]] = []
        self.models: dict[int, tuple[ref[nn.Module], bool]] = {}
        """The modules that were called from outside any other, and whether each has parameters."""
        self._buffers: WeakKeyDictionary[Any, list[dict[str, Tensor | None]]] = WeakKeyDictionary()
        self._leaves: list[ref[Tensor]] = []
        self._primary: ref[Optimizer] | None = None
        self._updates_by_others = self._backwards = self._optimizers_at_step = 0
        self._updating: list[int] = []
        self._is_in_module = self._is_in_backward = self._is_finished = False
        self._last_step = log.plan.steps
        self._counted_from = log.plan.counted_from
        self._pid = os.getpid()
        self._trained: list[Tensor] = []
        """The parameters of the last step."""
        self._begin_step()

    def _begin_step(self) -> None:
        self._weights, self._gradients, self._losses = Sums(), Sums(), Sums()
        self._inputs, self._evaluation = Sums(), Sums()
        self._settings = self._updates_in_state = 0

    def install(self, patches: Patches) -> None:
        patches.callback(register_optimizer_step_pre_hook(self._pre_hook).remove)
        patches.callback(register_optimizer_step_post_hook(self._post_hook).remove)
        patches.wrap(torch.autograd, "backward", self._around_backward)
        patches.wrap(Optimizer, "__init__", self._around_optimizer)
        patches.wrap(nn.Module, "__call__", self._around_module)
        patches.wrap(torch, "load", self._around_load)
        patches.when_imported(
            "safetensors.torch", lambda module: patches.wrap(module, "load_file", self._around_load)
        )

    @never_compile_within
    def run(self, work: Callable[..., Any], *args: Any) -> None:
        if is_script_observing():
            if not is_symbolic():
                with no_modes():
                    self.log.run(work, *args)
        elif not is_symbolic():
            with private.no_torch_function():
                self.log.run(work, *args)

    # The script's calls.

    @transparent
    def _around_optimizer(
        self, original: Callable[..., None], /, *args: Any, **kwargs: Any
    ) -> None:
        original(*args, **kwargs)
        self.optimizers = [*(each for each in self.optimizers if each()), ref(args[0])]
        self._optimizers_at_step += 1

    @transparent
    def _around_load(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.log.step == 0 and not self._backwards:
            self.run(lambda: self.log.write(Load(self.log.stack())))
        return original(*args, **kwargs)

    @transparent
    def _around_module(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_in_module or self._is_in_backward:
            return original(*args, **kwargs)
        self._is_in_module = True
        try:
            result = original(*args, **kwargs)
        finally:
            self._is_in_module = False
        self.run(self._after_module, args[0], (args[1:], kwargs), result)
        return result

    @transparent
    def _around_backward(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_in_backward:
            return original(*args, **kwargs)
        losses = tensors_in(args[0] if args else kwargs.get("tensors"))
        self.run(self.before_backward, losses)
        self._is_in_backward = True
        try:
            result = original(*args, **kwargs)
        finally:
            self._is_in_backward = False
        if self.log.is_detailed or self._is_updated_by_hand():
            self.run(self.after_backward, losses)
        return result

    @never_compile
    def _pre_hook(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not is_compiling():
            # A subclass's `step` may call its base's, and both have the hooks.
            if id(optimizer) not in self._updating:
                has_closure = (args[1] if len(args) > 1 else kwargs.get("closure")) is not None
                self.run(self.before_update, optimizer, has_closure)
            self._updating.append(id(optimizer))

    @never_compile
    def _post_hook(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not is_compiling() and id(optimizer) in self._updating:
            self._updating.remove(id(optimizer))
            if id(optimizer) not in self._updating:
                has_closure = (args[1] if len(args) > 1 else kwargs.get("closure")) is not None
                self.run(self.after_update, optimizer, has_closure)

    # What is recorded of them.

    def _after_module(self, module: nn.Module, inputs: Any, result: Any) -> None:
        known = self.models.get(id(module))
        if known is None or known[0]() is not module:
            if len(self.models) > _FEW_MODELS:
                self.models = {
                    key: each for key, each in self.models.items() if each[0]() is not None
                }
            modules = modules_of(module)
            known = self.models[id(module)] = ref(module), bool(parameters_of(modules))
            if isinstance(module, Hashable) and (buffers := buffer_dicts(modules)):
                self._buffers[module] = [each for each in buffers if type(each) is dict]
        if known[1]:
            outputs = tensors_in(result)
            is_evaluation = not any(output.requires_grad for output in outputs) or (
                not module.training and not self._in_training()
            )
            self.after_forward(tensors_in(inputs, 4), outputs, is_evaluation)

    def _in_training(self) -> bool:
        """Whether any model is in training mode. Then one that is not is a frozen part of it."""
        return any(
            getattr(model(), "training", False) for model, has in self.models.values() if has
        )

    def after_forward(
        self, inputs: list[Tensor], outputs: list[Tensor], is_evaluation: bool
    ) -> None:
        if is_evaluation:
            self._evaluation.add(outputs)
        else:
            self._inputs.add_digests([tensor for tensor in inputs if not tensor.requires_grad])

    def before_backward(self, losses: list[Tensor]) -> None:
        self._losses.add_loss(losses)
        self._backwards += 1
        if not self.log.step and self._backwards > _MOST_BACKWARDS:
            self._halt()
        if self._is_updated_by_hand() and self.log.step < 2:
            self._leaves = [ref(leaf) for leaf in _leaves_of(losses)]

    def after_backward(self, losses: list[Tensor]) -> None:
        if self._is_updated_by_hand():
            self._trained = self.parameters()
            self._weights.add_weights(self._trained)
            self._gradients.add_weights(gradients_of(self._trained))
            self.end_step()

    def _is_updated_by_hand(self) -> bool:
        return not self._primary and (not self.optimizers or self.log.plan.counts_backwards)

    def parameters(self) -> list[Tensor]:
        """All that can train."""
        optimizers = [optimizer for each in self.optimizers if (optimizer := each())]
        found = [p for optimizer in optimizers for p in optimizer_parameters(optimizer)]
        found = (
            found
            if self._primary or not self._leaves
            else [leaf for each in self._leaves if (leaf := each()) is not None]
        )
        return list({id(p): p for p in found if p.requires_grad}.values())

    def is_primary(self, optimizer: Optimizer) -> bool:
        return self._primary is not None and self._primary() is optimizer

    def before_update(self, optimizer: Optimizer, has_closure: bool) -> None:
        if not self.is_primary(optimizer):
            self._updates_by_others += 1
            is_new = self._optimizers_at_step and self.optimizers[-1]() is optimizer
            if self._primary and not is_new and self._updates_by_others < _IDLE_UPDATES:
                return
            self._primary = ref(optimizer)
        self._trained = self.parameters()
        self._weights = Sums().add_weights(self._trained)
        if not has_closure:
            self._read_gradients(optimizer)

    def after_update(self, optimizer: Optimizer, has_closure: bool) -> None:
        if self.is_primary(optimizer):
            if has_closure:
                self._read_gradients(optimizer)
            if self.log.step == 0:
                counts = (state.get("step", 0) for state in optimizer.state.values())
                self._updates_in_state = max(map(int, counts), default=0) - 1
            self.end_step()

    def _read_gradients(self, optimizer: Optimizer) -> None:
        self._gradients = Sums().add_weights(gradients_of(optimizer_parameters(optimizer)))
        settings = [
            float(value) if key == "lr" else value
            for group in optimizer.param_groups
            for key, value in group.items()
            if key == "lr" or (type(value) in _NUMBERS and key not in _NOT_SETTINGS)
            if value is not None
        ]
        self._settings = hash(tuple(settings)) & MASK

    def end_step(self) -> None:
        if self.log.step == 0:
            if torch.distributed.is_available() and torch.distributed.is_initialized():
                self.log.rank = torch.distributed.get_rank()
            self.log.identify()
            self._pid = os.getpid()
            # A process of `multiprocessing` ends without calling the handlers of `atexit`.
            if util := sys.modules.get("multiprocessing.util"):
                util.Finalize(None, self.finish, exitpriority=0)
        weights = self._write_mark()
        if weights == self._counted_from:
            self._counted_from, self._last_step = None, self.log.step + self.log.plan.steps
        self._updates_by_others = self._optimizers_at_step = 0
        self.log.next_step()
        if self._counted_from is None and self.log.step >= self._last_step:
            self._halt()

    def _write_mark(self) -> int:
        buffers = Sums()
        if self._buffers:
            tables = {id(table): table for tables in self._buffers.values() for table in tables}
            buffers.add(b for table in tables.values() for b in table.values() if b is not None)
        weights = self._weights.read()
        self.log.write_mark(
            MARK.pack(
                *weights,
                *self._gradients.read(),
                *buffers.read(),
                *self._losses.read(),
                *self._evaluation.read(),
                self._inputs.read()[0],
                self._settings,
                torch_state(),
                self._updates_in_state,
            )
        )
        self._begin_step()
        return weights[0]

    def finish(self) -> None:
        """Write the last mark, which holds the final weights and whatever followed the steps."""
        if not self._is_finished and self._pid == os.getpid():
            self._is_finished = True
            self.run(self.write_last_mark)

    def write_last_mark(self) -> None:
        if self.log.step or self._backwards:
            # Kept from the last step, as the function that trained may have returned.
            self._weights = Sums().add_weights(self._trained)
            self._write_mark()
            self.log.write_mark(b"\0")  # Tells this mark from that of a step.

    def _halt(self) -> None:
        self.write_last_mark()
        self.log.write(Halt())
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            # A launcher ends all ranks when one fails, as one would that lost its peer.
            torch.distributed.barrier()
        os._exit(0)  # No `finally` may save a checkpoint. The sandbox ends the children.


def torch_state() -> int:
    return xxh3_64_intdigest(torch.default_generator.get_state().numpy().data)


def settings_of(group: dict[str, Any]) -> dict[str, str]:
    return {
        key: repr(value.tolist() if isinstance(value, Tensor) else _as_float(value))
        for key, value in group.items()
        if key not in _NOT_SETTINGS and isinstance(value, int | float | tuple | list | Tensor)
    }


def _as_float(value: Any) -> Any:
    """So that 0, 0.0 and NumPy's 0.0 read the same."""
    if isinstance(value, tuple | list):
        return tuple(_as_float(item) for item in value if isinstance(item, int | float))
    return value if isinstance(value, bool) else float(value)


def gradients_of(parameters: list[Tensor]) -> list[Tensor]:
    return [gradient for parameter in parameters if (gradient := parameter.grad) is not None]


def _leaves_of(losses: list[Tensor]) -> list[Tensor]:
    nodes: list[Any] = [loss.grad_fn for loss in losses if loss.grad_fn]
    seen = set(nodes)
    for node in nodes:
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                nodes.append(following)
    return [node.variable for node in nodes if hasattr(node, "variable")]
