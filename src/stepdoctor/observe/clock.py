"""Decides when a step has ended, and what happens between one step and the next."""

import gc
import random
import sys
from collections import Counter

import torch

from stepdoctor.facts import Optimizer, Review, Survivors, Value
from stepdoctor.observe.graph import standing
from stepdoctor.observe.history import History
from stepdoctor.observe.reader import Reader
from stepdoctor.observe.scene import Scene

_LONGEST_ACCUMULATION = 512
_LONGEST_WITH_CLEARING = 16
"""Backward calls without an update, after which each counts as a step."""
_HANDOVER = 64
"""Updates by another optimizer while the first is idle, after which it counts the steps."""
_MOST_INSPECTED_BACKWARDS = 12
_ENOUGH_CALLS = 1_000


class Clock:
    def __init__(self, scene: Scene, history: History, reader: Reader) -> None:
        self._scene = scene
        self._history = history
        self._reader = reader
        self.leader: Optimizer | None = None
        self._births_at_last_lead = 0
        self._since_leader: Counter[Optimizer] = Counter()
        self._steps_done = 0
        self.backwards = 0
        self.backwards_this_step = 0
        self.clearings = 0
        self._counts_backwards = self._has_seen_enough = False

    @property
    def optimizers(self) -> list[Optimizer]:
        return list(self._scene.registry.recent_optimizers)

    @property
    def steps(self) -> int:
        return self._steps_done if self.leader else self.backwards

    @property
    def is_inspecting(self) -> bool:
        return self._scene.traced and not self._has_seen_enough

    def is_repeating(self, optimizer: Optimizer) -> bool:
        """It has made several updates within this one step, as a GAN's critic does."""
        return self._since_leader.get(optimizer, 0) >= 3

    def after_backward(self, *, scaled: bool) -> None:
        self.backwards += 1
        self.backwards_this_step += 1
        scene = self._scene
        if scene.traced and self.backwards_this_step >= 3:
            # Closures and accumulation repeat one pass many times over.
            is_long = len(scene.trace.values) > _ENOUGH_CALLS
            is_long = is_long or self.backwards_this_step >= _MOST_INSPECTED_BACKWARDS
            if is_long and not scene.schedule.is_asked_for(scene.step):
                self._has_seen_enough, scene.trace.whole, scene.tracer.budget = True, False, 0
        if self.leader is not None:
            return
        is_cleared = self.clearings >= _LONGEST_WITH_CLEARING and not scaled
        if is_cleared or self.backwards >= _LONGEST_ACCUMULATION or not self.optimizers:
            self._counts_backwards = True
        if self._counts_backwards:
            self._advance(self.backwards)

    def appoint(self, first: Optimizer) -> None:
        """From now on, a step is one of this optimizer's updates."""
        self.leader = first
        if self._counts_backwards:  # Those calls were not steps after all.
            self._scene.step = self._steps_done = 0
            self._scene.schedule.restart(0)
            self._history.restart()

    def after_update(self, optimizer: Optimizer) -> None:
        missed = 0
        if optimizer is not self.leader:
            self._since_leader[optimizer] += 1
            is_successor = optimizer.serial > self._births_at_last_lead
            missed = self._since_leader[optimizer] - 1
            if missed < (2 if is_successor else _HANDOVER):
                return
            self.leader = optimizer
            self._scene.schedule.extend(self._scene.step + missed + 1, 2)
        self._since_leader.clear()
        self._births_at_last_lead = self._scene.registry.births
        self._advance(self._scene.step + missed + 1)

    def _advance(self, step: int) -> None:
        scene, schedule = self._scene, self._scene.schedule
        self._steps_done = step  # Already, in case a finding in the trace ends the run.
        self.end_trace()
        scene.step = step
        self._history.advance(step)
        self._reader.has_read = False
        self.backwards_this_step, self._has_seen_enough = 0, False
        scene.inspected = schedule.is_inspected(step)
        if scene.inspected:
            if step in (7, 16, 32, 64):
                self._find_survivors()
            if schedule.is_reviewed(step):
                self.review(final=False, finished=False)
            if schedule.is_traced(step):
                scene.begin_trace(whole=True)
        scene.audience.stepped(step)

    def end_trace(self) -> None:
        scene = self._scene
        if scene.traced:
            scene.traced = False
            scene.trace.random_states = _random_states()
            scene.registry.survey()
            scene.audience.tell("trace", scene.trace)

    def review(self, *, final: bool, finished: bool) -> None:
        registry = self._scene.registry
        registry.survey()
        review = Review(self.steps, self.optimizers, final, finished, registry.outsiders)
        self._scene.audience.tell("review", review)

    def _find_survivors(self) -> None:
        if len({value.step for value in self._old_graphs()}) >= 3:
            gc.collect()  # Garbage that waits for the collector is not kept by anyone.
            self._scene.audience.tell("survivors", Survivors(self._scene.step, self._old_graphs()))

    def _old_graphs(self) -> list[Value]:
        return [
            value
            for tensor, value in self._scene.recorder.values.items()
            if value.step < self._scene.step - 2 and standing(tensor) == "computed"
        ]


def _random_states() -> dict[str, int]:
    with torch._C.DisableTorchFunction():
        states = {"torch": hash(tuple(torch.default_generator.get_state()[:128].tolist()))}
    states["random"] = hash(random.getstate()[1])
    if numpy_random := sys.modules.get("numpy.random"):
        states["numpy"] = hash(repr(numpy_random.get_state(legacy=False)["state"].get("pos")))
    return states
