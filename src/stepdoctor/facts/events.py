"""What happens in a run. A rule receives each event through the method named after it."""

from dataclasses import dataclass, field
from typing import Literal

from stepdoctor.facts.devices import DeviceState
from stepdoctor.facts.parts import Layer, Loader, Optimizer, Weight
from stepdoctor.facts.replicas import ReplicaState
from stepdoctor.facts.source import Place, Stack
from stepdoctor.facts.values import Value

Gradients = dict[Weight, float | None]
"""Each weight's gradient norm; None where it has no gradient."""


@dataclass(eq=False, slots=True)
class Event:
    step: int
    stack: Stack

    @property
    def place(self) -> Place | None:
        return self.stack[0] if self.stack else None


@dataclass(eq=False, slots=True)
class Backward(Event):
    """One backward call. Only `loss` is taken on every step, the rest in traced steps."""

    loss: float | None = None
    scaled: bool = False
    """A `GradScaler` scaled the loss; `loss` is the value before that."""
    in_closure: bool = False
    create_graph: bool = False
    in_anomaly_mode: bool = False
    root: Value | None = None
    """The tensor that backward was called on, in a traced step."""
    reached: list[Weight] | None = None
    before: Gradients = field(default_factory=dict)
    after: Gradients = field(default_factory=dict)
    weights_changed: bool = False
    """Since the last backward call that reached them."""


@dataclass(eq=False, slots=True)
class Step(Event):
    """One update, by any optimizer."""

    optimizer: Optimizer
    learning_rate: float | None
    gradients: Gradients | None = None
    """What the update used, on inspected steps."""
    left: Gradients | None = None
    """What remained after it."""
    is_first: bool = False
    """Of this optimizer's."""


@dataclass(eq=False, slots=True)
class ZeroGrad(Event):
    """A `zero_grad` call, on inspected steps."""

    weights: list[Weight]


@dataclass(eq=False, slots=True)
class Clip(Event):
    """A call that clips gradients, the first few times that its line runs."""

    limit: float
    weights: list[Weight]
    norm: float
    """Of all their gradients together, before the call."""
    fresh: bool
    """The gradients are not those that the last update has used already."""
    still_scaled: bool
    """A `GradScaler` has not yet unscaled them."""


@dataclass(eq=False, slots=True)
class ModeSwitch(Event):
    """A call of `train` or `eval`."""

    layer: Layer
    training: bool


@dataclass(eq=False, slots=True)
class Reseed(Event):
    generator: str
    """`torch`, `numpy` or `random`."""
    seed: int


@dataclass(eq=False, slots=True)
class Batch(Event):
    """One of the first batches of one of a loader's first epochs."""

    loader: Loader
    index: int
    digest: int | None


@dataclass(eq=False, slots=True)
class Trace:
    """All that happened in one traced step."""

    step: int
    whole: bool
    """Traced from its start, and within the budget of calls."""
    values: list[Value] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    random_states: dict[str, int] = field(default_factory=dict)
    """A digest of each global generator's state at the step's end."""

    @property
    def backwards(self) -> list[Backward]:
        return [event for event in self.events if isinstance(event, Backward)]


@dataclass(eq=False, slots=True)
class BadNumber(Event):
    """The first NaN or infinity."""

    phase: Literal["weights", "input", "forward", "backward", "update", "unknown"]
    op: str = ""
    value: Value | None = None
    """The same call as the trace saw it, in this step or an earlier one."""
    operands: list[Value] = field(default_factory=list)
    """The call's inputs in this step, where they could be measured."""
    result: str = "NaN"
    example: tuple[float, ...] = ()
    """Each operand's value at one of the elements that went bad."""
    hidden_by: Value | None = None
    """The selection that kept it out of the loss."""
    weights: list[Weight] = field(default_factory=list)
    """Those whose gradient or value it spoilt."""
    optimizer: Optimizer | None = None
    exact: bool = True
    """False when the call is the likeliest of several."""
    outcome: Literal["applied", "skipped", "stalled", "harmless", "ended"] = "applied"
    """It reached an update; was skipped; had many updates in a row skipped; left the gradients
    finite; or was the last thing that the script computed."""


@dataclass(eq=False, slots=True)
class Survivors:
    """Tensors of earlier traced steps that are still alive, with their graphs."""

    step: int
    values: list[Value]


@dataclass(eq=False, slots=True)
class Crash(Event):
    """An exception that ended the script, cell or test."""

    kind: str
    message: str
    in_torch: bool
    call: Value | None = None
    """The failing call. Its inputs have this step's shapes and ranges, and the ancestry that the
    trace learnt; an input that could not be found again has `measures["stale"]`."""
    usual: Value | None = None
    """The same call when it last succeeded in a traced step."""
    loader: Loader | None = None
    """The loader that delivered the latest batch."""
    blocked: Value | None = None
    """In backward: the forward call whose saved tensor was overwritten or freed."""
    write: Value | Step | None = None
    """What overwrote it."""
    previous_backward: Backward | None = None
    grad_disabled_at: Place | None = None
    """The call that left gradients switched off."""
    environment: dict[str, str] = field(default_factory=dict)
    devices: DeviceState | None = None
    replicas: ReplicaState | None = None


@dataclass(eq=False, slots=True)
class Review:
    """A moment to judge the run so far: now and then, and at its end."""

    step: int
    optimizers: list[Optimizer]
    final: bool
    finished: bool
    """The script ran to its end."""
    outsiders: dict[Weight, Backward]
    """Parameters that were in no optimizer when a traced backward call gave them a gradient."""
