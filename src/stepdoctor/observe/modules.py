"""Listens to modules: where they are built, and when their mode or the grad mode changes."""

import sys
from types import FrameType
from typing import Any

import torch
from torch import nn

from stepdoctor.facts import Layer, ModeSwitch, innermost
from stepdoctor.observe.scene import Scene
from stepdoctor.patching.frames import is_users

_PART = "modules"


class Modules:
    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        scene.listen(_PART, nn.Module, "__init__", after=self._built)
        scene.listen(_PART, nn.Module, "__setstate__", after=self._copied)
        scene.listen(_PART, nn.Module, "load_state_dict", self._loading, opaque=True)
        scene.listen(_PART, nn.Module, "train", self._switching, opaque=True)
        scene.listen(_PART, torch.no_grad, "__enter__", self._without_gradients)
        scene.listen(_PART, torch.inference_mode, "__enter__", self._without_gradients)
        scene.listen(_PART, torch.set_grad_enabled, "__enter__", self._setting_grad_mode)
        scene.listen(_PART, torch.utils, "swap_tensors", self._swapping)

    def _built(self, args: Any, kwargs: Any, result: None) -> Layer:
        scene, module = self._scene, args[0]
        initialisers = (vars(kind).get("__init__") for kind in type(module).__mro__)
        own = {getattr(initialiser, "__code__", None) for initialiser in initialisers}
        calls: list[tuple[Any, int]] = []
        born_in = None
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if is_users(frame):
                if calls or frame.f_code not in own:
                    calls.append((frame.f_code, frame.f_lasti))
            elif born_in is None:
                born_in = scene.registry.running(frame)
            frame = frame.f_back
        layer = scene.registry.layer(module, scene.places.stack(calls[:8]))
        layer.born_in = born_in[0] if born_in else None
        if scene.step:
            scene.notice(("late module", layer.place), steps=3)
        elif scene.tracer.is_spent and not born_in:
            scene.notice(
                ("module", layer.place), steps=0
            )  # Set-up's data may have used the budget.
        return layer

    def _copied(self, args: Any, kwargs: Any, result: None) -> None:
        self._built(args, kwargs, result).copied = True

    def _loading(self, args: Any, kwargs: Any) -> None:
        if not self._scene.registry.layer(args[0]).loaded:
            for module in args[0].modules():
                self._scene.registry.layer(module).loaded = True

    def _switching(self, args: Any, kwargs: Any) -> None:
        scene = self._scene
        training = bool(args[1] if len(args) > 1 else kwargs.get("mode", True))
        switch = ModeSwitch(
            scene.step, scene.places.here(3), scene.registry.layer(args[0]), training
        )
        if not training:
            scene.notice(("eval", switch.place, scene.step > 0))
        scene.emit("mode_switch", switch)

    def _without_gradients(self, args: Any, kwargs: Any) -> None:
        if torch.is_grad_enabled():
            self._notice_evaluation()

    def _notice_evaluation(self) -> None:
        scene = self._scene
        scene.notice(("no_grad", innermost(scene.places.here(1)), scene.step > 0))

    def _setting_grad_mode(self, args: Any, kwargs: Any) -> None:
        if not args[0].mode:
            self._notice_evaluation()

    def _swapping(self, args: Any, kwargs: Any) -> None:
        """torch refuses to swap tensors that have weak references."""
        for tensor in (*args, *kwargs.values()):
            self._scene.recorder.values.pop(tensor)
            self._scene.registry.weights.pop(tensor)
