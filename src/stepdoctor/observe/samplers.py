"""Listens to samplers that shuffle by an epoch number."""

import copy
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, dataloader

from stepdoctor.facts import Batch
from stepdoctor.facts.ranks import Epoch
from stepdoctor.facts.replicas import Sampler
from stepdoctor.observe.scene import Scene
from stepdoctor.observe.weak import WeakTable

_PART = "samplers"
_FIRST_INDICES = 64


class Samplers:
    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._records: WeakTable[Sampler] = WeakTable()
        self.latest: Sampler | None = None
        self._beginning: tuple[Sampler, object] | None = None
        """The sampler and epoch of the pass whose first batch is being fetched."""
        self._hears_batches = False
        scene.listen(_PART, DistributedSampler, "__init__", after=self._built)
        scene.listen(_PART, DistributedSampler, "set_epoch", self._setting_epoch)
        scene.listen(_PART, DistributedSampler, "__iter__", after=self._shuffled)
        scene.listen(_PART, DataLoader, "__iter__", after=self._started)

    def _record(self, sampler: object) -> Sampler:
        known = self._records.get(sampler)
        return known or self._records.set(sampler, Sampler(type(sampler).__name__))

    def _built(self, args: Any, kwargs: Any, result: None) -> None:
        self.latest = self._record(args[0])
        born = self._scene.places.here()
        # A subclass's own `__init__` is not where the user asked for it.
        self.latest.born = born[1:] if born and "super(" in born[0].text else born

    def _setting_epoch(self, args: Any, kwargs: Any) -> None:
        self._record(args[0]).set_at = self._scene.places.here()

    def _shuffled(self, args: Any, kwargs: Any, indices: Any) -> None:
        is_final = type(args[0]).__iter__ is DistributedSampler.__iter__
        if is_final and type(indices) is type(iter([])):
            self._record(args[0]).order = tuple(islice(copy.copy(indices), _FIRST_INDICES))

    def _started(self, args: Any, kwargs: Any, iterator: Any) -> None:
        # Only runs that have such a sampler pay for a listener on every batch.
        if not self._hears_batches and _shuffler_in(args[0]._index_sampler) is not None:
            self._hears_batches = True
            self._scene.listen(_PART, dataloader._BaseDataLoaderIter, "__next__", self._fetching)
            self._scene.overhearers.setdefault("batch", []).append(self._delivered)

    def _fetching(self, args: Any, kwargs: Any) -> None:
        self._beginning = None
        if not args[0]._num_yielded:
            sampler = _shuffler_in(args[0]._index_sampler)
            if sampler is not None:
                self._beginning = self._record(sampler), sampler.epoch

    def _delivered(self, batch: Batch) -> None:
        if self._beginning and batch.index == 0:
            epoch = Epoch(batch.step, batch.stack, batch.loader, *self._beginning, batch.digest)
            self._scene.emit("epoch", epoch)


def _shuffler_in(sampler: Any) -> Any:
    """The sampler that shuffles by its epoch, under any batch samplers."""
    for _ in range(4):
        state = getattr(sampler, "__dict__", {})
        if state.get("shuffle") and type(state.get("epoch")) is int:
            return sampler if hasattr(type(sampler), "set_epoch") else None
        sampler = state.get("sampler", state.get("batch_sampler"))
    return None
