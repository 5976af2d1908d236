"""Records the live tensor bytes after each allocation of a step."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stepdoctor.patching import Patches
from stepdoctor.patching.tensor_bytes import Ledger, active_ledger

Moment = tuple[str, str, int, int]
"""The step's phase, an operator, which of its outputs in that phase, and a device's position."""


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


class Meter:
    """Counts exact bytes, since an allocator's rounding would swamp a tiny probe's."""

    def __init__(self, devices: Sequence[torch.device], limits: Sequence[int]) -> None:
        self.ledger = Ledger(limits)
        self.phase = ""
        self._devices = list(devices)

    @contextmanager
    def tracing(self, rows: int) -> Iterator[Trace]:
        """Raises OutOfMemoryError past a limit."""
        trace, calls = Trace(rows, {}), Counter[tuple[str, str]]()

        def count(storage: Any, device: torch.device, operator: str) -> None:
            if device not in self._devices:
                return
            place = self._devices.index(device)
            if not self.ledger.add(storage, place, operator, ()):
                raise torch.OutOfMemoryError(f"{operator} would pass the budget.")
            calls[self.phase, operator] += 1
            moment = (self.phase, operator, calls[self.phase, operator], place)
            trace.levels[moment] = self.ledger.devices[place].live

        virtual = active_ledger()

        def add(original: Any, storage: Any, device: int, operator: str, *more: Any) -> bool:
            is_new = virtual is not None and storage._cdata not in virtual.live
            fits = bool(original(storage, device, operator, *more))
            if fits and is_new:
                count(storage, torch.device("cuda", device), operator)
            return fits

        with Patches() as patches:
            # A virtual GPU counts a card's kernels, of which a mode would see the CPU's steps.
            if virtual is not None and self._devices[0].type == "cuda":
                patches.wrap(virtual, "add", add)
            else:
                patches.enter_context(_NewStorages(count))
            yield trace


class _NewStorages(TorchDispatchMode):
    def __init__(self, report: Callable[[Any, torch.device, str], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._report = report

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        with torch._C.DisableTorchFunction():
            result = func(*args, **(kwargs or {}))
            # `lift_fresh` announces a tensor that `torch.tensor` has just filled.
            given = () if name == "lift_fresh" else storages((args, kwargs))
            old = {storage._cdata for _, storage in given}
            for tensor, storage in storages(result):
                if storage._cdata not in old:
                    self._report(storage, tensor.device, name)
        return result
