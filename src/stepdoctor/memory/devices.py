"""What a device says about its memory."""

import gc
import traceback
from collections.abc import Iterable

import torch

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
    """Free the tensors that a failed attempt's frames hold, and keep the traceback's text."""
    seen = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen and is_out_of_memory(link):
        seen.add(id(link))
        traceback.clear_frames(link.__traceback__)
        link = link.__context__
    # The young generations hold a failed attempt's cycles; a full collection takes far longer.
    gc.collect(1)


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
