"""Observes whether an optimizer and its scheduler go on from a saved state."""

from dataclasses import dataclass, field
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from stepdoctor.facts import OptimizerInfo, OptimizerStarted, OptimizerStep
from stepdoctor.observe.core import Registry, WeakTable
from stepdoctor.observe.observer import Observer
from stepdoctor.observe.updates.schedulers import position_of


@dataclass
class ResumeObserver(Observer):
    """Publishes `OptimizerStarted`."""

    name = "resuming"
    registry: Registry
    _loaded: WeakTable[bool] = field(default_factory=WeakTable)
    _schedulers: WeakTable[OptimizerInfo] = field(default_factory=WeakTable)

    def install(self) -> None:
        self.listen(Optimizer, "load_state_dict", after=self._state_loaded)
        self.listen(lr_scheduler.LRScheduler, "__init__", after=self._scheduled)
        self.bus.subscribe(OptimizerStep, self._stepped)

    def _state_loaded(self, args: Any, kwargs: Any, result: None) -> None:
        self._loaded.set(args[0], True)

    def _scheduled(self, args: Any, kwargs: Any, result: None) -> None:
        if info := self.registry.scheduled_by(args[0])[1]:
            self._schedulers.set(args[0], info)

    def _stepped(self, event: OptimizerStep) -> None:
        if event.is_first:
            self.run(self._started, event)

    def _started(self, event: OptimizerStep) -> None:
        optimizer = event.optimizer
        own = [each for each, info in self._schedulers.items() if info is optimizer]
        # A script may step its scheduler once before the first update.
        is_new = bool(own) and all(position_of(each) <= 1 for each in own)
        is_loaded = any(
            self.registry.optimizers.get(o) is optimizer for o, _ in self._loaded.items()
        )
        self.bus.publish(OptimizerStarted(event.step, event.stack, optimizer, is_loaded, is_new))
