"""The long-lived parts of a run. Observers keep these records current; rules only read them."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from stepdoctor.facts.source import Place, Stack, innermost, returned_through

if TYPE_CHECKING:
    from stepdoctor.facts.values import Value


@dataclass(eq=False, slots=True)
class Layer:
    """One `nn.Module`."""

    kind: str
    born: Stack = ()
    serial: int = 0
    """Orders the births of layers and optimizers."""
    is_builtin: bool = False
    """One of the classes in `torch.nn`."""
    born_in: "Layer | None" = None
    """The module whose `forward` was running when this one was built."""
    copied: bool = False
    """Made by `deepcopy` or unpickling."""
    loaded: bool = False
    """Given weights by `load_state_dict`."""
    parent: "Layer | None" = None
    attribute: str = ""
    container: str = ""
    """`list`, `dict` or the like, when the parent holds it in one and so does not register it."""
    training: bool = True

    @property
    def place(self) -> Place | None:
        return innermost(self.born)

    @property
    def ancestry(self) -> list["Layer"]:
        """This layer, its parent, and so on up."""
        chain = [self]
        while (parent := chain[-1].parent) and parent not in chain:
            chain.append(parent)
        return chain

    @property
    def name(self) -> str:
        """As the user would write it: `model.blocks.0.norm`."""
        *below, root = self.ancestry
        path = "".join(_joint(layer.attribute) for layer in reversed(below))
        return (root.kind if root.born_in else _given_name(root.born, root.kind)) + path


@dataclass(eq=False, slots=True, weakref_slot=True)
class Weight:
    """A parameter, or any other leaf tensor that asks for a gradient, and how it has fared."""

    shape: tuple[int, ...]
    dtype: str
    is_parameter: bool
    born: Stack
    layer: Layer | None = None
    attribute: str = ""
    container: str = ""
    trainable: bool = True
    optimized: bool = False
    """Some optimizer has held it."""
    frozen_at: Place | None = None
    cast_at: Place | None = None
    written: "Value | None" = None
    """The last write that the trace saw, such as an initialiser's."""

    steps_measured: int = 0
    steps_with_gradient: int = 0
    steps_with_signal: int = 0
    """Measured steps in which its gradient was not zero."""
    silent_since: int | None = None
    """The first step of the present run of missing or zero gradients."""
    gradient: float | None = None
    """Its gradient's norm when last measured."""
    killer: "Value | None" = None
    """The call that last turned a real gradient, on its way here, into zeros."""
    loss_when_killed: float | None = None
    largest_gradient: float = 0.0
    moved: bool = False
    stuck_share: float = 0.0
    """Of the sampled elements that have had a gradient, the share that never changed."""
    magnitude: float = 0.0
    rows_alike: bool = False

    @property
    def place(self) -> Place | None:
        return innermost(self.born) or (self.layer.place if self.layer else None)

    @property
    def name(self) -> str:
        if self.layer:
            return self.layer.name + _joint(self.attribute)
        return _given_name(self.born, f"a tensor of shape {self.shape}")


@dataclass(eq=False, slots=True)
class Optimizer:
    kind: str
    born: Stack = ()
    serial: int = 0
    weights: list[Weight] = field(default_factory=list)
    steps: int = 0
    options: dict[str, float] = field(default_factory=dict)
    """The first group's numeric settings, such as `eps`."""
    scheduler: str = ""
    first_stepped: Place | None = None
    scheduler_born: Stack = ()

    @property
    def place(self) -> Place | None:
        return innermost(self.born) or self.first_stepped

    @property
    def name(self) -> str:
        return (self.born[0].target() if self.born else "") or "optimizer"


@dataclass(eq=False, slots=True)
class Loader:
    """One `DataLoader`."""

    born: Stack
    batch_size: int | None
    shuffled: bool
    workers: int
    sampler: str
    epochs: int = 0

    @property
    def place(self) -> Place | None:
        return innermost(self.born)


def _joint(attribute: str) -> str:
    return f"[{attribute}]" if attribute.isdigit() else f".{attribute}"


def _given_name(born: Stack, otherwise: str) -> str:
    return next((name for place in returned_through(born) if (name := place.target())), otherwise)
