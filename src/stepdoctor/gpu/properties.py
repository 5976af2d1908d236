"""What `torch.cuda.get_device_properties` returns."""

import uuid

from stepdoctor.gpu.cards import MIB, Card

# By compute capability: a multiprocessor's threads and KiB of shared memory, and a block's most.
_MULTIPROCESSORS = {
    (6, 0): (2048, 64, 48),
    (7, 0): (2048, 96, 96),
    (7, 5): (1024, 64, 64),
    (8, 0): (2048, 164, 163),
    (8, 6): (1536, 100, 99),
    (8, 9): (1536, 100, 99),
    (9, 0): (2048, 228, 227),
}


class DeviceProperties:
    """The attributes of torch's `_CudaDeviceProperties`, in its units: bytes, bits and kHz."""

    def __init__(self, card: Card, index: int) -> None:
        threads, shared, shared_per_block = _MULTIPROCESSORS[card.capability]
        self.name = self.gcnArchName = card.name
        self.major, self.minor = card.capability
        self.total_memory = card.total_memory
        self.multi_processor_count = card.chip.multiprocessors
        self.clock_rate = card.chip.clock_mhz * 1000
        self.xcc_count = None
        self.memory_clock_rate = card.chip.memory_clock_mhz * 1000
        self.memory_bus_width = card.chip.bus_bits
        self.L2_cache_size = int(card.chip.cache_mib * MIB)
        self.warp_size = 32
        self.max_threads_per_block = 1024
        self.max_threads_per_multi_processor = threads
        self.regs_per_multiprocessor = 65536
        self.shared_memory_per_block = 48 * 1024
        self.shared_memory_per_block_optin = shared_per_block * 1024
        self.shared_memory_per_multiprocessor = shared * 1024
        self.is_integrated = self.is_multi_gpu_board = 0
        self.uuid = uuid.UUID(int=index)
        self.pci_domain_id, self.pci_bus_id, self.pci_device_id = 0, index, 0

    def __repr__(self) -> str:
        return (
            f"_CudaDeviceProperties(name={self.name!r}, major={self.major}, minor={self.minor}, "
            f"total_memory={self.total_memory // MIB}MB, "
            f"multi_processor_count={self.multi_processor_count}, uuid={self.uuid}, "
            f"L2_cache_size={self.L2_cache_size // MIB}MB)"
        )
