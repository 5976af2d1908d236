"""What happens between ranks. A comparison arrives some steps after the `step` that it is about."""

from dataclasses import dataclass

from stepdoctor.facts.events import Backward, Event
from stepdoctor.facts.parts import Loader, Weight
from stepdoctor.facts.replicas import Sampler, Wrapper
from stepdoctor.facts.source import Stack


@dataclass(eq=False, slots=True)
class LocalUpdate(Event):
    """An update of a wrapper's weights, with gradients that the wrapper had not averaged."""

    wrapper: Wrapper
    backward: Backward
    unsynced_forward: Stack | None
    """The wrapper's latest call, if that was under `no_sync`."""
    updates: int
    """How many the wrapper's weights had had before."""
    collectives: int | None
    """How many the group has run so far, where torch tells."""


@dataclass(eq=False, slots=True)
class WeightsCompared(Event):
    """A sample of a wrapper's weights, held against its peer's after as many updates."""

    wrapper: Wrapper
    updates: int
    gaps: dict[Weight, float]
    """The largest difference in each weight that has one."""
    latecomers: list[Weight]
    """Sampled weights that were added or unfrozen after the wrapper was built."""


@dataclass(eq=False, slots=True)
class DataCompared(Event):
    """What went into one of a wrapper's first updates, held against its peer's."""

    wrapper: Wrapper
    fingerprint: int
    """Tells this update's data from another's."""
    same_inputs: bool
    loss: float | None
    same_loss: bool
    same_batches: dict[Loader, bool]
    sampler: Sampler | None
    """The latest one that was built."""


@dataclass(eq=False, slots=True)
class Epoch(Event):
    """A loader has delivered the first batch of a pass over a `Sampler`."""

    loader: Loader
    sampler: Sampler
    number: object
    """The sampler's `epoch`."""
    digest: int | None
