"""Listens to data loaders and to the seeding of the global generators."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, dataloader, sampler

from stepdoctor.facts import Batch, Loader, Reseed, Value
from stepdoctor.observe import measures
from stepdoctor.observe.scene import Scene
from stepdoctor.observe.weak import WeakTable

_PART = "data"
_FIRST_BATCHES = 6
_FIRST_EPOCHS = 4
_SHUFFLERS = (sampler.RandomSampler, sampler.SubsetRandomSampler, sampler.WeightedRandomSampler)


class Data:
    def __init__(self, scene: Scene, on_batch: Callable[[Any], None] | None) -> None:
        self._scene = scene
        self._on_batch = on_batch
        self._loaders: WeakTable[Loader] = WeakTable()
        """By loader, and by each of its iterators."""
        self._batches_to_examine = 0
        self._last_started: Loader | None = None
        scene.listen(_PART, DataLoader, "__init__", after=self._built)
        scene.listen(_PART, DataLoader, "__iter__", after=self._started)
        scene.listen(
            _PART,
            dataloader._BaseDataLoaderIter,
            "__next__",
            after=self._delivered,
            only_if=lambda: scene.traced or self._batches_to_examine or on_batch,
        )
        # Not `torch.manual_seed` itself, which the compiler replaces when it is imported.
        self._listen_to_seed(torch.random, "_manual_seed_impl", "torch")
        self._listen_to_seed(random, "seed", "random")
        scene.patches.when_imported(
            "numpy.random", lambda m: self._listen_to_seed(m, "seed", "numpy")
        )

    @property
    def latest(self) -> Loader | None:
        """Of the loaders that are being iterated over, the last to have started."""
        running = [
            record for key, record in self._loaders.items() if not isinstance(key, DataLoader)
        ]
        return running[-1] if running else self._last_started

    def _listen_to_seed(self, module: Any, name: str, generator: str) -> None:
        self._scene.listen(_PART, module, name, partial(self._seeding, generator))
        # Scripts pass `numpy.random.seed` to workers, which pickles it by this name.
        wrapper = getattr(module, name)
        wrapper.__module__, wrapper.__qualname__ = module.__name__, name

    def _seeding(self, generator: str, args: Any, kwargs: Any) -> None:
        seed = next(iter((*args, *kwargs.values())), None)
        if isinstance(seed, int):
            reseed = Reseed(self._scene.step, self._scene.places.here(), generator, seed)
            self._scene.emit("reseed", reseed)

    def _built(self, args: Any, kwargs: Any, result: None) -> Loader:
        loader = args[0]
        order = getattr(loader.batch_sampler, "sampler", loader.sampler)
        record = Loader(
            born=self._scene.places.here(),
            batch_size=getattr(loader.batch_sampler, "batch_size", None),
            shuffled=isinstance(order, _SHUFFLERS) or getattr(order, "shuffle", None) is True,
            workers=loader.num_workers,
            sampler=type(order).__name__,
        )
        return self._loaders.set(loader, record)

    def _started(self, args: Any, kwargs: Any, iterator: Any) -> None:
        record = self._loaders.get(args[0]) or self._built(args, kwargs, None)
        record.epochs += 1
        self._last_started = record
        self._loaders.set(iterator, record)
        if record.epochs <= _FIRST_EPOCHS:
            self._batches_to_examine = 2 * _FIRST_BATCHES
        if record.epochs == 1:
            self._scene.notice(("loader", record.place))

    def _delivered(self, args: Any, kwargs: Any, batch: Any) -> None:
        scene, iterator = self._scene, args[0]
        record = self._loaders.get(iterator)
        self._batches_to_examine = max(0, self._batches_to_examine - 1)
        if record is None:
            return
        if self._on_batch:
            self._on_batch(batch)
        if scene.traced and scene.tracer.budget > 0:
            self._mark(batch, record)
        index = iterator._num_yielded - 1
        if index < _FIRST_BATCHES and record.epochs <= _FIRST_EPOCHS:
            digests = tuple(measures.digest(tensor) for tensor in measures.tensors_in(batch))
            digest = hash(digests) if digests and None not in digests else None
            scene.emit("batch", Batch(scene.step, scene.places.here(), record, index, digest))

    def _mark(self, batch: Any, record: Loader) -> None:
        recorder = self._scene.recorder
        for tensor in measures.tensors_in(batch):
            value = recorder.values.get(tensor)
            if value is None:  # It came from a worker.
                value = Value("batch", self._scene.places.here(), self._scene.step)
                recorder.values.set(tensor, recorder.describe(value, tensor))
            value.loader = record
