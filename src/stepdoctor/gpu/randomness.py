"""The devices' random numbers.

A device draws from the host's generator, so that a run equals the same run on a CPU. It gets a
stream of its own only when the script gives it a state that the host's generator does not have.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._C import Generator

from stepdoctor.gpu.machine import HOST, Machine, unseen
from stepdoctor.gpu.queries import index_of
from stepdoctor.gpu.stand_ins import answer, replace_class
from stepdoctor.patching import Patches

# A real card's state is a seed and an offset, of eight bytes each.
_REAL_STATE_BYTES = 16


class _DeviceGenerator(Generator):
    device: torch.device = torch.device("cuda")

    def __reduce__(self) -> Any:
        # Saved as the host's kind, so that the file loads without stepdoctor.
        return Generator, *super().__reduce__()[1:]

    def __deepcopy__(self, _memo: object) -> Generator:
        return self.clone_state()

    def clone_state(self) -> Generator:
        clone = _DeviceGenerator()
        clone.device = self.device
        return clone.set_state(self.get_state())


class Generators:
    """The default generator of each device."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._own: dict[int, Generator] = {}

    def of(self, device: Any = None) -> Generator:
        return self._own.get(index_of(self._machine, device), torch.default_generator)

    def _adopt(self, index: int, generator: Generator) -> None:
        with unseen():
            is_hosts = torch.equal(generator.get_state(), torch.default_generator.get_state())
        if is_hosts:
            self._own.pop(index, None)
        else:
            self._own[index] = generator

    def join_host(self) -> None:
        self._own.clear()

    def set_state(self, new_state: Tensor, device: Any = None) -> None:
        generator = Generator()
        if self._machine.device_of(new_state) != HOST:
            raise TypeError("RNG state must be a torch.ByteTensor")
        if new_state.numel() == _REAL_STATE_BYTES:
            generator.manual_seed(sum(new_state.clone().view(torch.int64).tolist()) % 2**64)
        else:
            generator.set_state(new_state)
        self._adopt(index_of(self._machine, device), generator)

    def seed_current(self, seed: int) -> None:
        self._adopt(self._machine.thread.current_device, Generator().manual_seed(int(seed)))

    def seed_all(self, seed: int) -> None:
        for index in range(self._machine.card.count):
            self._adopt(index, Generator().manual_seed(int(seed)))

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


def install(machine: Machine, generators: Generators, patches: Patches) -> None:
    def new_generator(device: Any = "cpu") -> Generator:
        if machine.resolve(device) == HOST:
            return Generator(device)
        generator = _DeviceGenerator()
        generator.device = torch.device(device)
        return generator

    def seed_with_the_host(original: Any, seed: int) -> None:
        generators.join_host()
        original(seed)

    replace_class(patches, torch, "Generator", new_generator, lambda _: False)
    answer(
        patches,
        torch.cuda,
        {
            "manual_seed": generators.seed_current,
            "manual_seed_all": generators.seed_all,
            "seed": lambda: generators.seed_current(Generator().seed()),
            "seed_all": lambda: generators.seed_all(Generator().seed()),
            "initial_seed": lambda: generators.of().initial_seed(),
            "get_rng_state": lambda device=None: generators.of(device).get_state(),
            "set_rng_state": generators.set_state,
        },
    )
    # `torch.manual_seed` and `torch.seed` call this once they have seeded the devices.
    patches.wrap(torch.random, "_seed_custom_device", seed_with_the_host)
    patches.replace(torch.cuda.random, "device_count", lambda: machine.card.count)
    patches.replace(
        torch.cuda, "default_generators", (torch.default_generator,) * machine.card.count
    )
