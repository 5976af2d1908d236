"""Listens to `GradScaler`, under which infinite gradients and skipped steps are normal."""

from typing import Any

import torch
from torch import Tensor

from stepdoctor.observe.scene import Scene


class Scaling:
    def __init__(self, scene: Scene) -> None:
        self._unscaled: Tensor | None = None
        self.is_scaled = False
        """The gradients carry a scale that has not been taken out yet."""
        scene.listen("scaler", torch.amp.GradScaler, "scale", after=self._scaled)
        scene.listen("scaler", torch.amp.GradScaler, "unscale_", self._unscaling)
        scene.listen("scaler", torch.amp.GradScaler, "update", self._unscaling, opaque=True)

    def _scaled(self, args: Any, kwargs: Any, result: Any) -> None:
        loss = args[1] if len(args) > 1 else kwargs.get("outputs")
        if isinstance(loss, Tensor) and result is not loss:
            self.is_scaled = True
            self._unscaled = loss

    def _unscaling(self, args: Any, kwargs: Any) -> None:
        self.is_scaled = False
        self.take_unscaled()

    def take_unscaled(self) -> Tensor | None:
        """The loss that was scaled for the coming backward call, if one was."""
        loss, self._unscaled = self._unscaled, None
        return loss
