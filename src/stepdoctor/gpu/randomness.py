"""The devices' random numbers.

A device draws from the host's generator, so that a run equals the same run on a CPU. It gets a
stream of its own only when the script gives it a state that the host's generator does not have.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from stepdoctor.gpu.machine import Machine


class Generators:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._own: dict[int, torch.Generator] = {}

    def get_state(self, device: int) -> Tensor:
        return self._own.get(device, torch.default_generator).get_state()

    @contextmanager
    def drawing_on(self, device: int) -> Iterator[None]:
        """Lend the device's stream to the CPU's kernels."""
        own = self._own.get(device)
        if own is None:
            yield
            return
        host = torch.default_generator
        before = host.get_state()
        host.set_state(own.get_state())
        try:
            yield
        finally:
            own.set_state(host.get_state())
            host.set_state(before)
