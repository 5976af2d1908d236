"""What a device says about its memory."""

import gc
import traceback
from collections.abc import Iterable

import torch

from stepdoctor.patching.frames import unwatched

# Allocations outside torch's CUDA allocator fail with a plain RuntimeError.
_OTHER_WORDINGS = (
    "CUDA out of memory",
    "CUDA error: out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_ALLOC_FAILED",
    "MPS backend out of memory",
    "DefaultCPUAllocator: can't allocate memory",
    "DefaultCPUAllocator: not enough memory",
)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(words in str(error) for words in _OTHER_WORDINGS)
    )


def release(error: BaseException) -> None:
    """Let go of a failed attempt's tensors, even if someone keeps its exception."""
    traceback.clear_frames(error.__traceback__)


def reclaim(devices: Iterable[torch.device], thoroughly: bool = False) -> None:
    """Free what a failed attempt has left, once its exception is gone."""
    # A backward pass that fails on this thread leaves its other branches in the engine's queue,
    # with their saved tensors, until the next pass drains it.
    with unwatched(), torch._C._DisableTorchDispatch(), torch.enable_grad():
        torch.zeros((), device="cpu", requires_grad=True).backward()
    # Its cycles are young, and a full collection takes far longer.
    gc.collect(2 if thoroughly else 1)
    if any(device.type == "cuda" for device in devices):
        # cuBLAS and cuDNN allocate beside torch's cache.
        torch.cuda.empty_cache()


def accelerators(tensors: Iterable[torch.Tensor]) -> list[torch.device]:
    found = dict.fromkeys(tensor.device for tensor in tensors)
    return [device for device in found if device.type not in ("cpu", "meta")]


def free_bytes(device: torch.device) -> int | None:
    """How much more this process could allocate, where the device can tell."""
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    reachable = min(free + torch.cuda.memory_reserved(device), allowed)
    return reachable - torch.cuda.memory_allocated(device)
