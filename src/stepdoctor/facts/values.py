"""One tensor as one call left it, linked to the tensors that it was made from."""

import math
from dataclasses import dataclass, field
from typing import Any

from stepdoctor.facts.parts import Layer, Loader, Weight
from stepdoctor.facts.source import Place, Stack, innermost


@dataclass(eq=False, slots=True, repr=False)
class Value:
    op: str
    """The call's name without underscores around it: `relu`, `getitem`, `cross_entropy`.

    A tensor whose making was not seen is a `weight`, an `alias` of other memory, or `unknown`.
    """
    stack: Stack = ()
    step: int = 0
    serial: int = 0
    inputs: tuple["Value", ...] = ()
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    """With `args`, the call's arguments, each tensor replaced by its `Value`."""
    output: int = 0
    """Which of the call's results this is."""
    in_place: bool = False
    grad_enabled: bool = True
    callers: tuple[tuple[Layer, bool], ...] = ()
    """The modules that were running, innermost first, and whether each was in training mode."""
    by_library: bool = False
    """A library other than torch made the call."""
    function: str = ""
    """`checkpoint` or `custom`, inside the forward of an `autograd.Function`."""

    shape: tuple[int, ...] = ()
    dtype: str = ""
    device: str = ""
    tracked: bool = False
    """It requires a gradient."""
    low: float | None = None
    high: float | None = None
    """With `low`, its range: None when not measured, NaN when it holds a NaN."""
    measures: dict[str, Any] = field(default_factory=dict)
    """What `observe/measures.py` takes of it for particular calls."""

    weight: Weight | None = None
    loader: Loader | None = None
    """The loader that delivered it as a batch."""
    likely_from: "Value | None" = None
    """For a tensor made of Python or NumPy numbers: the last value to leave the graph so."""
    follows_graph: bool = False
    """Something that it was computed from was tracked."""
    backpropagated: bool = False
    generation: int = 0
    """How many traced steps its ancestry spans; limited, so that memory stays bounded."""

    @property
    def place(self) -> Place | None:
        return innermost(self.stack)

    @property
    def layer(self) -> Layer | None:
        return self.callers[0][0] if self.callers else None

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def has_nan(self) -> bool:
        return self.high is not None and math.isnan(self.high)

    @property
    def is_bad(self) -> bool:
        """It is known to hold a NaN or an infinity."""
        return any(end is not None and not math.isfinite(end) for end in (self.low, self.high))

    @property
    def is_zero(self) -> bool:
        return self.low == 0 and self.high == 0

    @property
    def is_cut(self) -> bool:
        """The graph reaches this call's input, and not its result."""
        restarts = self.weight is not None and all(s.weight is not self.weight for s in self.inputs)
        return (restarts or not self.tracked) and any(source.tracked for source in self.inputs)

    def arg(self, position: int, name: str = "", default: Any = None) -> Any:
        """One argument of the call, however it was passed. A method's tensor is position 0."""
        if position < len(self.args):
            return self.args[position]
        return self.kwargs.get(name, default)

    def operand(self, position: int, name: str = "") -> "Value | None":
        """One argument of the call, if it is a tensor."""
        argument = self.arg(position, name)
        return argument if isinstance(argument, Value) else None

    def __repr__(self) -> str:
        return f"<{self.op} {self.shape} line {self.place.line if self.place else '?'}>"
