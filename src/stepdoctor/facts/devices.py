"""Which device each thing was on at a crash, and what held a device's memory."""

from dataclasses import dataclass, field
from typing import Literal

from stepdoctor.facts.parts import Layer, Optimizer
from stepdoctor.facts.source import Place
from stepdoctor.facts.values import Value


@dataclass(frozen=True, slots=True)
class Variable:
    """A name that was bound to a tensor, or to a collection of tensors."""

    device: str
    shape: tuple[int, ...]
    tracked: bool
    is_collection: bool
    is_operand: bool
    """It shares its memory with a tensor that the failing call was given."""
    value: Value | None


@dataclass(frozen=True, slots=True)
class Scope:
    """One of the user's calls that the exception passed through."""

    place: Place
    variables: dict[str, Variable]


@dataclass(frozen=True, slots=True)
class Attribute:
    """A module's tensor that is neither parameter nor buffer, so that `to` passes it by."""

    layer: Layer
    name: str
    variable: Variable


@dataclass(frozen=True, slots=True)
class Move:
    """A call of a module's `to`, `cuda` or `cpu` that changed its device."""

    place: Place | None
    device: str
    order: int


@dataclass(frozen=True, slots=True)
class StrayState:
    """An optimizer's state on another device than its parameter."""

    optimizer: Optimizer
    key: str
    device: str
    parameter_device: str
    loaded: Move | None
    """The last `load_state_dict`."""
    moved: Move | None
    """The last move of the parameter's module."""


@dataclass(frozen=True, slots=True)
class Portion:
    """The live bytes that one line allocated."""

    place: Place | None
    nbytes: int
    label: str


@dataclass(slots=True)
class Holder:
    """A variable or attribute, and the device memory that it keeps alive beside the model's."""

    name: str
    """The last name on the way to it: `outputs` for `meter.outputs`."""
    kind: Literal["tensor", "collection", "traceback"]
    scope: Place | None
    """The call in whose variables it was found."""
    in_forward: bool
    """It is a local variable of a forward pass that is still running."""
    items: int = 0
    own_bytes: int = 0
    visible_bytes: int = 0
    """What its tensors' shapes account for: less than `own_bytes` if they are views."""
    graph_bytes: int = 0
    old_graph_bytes: int = 0
    """The part of `graph_bytes` that has outlived two backward calls."""
    shape: tuple[int, ...] = ()
    """Of its largest tensor."""
    made_at: Place | None = None
    owner: Place | None = None
    """A place in the class whose attribute it is."""

    @property
    def nbytes(self) -> int:
        return self.own_bytes + self.graph_bytes


@dataclass(slots=True)
class Shortage:
    """What a device held when it ran out of memory. Holders may share bytes."""

    device: str
    asked: int
    used: int
    capacity: int
    phase: Literal["move", "forward", "backward", "update"]
    parameters: int = 0
    trainable: int = 0
    gradients: int = 0
    optimizer_state: int = 0
    graphs: int = 0
    unreachable: int = 0
    """Bytes that no variable led to: temporaries, which the exception may have freed since."""
    holders: list[Holder] = field(default_factory=list)
    portions: list[Portion] = field(default_factory=list)
    """Largest first."""
    model: Layer | None = None
    is_training: bool = True
    forward_at: Place | None = None
    """The user's call of the outermost module that was running."""
    rows: int | None = None
    """The length of that call's first tensor."""
    optimizer: Optimizer | None = None

    @property
    def model_bytes(self) -> int:
        return self.parameters + self.gradients + self.optimizer_state


@dataclass(slots=True)
class DeviceState:
    """At a crash."""

    command: str = ""
    """The script and its arguments, quoted for a shell."""
    scopes: list[Scope] = field(default_factory=list)
    """Innermost first."""
    operands: list[Value] = field(default_factory=list)
    """The failing call's tensors. One whose making was not traced is `unknown`."""
    attributes: list[Attribute] = field(default_factory=list)
    moves: dict[Layer, Move] = field(default_factory=dict)
    stray_state: StrayState | None = None
    shortage: Shortage | None = None
