"""`--save-failure`: the batch, the weights and the RNG state of the step that went wrong."""

import random
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from stepdoctor.observe.scene import Scene
from stepdoctor.patching.frames import is_users

_LARGEST_VARIABLE = 256 << 20


class FailureSaver:
    def __init__(self, scene: Scene, folder: Path) -> None:
        self._scene = scene
        self._folder = folder
        self._batch: Any = None
        self._rng = _rng_states()
        self._snapshot: dict[str, Any] | None = None
        self._is_saved = False

    def keep_batch(self, batch: Any) -> None:
        self._batch = batch

    def step_begins(self) -> None:
        self._rng, self._snapshot = _rng_states(), None

    def take_snapshot(self, frames: Iterable[FrameType] | None = None) -> None:
        """Copy the state now, before an update spoils it. `frames` run outermost first."""
        if self._is_saved:
            return
        batch: dict[str, Any] = {}
        for frame in _running_frames() if frames is None else frames:
            if is_users(frame):
                batch |= {name: _portable(value) for name, value in frame.f_locals.items()}
        batch = {name: data for name, data in batch.items() if data is not None}
        if (delivered := _portable(self._batch)) is not None:
            batch["<loader>"] = delivered
        self._snapshot = {
            "step": self._scene.step,
            "batch": batch,
            "weights": self._weights(),
            "rng": self._rng,
        }

    def save(self) -> Path | None:
        """Write the first failure; later ones are its consequences."""
        if self._is_saved:
            return None
        if self._snapshot is None:
            self.take_snapshot()
        self._is_saved = True
        self._folder.mkdir(parents=True, exist_ok=True)
        path = self._folder / "failure.pt"
        torch.save(self._snapshot, path)
        self._snapshot = self._batch = None
        return path

    def _weights(self) -> dict[str, Any]:
        registry = self._scene.registry
        registry.survey()
        found: dict[str, Any] = {}
        for module, layer in registry.layers.items():
            if layer.parent is None or layer.container:
                # Not `state_dict`, which runs hooks, and under FSDP a collective.
                named = (*module.named_parameters(remove_duplicate=False), *module.named_buffers())
                state = {name: _copy(t) for name, t in named if not nn.parameter.is_lazy(t)}
                if state:
                    found[_unused(layer.name, found)] = state
        for tensor, weight in registry.weights.items():
            if weight.layer is None and (weight.optimized or weight.gradient is not None):
                found[_unused(weight.name, found)] = _copy(tensor)
        return found


def _unused(name: str, taken: Mapping[str, Any]) -> str:
    return name if name not in taken else f"{name} ({len(taken)})"


def _copy(tensor: Tensor) -> Tensor:
    local = getattr(tensor, "_local_tensor", tensor)
    return local.detach().as_subclass(Tensor).to("cpu", copy=True)


def _portable(thing: Any, depth: int = 3) -> Any:
    """The data tensors in `thing`, nested as they were; None if it holds none."""
    if isinstance(thing, Tensor):
        is_data = not isinstance(thing, nn.Parameter) and thing.grad_fn is None
        fits = (
            thing.layout is torch.strided
            and not thing.is_meta
            and thing.nbytes <= _LARGEST_VARIABLE
        )
        return _copy(thing) if is_data and fits else None
    if depth and isinstance(thing, Mapping) and len(thing) <= 64:
        kept = {str(key): _portable(value, depth - 1) for key, value in thing.items()}
        return {key: value for key, value in kept.items() if value is not None} or None
    if depth and isinstance(thing, list | tuple) and len(thing) <= 64:
        items = [_portable(item, depth - 1) for item in thing]
        return items if any(item is not None for item in items) else None
    return None


def _running_frames() -> list[FrameType]:
    frames = [sys._getframe()]
    while frames[-1].f_back:
        frames.append(frames[-1].f_back)
    return frames[:0:-1]


def _rng_states() -> dict[str, Any]:
    states: dict[str, Any] = {"torch": torch.get_rng_state(), "random": random.getstate()}
    if torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state()
    if numpy_random := sys.modules.get("numpy.random"):
        kind, keys, *rest = numpy_random.get_state()
        states["numpy"] = (kind, keys.tolist(), *rest)
    return states
