"""The copies between devices that `DataParallel` is built on, and optimizers' sorting by device."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import comm

from stepdoctor.gpu.machine import HOST, Machine
from stepdoctor.gpu.stand_ins import answer
from stepdoctor.patching import Patches


def _broadcast(tensor: Tensor, devices: Sequence[Any]) -> list[Tensor]:
    return [tensor.to(device) for device in devices]


def _broadcast_coalesced(
    tensors: Sequence[Tensor], devices: Sequence[Any], buffer_size: int = 0
) -> list[list[Tensor]]:
    return [[tensor.to(device) for tensor in tensors] for device in devices]


def _scatter(
    tensor: Tensor,
    devices: Sequence[Any],
    chunk_sizes: Sequence[int] | None = None,
    dim: int = 0,
    streams: Any = None,
) -> tuple[Tensor, ...]:
    if chunk_sizes is None:
        chunks = tensor.chunk(len(devices), dim)
    else:
        chunks = tensor.split_with_sizes(list(chunk_sizes), dim)
    return tuple(chunk.to(device) for chunk, device in zip(chunks, devices, strict=False))


def _gather(tensors: Sequence[Tensor], dim: int = 0, destination: Any = None) -> Tensor:
    expected = list(tensors[0].shape)
    for index, tensor in enumerate(tensors):
        if not tensor.is_cuda:
            raise RuntimeError(
                f"Expected all input tensors to be CUDA tensors, but tensor at index {index} has "
                f"device '{tensor.device}'"
            )
        if tensor.dim() == len(expected):
            expected[dim] = tensor.shape[dim]
        if list(tensor.shape) != expected:
            raise RuntimeError(
                f"Input tensor at index {index} has invalid shape {list(tensor.shape)}, "
                f"but expected {expected}"
            )
    device = {None: "cuda", -1: "cpu"}.get(destination, destination)
    return torch.cat([tensor.to(device) for tensor in tensors], dim)


def _reduce_add(inputs: Sequence[Tensor], destination: Any = None) -> Tensor:
    first, *others = (each.to("cuda" if destination is None else destination) for each in inputs)
    return sum(others, first)


def _reduce_add_coalesced(
    inputs: Sequence[Sequence[Tensor]], destination: Any = None, buffer_size: int = 0
) -> tuple[Tensor, ...]:
    return tuple(_reduce_add(copies, destination) for copies in zip(*inputs, strict=True))


def _check_rows(machine: Machine, lists: Any) -> None:
    """The check that stops an optimizer whose state was left on the host."""
    for first, *others in zip(*filter(None, lists), strict=False):
        allowed = machine.device_of(first)
        for other in others:
            if other is not None and machine.device_of(other) != allowed:
                is_step = machine.device_of(other) == HOST and other.numel() == 1
                if not is_step:
                    raise RuntimeError(
                        "Tensors of the same index must be on the same device and the same dtype "
                        "except `step` tensors that can be CPU and float32/64 notwithstanding"
                    )


def install(machine: Machine, patches: Patches) -> None:
    def start(original: Any, thread: threading.Thread) -> None:
        home = getattr(getattr(thread, "_target", None), "__module__", None)
        original(thread)
        # Replicas share one generator: run at once, they would draw in another order each time.
        if home == "torch.nn.parallel.parallel_apply":
            thread.join()

    def group_by_device(original: Any, lists: Any, with_indices: bool = False) -> Any:
        rows: dict[int, list[int]] = {}
        for row, tensor in enumerate(lists[0] if lists else ()):
            rows.setdefault(HOST if tensor is None else machine.device_of(tensor), []).append(row)
        if rows.keys() <= {HOST}:
            return original(lists, with_indices)
        _check_rows(machine, lists)
        groups = {}
        for device, chosen in rows.items():
            columns = [[column[row] for row in chosen] if column else [] for column in lists]
            for (real, dtype), (tensors, indices) in original(columns, with_indices).items():
                key = real if device == HOST else machine.torch_devices[device]
                groups[key, dtype] = tensors, [chosen[index] for index in indices]
        return groups

    answer(
        patches,
        comm,
        {
            "broadcast": _broadcast,
            "broadcast_coalesced": _broadcast_coalesced,
            "scatter": _scatter,
            "gather": _gather,
            "reduce_add": _reduce_add,
            "reduce_add_coalesced": _reduce_add_coalesced,
        },
    )
    patches.wrap(threading.Thread, "start", start)
    patches.wrap(torch._C, "_group_tensors_by_device_and_dtype", group_by_device)
