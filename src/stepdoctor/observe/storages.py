"""Where a tensor's memory is, on a real card or a virtual one. Reads none of its numbers."""

from collections.abc import Iterator

import torch
from torch import Tensor

from stepdoctor.observe.graph import Node, is_python, saved
from stepdoctor.patching.tensor_bytes import active_ledger


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """None for sparse, lazy and wrapped tensors, which have none of their own."""
    with torch._C.DisableTorchFunction():
        is_plain = torch._C._has_storage(tensor) and not tensor._python_dispatch  # type: ignore[attr-defined]
        return torch._C.TensorBase.untyped_storage(tensor) if is_plain else None


def storage_id(tensor: Tensor) -> int | None:
    storage = storage_of(tensor)
    return None if storage is None else storage._cdata


def device_of(tensor: Tensor) -> str:
    """As the script sees it, even where the virtual GPU's mode is off."""
    ledger = active_ledger()
    index = ledger.device_of.get(storage_id(tensor) or 0) if ledger else None
    with torch._C.DisableTorchFunction():
        return str(tensor.device) if index is None else f"cuda:{index}"


def saved_by(node: Node) -> Iterator[Tensor]:
    """What an autograd node keeps for backward, a custom `Function`'s included."""
    yield from saved(node).values()
    if is_python(node):
        try:
            kept = node._raw_saved_tensors
        except RuntimeError:  # Backward has freed them.
            return
        yield from (raw.data for raw in kept if raw.unpack_hook is None and raw.data is not None)
