"""Observes devices and their memory."""

from stepdoctor.facts import Crash
from stepdoctor.observe.scene import Scene


class Devices:
    def __init__(self, scene: Scene) -> None:
        self._scene = scene

    def examine(self, error: BaseException, crash: Crash) -> None:
        """Fill in `crash.devices`."""
