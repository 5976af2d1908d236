"""Listens to the first few calls of each line that clips gradients."""

import math
import sys
from collections.abc import Callable, Iterator
from types import GeneratorType
from typing import Any

import torch
from torch import Tensor

from stepdoctor.facts import Clip, Stack
from stepdoctor.observe.census import Census
from stepdoctor.observe.scaling import Scaling
from stepdoctor.observe.scene import Scene
from stepdoctor.patching.patches import never_compile

_CALLS_PER_LINE = 8


class Clipping:
    def __init__(self, scene: Scene, census: Census, scaling: Scaling) -> None:
        self._scene = scene
        self._census = census
        self._scaling = scaling
        self._calls: dict[tuple[int, int], int] = {}
        home = torch.nn.utils.clip_grad
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            scene.patches.wrap(home, name, self._around)
            scene.patches.replace(torch.nn.utils, name, getattr(home, name))

    @never_compile
    def _around(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        scene = self._scene
        if not scene.is_listening():
            return original(*args, **kwargs)
        caller = sys._getframe(2)
        site = id(caller.f_code), caller.f_lasti
        calls = self._calls[site] = self._calls.get(site, 0) + 1
        stack = scene.run("clipping", scene.places.here, 1) if calls <= _CALLS_PER_LINE else None
        if stack is not None and (args or "parameters" in kwargs):
            given, rest = (args[0], args[1:]) if args else (kwargs.pop("parameters"), ())
            tensors = [given] if isinstance(given, Tensor) else list(given)
            if isinstance(given, Iterator):  # We have used it up. torch warns of empty generators.
                given = (t for t in tensors) if isinstance(given, GeneratorType) else iter(tensors)
            args = (given, *rest)
            limit = rest[0] if rest else kwargs.get("max_norm", kwargs.get("clip_value"))
            scene.run("clipping", self._describe, stack, tensors, limit)
        return scene.unheard(original, args, kwargs)

    def _describe(self, stack: Stack, tensors: list[Tensor], limit: Any) -> None:
        if isinstance(limit, int | float) and all(isinstance(t, Tensor) for t in tensors):
            gradients = self._census.gradients(tensors)
            norm = math.hypot(*filter(None, gradients.values()))
            fresh = any(
                now != weight.gradient or not weight.optimized for weight, now in gradients.items()
            )
            weights = [self._scene.registry.weight(tensor) for tensor in tensors]
            clip = Clip(
                self._scene.step, stack, limit, weights, norm, fresh, self._scaling.is_scaled
            )
            self._scene.emit("clip", clip)
