"""Keeps a record for each module, weight and optimizer of the run, and finds their names."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from stepdoctor.facts import Backward, Layer, Optimizer, Stack, Weight
from stepdoctor.observe.weak import WeakTable

_MODULE_CALL = nn.Module._call_impl.__code__
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    return () if tensor.is_nested or nn.parameter.is_lazy(tensor) else tuple(tensor.shape)


class Registry:
    def __init__(self) -> None:
        self.layers: WeakTable[Layer] = WeakTable()
        self.weights: WeakTable[Weight] = WeakTable()
        self.optimizers: WeakTable[Optimizer] = WeakTable()
        self.recent_optimizers: deque[Optimizer] = deque(maxlen=32)
        """Dead ones too: training inside a function is over by the time that it is judged."""
        self.outsiders: dict[Weight, Backward] = {}
        self.births = 0
        self._surveyed = True

    def layer(self, module: nn.Module, born: Stack = ()) -> Layer:
        known = self.layers.get(module)
        if known is None:
            self._surveyed = False
            kind = type(module)
            is_builtin = kind.__module__.startswith("torch.nn.modules")
            known = self.layers.set(
                module, Layer(kind.__name__, born, self._serial(born), is_builtin)
            )
        return known

    def _serial(self, born: Stack) -> int:
        """0 for what was made before the watch began."""
        self.births += 1
        return self.births if born else 0

    def running(self, frame: FrameType) -> tuple[Layer, bool] | None:
        """If this is the frame of a module's call: that module, and whether it is training."""
        if frame.f_code is not _MODULE_CALL:
            return None
        module = frame.f_locals["self"]
        return self.layer(module), module.training

    def weight(self, tensor: Tensor, born: Stack = ()) -> Weight:
        weight = self.weights.get(tensor)
        if weight is None:
            is_parameter = isinstance(tensor, nn.Parameter)
            self._surveyed &= not is_parameter
            weight = self.weights.set(tensor, Weight((), "", is_parameter, born))
        weight.born = weight.born or born
        with torch._C.DisableTorchFunction():
            weight.shape, weight.dtype = shape_of(tensor), dtype_name(tensor)
            weight.trainable = tensor.requires_grad
        return weight

    def optimizer(self, optimizer: torch.optim.Optimizer, born: Stack = ()) -> Optimizer:
        known = self.optimizers.get(optimizer)
        if known is None:
            record = Optimizer(type(optimizer).__name__, born, self._serial(born))
            known = self.optimizers.set(optimizer, record)
            self.recent_optimizers.append(record)
            self.refresh(optimizer)
        return known

    def refresh(self, optimizer: torch.optim.Optimizer) -> None:
        """Read an optimizer's groups again: scripts add to them."""
        record = self.optimizer(optimizer)
        record.weights = [self.weight(tensor) for tensor in parameters_of(optimizer)]
        for weight in record.weights:
            weight.optimized = True
        first = next(iter(optimizer.param_groups), {})
        record.options = {name: v for name, v in first.items() if isinstance(v, int | float)}

    def survey(self) -> None:
        """Work out which module holds which layer and weight, and under what name."""
        if self._surveyed:
            return
        pending = [module for module, _ in self.layers.items()]
        seen = {id(module) for module in pending}
        for module in pending:
            layer = self.layer(module)
            layer.training = vars(module).get("training", True)
            for attribute, container, held in _holdings(module):
                if isinstance(held, nn.Module):
                    child = self.layer(held)
                    if _is_better_home(child.parent, child.container, container):
                        child.parent, child.attribute, child.container = layer, attribute, container
                    if id(held) not in seen:
                        seen.add(id(held))
                        pending.append(held)
                else:
                    weight = self.weight(held)
                    if _is_better_home(weight.layer, weight.container, container):
                        weight.layer, weight.attribute = layer, attribute
                        weight.container = container
        self._surveyed = True


def _is_better_home(holder: Layer | None, container: str, new_container: str) -> bool:
    return holder is None or (bool(container) and not new_container)


def _holdings(module: nn.Module) -> Iterator[tuple[str, str, nn.Module | Tensor]]:
    """(attribute, plain container or "", module or parameter) for all that a module holds."""
    state = vars(module)
    for table in ("_modules", "_parameters"):
        yield from ((n, "", held) for n, held in state.get(table, {}).items() if held is not None)
    for name, content in state.items():
        if name not in _MODULE_INTERNALS and not name.startswith("_flat_weights"):
            for key, held in _contents(content, depth=2):
                yield f"{name}{key}", type(content).__name__, held


def _contents(container: Any, depth: int) -> Iterator[tuple[str, nn.Module | Tensor]]:
    if depth and isinstance(container, list | tuple | dict):
        pairs = container.items() if isinstance(container, dict) else enumerate(container)
        for key, item in islice(pairs, 256):
            if isinstance(item, nn.Module | nn.Parameter):
                yield f"[{key!r}]", item
            else:
                for inner, held in _contents(item, depth - 1):
                    yield f"[{key!r}]{inner}", held
