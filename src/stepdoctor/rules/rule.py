"""What every rule is made of."""

import inspect
import sys
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from stepdoctor.facts import Influence, Place, TraceAhead
from stepdoctor.findings import Severity

EXAMPLE_SETUP = """\
import copy
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
x, y = torch.randn(32, 8), torch.randint(4, (32,))
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

def update(loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
"""What the example in a rule's docstring may take for granted."""

EXAMPLE_KEY = (
    "`-` marks the broken lines and `+` the repair. `model` is a small classifier, `x` and `y`"
    " are a batch, and `update(loss)` calls `zero_grad`, `backward` and `step`."
)


@dataclass
class Diagnosis:
    """A finding, as a rule words it."""

    severity: Severity
    place: Place | None
    message: str
    label: str
    evidence: Sequence[str]
    fix: str
    related: Sequence[tuple[Place | None, str]] = ()
    step: int | None = None
    """When it began, if not in the current step."""
    count: int = 1


Says = Generator[Diagnosis | TraceAhead | Influence, Any, None]


class Rule:
    """Its name is its file's, its family its folder's, and its documentation its docstring.

    It hears of a topic by having a method `on_<topic>`; docs/adding-a-rule.md lists the topics.
    """

    name: ClassVar[str]
    family: ClassVar[str]
    summary: ClassVar[str]
    doc: ClassVar[str]
    explains: ClassVar[tuple[str, ...]] = ()
    """Rules whose findings are consequences of this one's, and so are not told beside it."""

    def __init_subclass__(cls) -> None:
        family, file = ["", *cls.__module__.split(".")][-2:]
        cls.family, cls.name = family, file.replace("_", "-")
        cls.doc = inspect.cleandoc(sys.modules[cls.__module__].__doc__ or "")
        cls.doc = cls.doc.replace("## Example\n", f"## Example\n\n{EXAMPLE_KEY}\n")
        cls.summary = cls.doc.partition("\n")[0]

    @classmethod
    def topics(cls) -> list[str]:
        return [name.removeprefix("on_") for name in dir(cls) if name.startswith("on_")]
