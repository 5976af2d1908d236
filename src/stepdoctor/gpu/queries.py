"""What `torch.cuda` and `torch.accelerator` say of the devices and their memory."""

from typing import Any

import torch
from torch.cuda._utils import _get_device_index

from stepdoctor.gpu.cards import format_size
from stepdoctor.gpu.machine import Machine
from stepdoctor.gpu.properties import DeviceProperties
from stepdoctor.gpu.stand_ins import answer, do_nothing
from stepdoctor.patching import Patches


def index_of(machine: Machine, device: Any) -> int:
    """The index of a device as `torch.cuda`'s functions take it: None is the current one."""
    index: int = _get_device_index(device, optional=True)
    return machine.resolve(index)


class _Devices:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def current(self) -> int:
        self._machine.initialize()
        return self._machine.thread.current_device

    def exchange(self, index: int) -> int:
        if index < 0:
            return -1
        before = self._machine.thread.current_device
        self._machine.thread.current_device = self._machine.resolve(index)
        return before

    def select(self, device: Any) -> None:
        self.exchange(_get_device_index(device))

    def properties(self, device: Any = None) -> DeviceProperties:
        card = self._machine.card
        index = _get_device_index(device, optional=True)
        if not 0 <= index < card.count:
            raise AssertionError("Invalid device id")
        return DeviceProperties(card, index)

    def supports_bfloat16(self, including_emulation: bool = True) -> bool:
        return including_emulation or self._machine.card.capability >= (8, 0)

    def synchronize(self, device: Any = None) -> None:
        index_of(self._machine, device)
        self._machine.gpu.host_syncs += 1

    def set_sync_debug_mode(self, debug_mode: int | str) -> None:
        names = ["default", "warn", "error"]
        if debug_mode not in (*names, 0, 1, 2):
            raise RuntimeError(
                "invalid value of debug_mode, expected one of `default`, `warn`, `error`"
            )
        is_name = isinstance(debug_mode, str)
        self._machine.sync_debug_mode = names.index(str(debug_mode)) if is_name else int(debug_mode)


class _Memory:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._fractions = [1.0] * machine.card.count

    def statistics(self, device: Any = None) -> dict[str, Any]:
        totals = self._machine.ledger.devices[index_of(self._machine, device)]
        held = {"all": {"current": totals.live, "peak": totals.recent_peak}}
        kinds = ("allocated_bytes", "active_bytes", "requested_bytes", "reserved_bytes")
        return {
            **dict.fromkeys(kinds, held),
            "inactive_split_bytes": {"all": {"current": 0, "peak": 0}},
            "num_ooms": totals.refusals,
            "num_alloc_retries": 0,
        }

    def summary(self, device: Any = None, abbreviated: bool = False) -> str:
        index = index_of(self._machine, device)
        totals = self._machine.ledger.devices[index]
        return (
            f"Virtual GPU {index}: {format_size(totals.live)} allocated, "
            f"{format_size(totals.recent_peak)} at the peak, {format_size(totals.limit)} at most\n"
        )

    def reset_peak(self, device: Any = None) -> None:
        totals = self._machine.ledger.devices[index_of(self._machine, device)]
        totals.recent_peak = totals.live

    def free_and_total(self, device: Any = None) -> tuple[int, int]:
        card = self._machine.card
        live = self._machine.ledger.devices[index_of(self._machine, device)].live
        return card.tensor_limit - live, card.total_memory

    def fraction(self, device: Any = None) -> float:
        return self._fractions[index_of(self._machine, device)]

    def set_fraction(self, fraction: float, device: Any = None) -> None:
        if not isinstance(fraction, float):
            raise TypeError("Invalid type for fraction argument, must be `float`")
        if not 0 <= fraction <= 1:
            raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
        card, index = self._machine.card, index_of(self._machine, device)
        self._fractions[index] = fraction
        limit = min(card.tensor_limit, int(fraction * card.total_memory))
        self._machine.ledger.devices[index].limit = limit


def install(machine: Machine, patches: Patches) -> None:
    devices, memory = _Devices(machine), _Memory(machine)
    architecture = "sm_{}{}".format(*machine.card.capability)
    answer(
        patches,
        torch.cuda,
        {
            "is_available": lambda: True,
            "device_count": lambda: machine.card.count,
            "init": machine.initialize,
            "is_initialized": lambda: machine.is_initialized and not machine.is_bad_fork,
            "current_device": devices.current,
            "set_device": devices.select,
            "_exchange_device": devices.exchange,
            "_maybe_exchange_device": devices.exchange,
            "get_device_properties": devices.properties,
            "get_arch_list": lambda: [architecture],
            "is_bf16_supported": devices.supports_bfloat16,
            "can_device_access_peer": lambda device, peer_device: False,
            "synchronize": devices.synchronize,
            "set_sync_debug_mode": devices.set_sync_debug_mode,
            "get_sync_debug_mode": lambda: machine.sync_debug_mode,
            "is_current_stream_capturing": lambda: False,
            "memory_stats_as_nested_dict": memory.statistics,
            "memory_summary": memory.summary,
            "reset_peak_memory_stats": memory.reset_peak,
            "mem_get_info": memory.free_and_total,
            "get_per_process_memory_fraction": memory.fraction,
            "set_per_process_memory_fraction": memory.set_fraction,
            "get_allocator_backend": lambda: "native",
            "reset_accumulated_memory_stats": do_nothing,
            "empty_cache": do_nothing,
            "ipc_collect": do_nothing,
            "_sleep": do_nothing,
        },
    )
    answer(
        patches,
        torch._C,
        {
            "_get_accelerator": lambda check=False: torch.device("cuda"),
            "_accelerator_getAccelerator": lambda: torch.device("cuda"),
            "_accelerator_getDeviceIndex": devices.current,
            "_accelerator_setDeviceIndex": devices.select,
            "_accelerator_exchangeDevice": devices.exchange,
            "_accelerator_maybeExchangeDevice": devices.exchange,
            "_accelerator_synchronizeDevice": devices.synchronize,
            "_accelerator_isAllocatorInitialized": lambda: True,
            "_accelerator_getDeviceStats": memory.statistics,
            "_accelerator_getMemoryInfo": memory.free_and_total,
            "_accelerator_resetPeakStats": memory.reset_peak,
            "_accelerator_resetAccumulatedStats": do_nothing,
            "_accelerator_emptyCache": do_nothing,
            "_accelerator_emptyHostCache": do_nothing,
        },
    )
    answer(patches, torch.backends.cuda, {"is_built": lambda: True})
    # Recurrent layers would otherwise lay their weights out for cuDNN.
    patches.wrap(torch.backends.cudnn, "is_acceptable", lambda _original, tensor: False)
    marks = ("range_push", "range_pop", "range_start", "range_end", "mark")
    answer(patches, torch.cuda.nvtx, dict.fromkeys(marks, do_nothing))
    answer(patches, torch.cuda.profiler, {"start": do_nothing, "stop": do_nothing})
    torch.get_device_module.cache_clear()
    patches.callback(torch.get_device_module.cache_clear)
