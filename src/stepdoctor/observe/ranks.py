"""Observes training in several processes."""

from stepdoctor.facts import Crash
from stepdoctor.observe.clock import Clock
from stepdoctor.observe.scene import Scene


class Ranks:
    def __init__(self, scene: Scene, clock: Clock) -> None:
        self._scene = scene

    def examine(self, error: BaseException, crash: Crash) -> None:
        """Fill in `crash.replicas`."""
