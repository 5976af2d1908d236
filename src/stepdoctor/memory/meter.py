"""Records the live tensor bytes after each operation of a step."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stepdoctor.patching.tensor_bytes import Ledger, active_ledger

Moment = tuple[str, str, int, int]
"""The step's phase, an operator, which of its calls in that phase, and a device's position."""


@dataclass
class Trace:
    rows: int
    levels: dict[Moment, int]

    def landmarks(self) -> dict[Hashable, int]:
        """Each operator's first, last and highest level: comparable when its calls are not."""
        found: dict[Hashable, int] = {}
        for (phase, operator, _, device), level in self.levels.items():
            found.setdefault(("first", phase, operator, device), level)
            found["last", phase, operator, device] = level
            highest = ("highest", phase, operator, device)
            found[highest] = max(found.get(highest, 0), level)
        return found


def storages(tree: Any) -> Iterator[tuple[Tensor, Any]]:
    for tensor in tree_leaves(tree):
        if isinstance(tensor, Tensor) and tensor.is_sparse:
            yield from storages([tensor._indices(), tensor._values()])
        elif isinstance(tensor, Tensor) and tensor.layout == torch.strided:
            yield tensor, tensor.untyped_storage()


class Meter(TorchDispatchMode):
    """Counts exact bytes, since an allocator's rounding would swamp a tiny probe's."""

    def __init__(self, devices: Sequence[torch.device], limits: Sequence[int]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ledger = Ledger(limits)
        self.phase = ""
        self.levels: dict[Moment, int] = {}
        self._devices = list(devices)
        self._calls: Counter[tuple[str, str]] = Counter()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def start(self) -> None:
        self.levels, self._calls = {}, Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        with torch._C.DisableTorchFunction():
            result = func(*args, **(kwargs or {}))
            # `lift_fresh` announces a tensor that `torch.tensor` has just filled.
            given = () if name == "lift_fresh" else storages((args, kwargs))
            old = {storage._cdata for _, storage in given}
            fresh = {s._cdata: (t, s) for t, s in storages(result) if s._cdata not in old}
            places = [(self._place(tensor, storage), storage) for tensor, storage in fresh.values()]
        for place, storage in places:
            if place is not None and not self.ledger.add(storage, place, name, ()):
                raise torch.OutOfMemoryError(f"{name} would pass the budget.")
        if used := {place for place, _ in places if place is not None}:
            self._calls[self.phase, name] += 1
            for place in used:
                moment = (self.phase, name, self._calls[self.phase, name], place)
                self.levels[moment] = self.ledger.devices[place].live
        return result

    def _place(self, tensor: Tensor, storage: Any) -> int | None:
        device = tensor.device
        # Down here, a virtual GPU's tensors show the host memory that they really have.
        if (virtual := active_ledger()) and (found := virtual.live.get(storage._cdata)):
            device = torch.device("cuda", found.device)
        return self._devices.index(device) if device in self._devices else None
