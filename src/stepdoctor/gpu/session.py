"""One use of a virtual GPU, from entering it to its totals."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from stepdoctor.gpu.cards import Card, parse_gpu
from stepdoctor.patching import Patches
from stepdoctor.patching.tensor_bytes import Ledger, active_ledger, bytes_by_line


class VirtualGpu:
    """What a run used. It can still be read after the `with` block."""

    def __init__(self, card: Card) -> None:
        self.card = card
        self.ledger = Ledger([card.tensor_limit] * card.count, card.block)
        self.host_syncs = 0
        """How often the host waited for a device: `.item()`, `.cpu()`, `synchronize` and so on."""

    @property
    def peak_bytes(self) -> int:
        """The most tensor bytes that any one device held."""
        return max(device.peak for device in self.ledger.devices)

    def peak_by_line(self) -> list[tuple[tuple[str, int] | None, int]]:
        """What that peak was made of: `((file, line), bytes)`, largest first."""
        peaks = [device.peak for device in self.ledger.devices]
        return bytes_by_line(self.ledger.at_peak(peaks.index(max(peaks))))


def virtual_gpu(gpu: str) -> AbstractContextManager[VirtualGpu]:
    """Run CUDA code on the CPU, under a card's rules and memory limit.

    `gpu` is a card (`"t4"`), a limit on tensor bytes (`"128MiB"`), or several of either
    (`"3xt4"`). It may be entered before torch is imported.
    """
    return _session(parse_gpu(gpu))


@contextmanager
def _session(card: Card) -> Iterator[VirtualGpu]:
    if active_ledger() is not None:
        raise RuntimeError("A virtual GPU is already in use; leave it before entering another.")
    gpu = VirtualGpu(card)
    with gpu.ledger.activated(), Patches() as patches:

        def attach(_torch: object) -> None:
            from stepdoctor.gpu.install import install

            install(gpu, patches)

        patches.when_imported("torch", attach)
        yield gpu
