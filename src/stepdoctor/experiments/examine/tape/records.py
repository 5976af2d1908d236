"""What a tape holds: the calls of each step, with the data that they took."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

from stepdoctor.facts import Location, ModuleInfo, OptimizerInfo, ParameterInfo, Stack, ops


@dataclass(eq=False, slots=True)
class Site:
    """What is the same for one call in every step."""

    op: str
    stack: Stack = ()
    module: ModuleInfo | None = None
    """The innermost that was running."""
    by_library: bool = False

    @property
    def layer(self) -> ModuleInfo | None:
        """The one of torch's own layers that made this call."""
        module = self.module
        return module if module and module.is_builtin and module.created_at else None

    @property
    def chosen_at(self) -> Stack:
        """The user's calls that asked for it: for a layer, those that built the layer."""
        return self.layer.created_at if self.layer else self.stack

    @property
    def location(self) -> Location | None:
        return next(iter(self.chosen_at), None)

    @property
    def is_users(self) -> bool:
        """The user wrote it, as a call or as a layer."""
        at = self.location
        return at is not None and (
            self.layer.kind in at.code if self.layer else not self.by_library
        )


@dataclass(eq=False, slots=True)
class Weight:
    """A parameter."""

    info: ParameterInfo
    live: Callable[[], Tensor | None]
    start: Tensor | None = None
    """Its numbers before training: a copy on the host, or if it is frozen, the tensor itself."""
    device: torch.device | None = None
    is_trainable: bool = True
    written_at: Location | None = None
    """Where the user initialised it."""


@dataclass(eq=False, slots=True)
class Data:
    """A tensor that depends on no parameter."""

    tensor: Tensor
    device: torch.device
    source: "Result | None" = None
    """The call that made it, for a trial that prepares it in another way."""
    is_noise: bool = False


@dataclass(eq=False, slots=True)
class Call:
    """One call of torch. Each tensor among its arguments is a `Weight`, `Data` or `Result`."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    operands: list["Operand"]
    site: Site
    serial: int
    updates: int
    """How often the weights had changed by then."""
    in_place: bool = False
    has_grad: bool = True
    has_weights: bool = True
    has_data: bool = False
    depth: int = 0
    """Of a call on data alone: the length of the longest chain of calls that ends in it."""
    part: str = ""
    """`grad` or `data`, if its result shares its memory with that part of a parameter."""
    autocast: tuple[str, torch.dtype] | None = None
    random_state: tuple[torch.device, Tensor] | None = None
    shape: tuple[int, ...] = ()

    @property
    def op(self) -> str:
        return self.site.op

    @property
    def sources(self) -> Iterator["Call"]:
        return (each.call for each in self.operands if type(each) is Result)

    def keys(self) -> dict[str, int | str]:
        """For each named argument, its position or its keyword."""
        names = list(parameters_of(self.function))[: len(self.args)]
        positions = tuple(range(len(self.args)))
        known: Any = ops.bind(self.op, positions, {key: key for key in self.kwargs})
        return dict(zip(names, positions, strict=False)) | dict(known)

    @property
    def dropout_key(self) -> int | str | None:
        """Which argument is its rate of dropout, if it has one."""
        own = "dropout" if self.op in ops.RECURRENT else "dropout_p"
        return self.random_state and self.keys().get("p" if self.op in ops.DROPOUTS else own)

    def at(self, key: int | str) -> Any:
        return self.args[key] if isinstance(key, int) else self.kwargs[key]

    def arg(self, name: str) -> Any:
        key = self.keys().get(name)
        return None if key is None else self.at(key)


@dataclass(eq=False, slots=True)
class Result:
    """A tensor that a call returned."""

    call: Call
    index: int | None = None


Operand = Weight | Data | Result


@dataclass(eq=False, slots=True)
class Pass:
    """The calls that led to a loss, and its backward call."""

    calls: list[Call]
    root: Result
    loss: float
    site: Site


@dataclass(eq=False, slots=True)
class Write:
    """The calls by which the script itself changed a parameter or a gradient."""

    calls: list[Call]


@dataclass(eq=False, slots=True)
class Clip:
    """A call of `clip_grad_norm_` or `clip_grad_value_`."""

    function: Callable[..., Any]
    weights: list[Weight]
    limit: float
    options: tuple[tuple[Any, ...], dict[str, Any]]
    stack: Stack


@dataclass(eq=False, slots=True)
class Update:
    """An optimizer. The same record stands in each step in which it made an update."""

    optimizer: torch.optim.Optimizer
    info: OptimizerInfo
    groups: list[list[Weight]]
    state: dict[Weight, Any]
    """Before its first update."""
    options: list[list[dict[str, Any]]] = field(default_factory=list)
    """Those of each group in each update, so that the schedule is among them."""


Action = Pass | Write | Clip | Update | Weight
"""A `Weight` stands for the clearing of its gradient."""


@dataclass
class Tape:
    """The first steps of a run."""

    steps: list[list[Action]] = field(default_factory=list)
    """Each begins with a pass."""
    length: int = 0
    """The steps that the run made, those that there was no room for included."""
    weights: list[Weight] = field(default_factory=list)
    updates: list[Update] = field(default_factory=list)
    is_scaled: bool = False
    """A `GradScaler` skips each update whose gradients are not finite."""
    problem: str = ""
    """Why a replay would not be true to the script."""

    def free_originals(self) -> None:
        """Make room for a trial, which then needs no more memory than the script did."""
        for update in self.updates:
            update.optimizer.state.clear()
        for weight in self.weights:
            if weight.is_trainable and (live := weight.live()) is not None and live.is_leaf:
                live.grad, live.data = None, live.new_empty(0)

    def passes(self, steps: int | None = None) -> list[Pass]:
        return [each for step in self.steps[:steps] for each in step if type(each) is Pass]


@cache
def parameters_of(function: Any) -> dict[str, inspect.Parameter]:
    """Empty for a built-in function."""
    is_python = inspect.isfunction(function) and inspect.isfunction(inspect.unwrap(function))
    return dict(inspect.signature(function).parameters) if is_python else {}


def mapped(value: Any, convert: Callable[[Any], Any]) -> Any:
    """A call's arguments, with `convert` applied to everything that is no list or tuple."""
    if type(value) in (list, tuple):
        return type(value)([mapped(each, convert) for each in value])
    return convert(value)


def calls_behind(last: Iterable[Call], sources: Callable[[Call], Iterable[Call]]) -> list[Call]:
    """These calls and all that they depend on, in the order in which they were made."""
    found = list(dict.fromkeys(last))
    seen = set(found)
    for call in found:
        for source in sources(call):
            if source not in seen:
                seen.add(source)
                found.append(source)
    return sorted(found, key=lambda call: call.serial)


def preparation_of(calls: Iterable[Call]) -> list[Call]:
    """The calls that made the data which these take."""

    def makers(call: Call) -> list[Call]:
        return [each.source.call for each in call.operands if type(each) is Data and each.source]

    return calls_behind((maker for call in calls for maker in makers(call)), makers)
