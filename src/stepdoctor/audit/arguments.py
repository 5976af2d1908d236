"""The tensors that a loss takes, and what one call on them gave."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from stepdoctor.audit.domains import Domain, Kind
from stepdoctor.audit.model_outputs import Site

_PREDICTION = re.compile(r"pred|logit|output|score|embed|feature|student|recon|estimate|hat", re.I)
_GIVEN = re.compile(
    r"target|label|true|truth|\bgt|\b[ty]\b|mask|weight|teacher|\bref|\bold|reward|\badv|return",
    re.I,
)


@dataclass(eq=False)
class Argument:
    """One tensor that the loss takes: from its arguments, from a model, or its own parameter."""

    name: str
    position: int
    """Among the flattened arguments."""
    given: Tensor
    is_trained: bool
    is_linked: bool = False
    """The loss differentiates through its graph, so no other tensor can stand in for it."""
    domain: Domain = field(default=Domain(Kind.FIXED))
    sites: Sequence[Site] = ()
    """Where a model returns it. The model's own numbers stay, unless a trial has others."""
    feeds_model: bool = False
    parameter: Tensor | None = None
    """If it is one. `given` is then a copy."""

    @property
    def example(self) -> Tensor:
        return self.given.detach()

    @property
    def is_prediction(self) -> bool:
        return bool(_PREDICTION.search(self.name)) and not self.is_target

    @property
    def is_target(self) -> bool:
        return bool(_GIVEN.search(self.name))


Inputs = Mapping[Argument, Tensor]
"""Tensors that take the place of some arguments' examples."""


@dataclass
class Result:
    """What one unwatched call of the loss gave."""

    loss: float = math.nan
    dtype: torch.dtype = torch.float32
    gradients: dict[Argument, Tensor] = field(default_factory=dict)
    max_abs_grad: float = 0.0
    """The largest entry of any gradient, the parameters' included."""
    has_gradient: bool = False
    error: Exception | None = None

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.max_abs_grad)


def listed(arguments: Iterable[Argument]) -> str:
    return " and ".join(f"`{argument.name}`" for argument in arguments)
