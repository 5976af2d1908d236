"""The replicas of a model in several processes."""

from dataclasses import dataclass, field

from stepdoctor.facts.parts import Layer, Weight
from stepdoctor.facts.source import Place, Stack, innermost


@dataclass(eq=False, slots=True)
class Wrapper:
    """One `DistributedDataParallel`, or the root of a model that FSDP2 shards."""

    born: Stack
    layer: Layer
    rank: int
    peer: int
    """The next rank of its group: the one that this rank is compared with."""
    size: int
    reduced: list[Weight] = field(default_factory=list)
    """The weights whose gradients DDP averages, in its reducer's order."""
    model_kind: str = ""
    classes: frozenset[str] = frozenset()
    """The names of the classes that the wrapped model is made of."""
    finds_unused: bool = False

    @property
    def place(self) -> Place | None:
        return innermost(self.born)

    def plainly(self, names: str) -> str:
        """Where a framework built the wrapper, the user knows only the model inside it."""
        return names.replace(f"{self.layer.kind}.module", self.model_kind)


@dataclass(eq=False, slots=True)
class Sampler:
    """A sampler that shuffles by an epoch number, as `DistributedSampler` does."""

    kind: str
    born: Stack = ()
    set_at: Stack | None = None
    """The latest call of `set_epoch`."""
    order: tuple[int, ...] = ()
    """The first indices of its latest pass, where they can be read."""

    @property
    def place(self) -> Place | None:
        return innermost(self.born)


@dataclass(eq=False, slots=True)
class ReplicaState:
    """At a crash: the gradients that a wrapper was still waiting for."""

    wrapper: Wrapper
    awaited: list[Weight]
    assigned_at: Place | None
    """Where an `__init__` stores the first of them: its making may have been in another process."""
