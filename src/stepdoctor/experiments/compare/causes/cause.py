"""The cause of a difference, and what all searches for one work on."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from stepdoctor.experiments.compare.alignment import ROUNDING
from stepdoctor.experiments.compare.records import Line, Operation, Stack
from stepdoctor.experiments.compare.runs import Run
from stepdoctor.facts import Location

GENERATOR_NAMES = {
    "<torch>": "torch's global generator",
    "<numpy>": "NumPy's global generator",
    "<random>": "the global generator of `random`",
}
SEEDING = re.compile(r"seed\w*\(|set_?(rng_)?state\w*\(")
"""A statement that sets a generator, whatever state it had."""
_COARSE = {"bfloat16": 3e-2, "float16": 4e-3}
"""What rounding is in these types: four times the spacing of their numbers."""


@dataclass
class Cause:
    """Why the runs differ, as the finding words it."""

    rule: str
    location: Location | None
    message: str
    label: str
    fix: str
    evidence: list[str] = field(default_factory=list)
    related: Sequence[tuple[Location | None, str]] = ()
    step: int | None = None
    """If not the one whose mark differed."""
    pin: str = ""
    """The source of chance that would make the runs agree, if this is the cause."""


@dataclass
class Pair:
    """Two runs that were recorded in detail around `step`, which is a step of `b`."""

    a: Run
    b: Run
    offset: int
    step: int

    @cached_property
    def tolerance(self) -> float:
        """A lower precision is rounding only where both runs compute in it."""
        return min(_tolerance(self.a), _tolerance(self.b))

    @cached_property
    def _own_texts(self) -> set[str]:
        return self.b.texts - self.a.texts

    def own_frame(self, stack: Stack) -> Location | None:
        """The innermost of these calls in `b` whose statement `a` never ran."""
        own = (site for site in stack if self.b.text(site) in self._own_texts)
        return next(map(self.b.location, own), None)

    def place(self, stack: Stack) -> Location | None:
        return self.own_frame(stack) or self.b.at(stack)

    def place_in_a(self, stack: Stack) -> Location | None:
        return Pair(self.b, self.a, 0, 0).place(stack)


def _tolerance(run: Run) -> float:
    kinds = {output.dtype for each in run.all(Operation) for output in each.outputs}
    return max(_COARSE.get(kind, ROUNDING) for kind in kinds | {""})


def covers(line: Line, stack: Stack) -> bool:
    """Whether the innermost call of the stack is part of this statement."""
    own = line.stack[0]
    return bool(stack) and stack[0].file == own.file and own.line <= stack[0].line <= own.end_line


def listed(names: Sequence[str], most: int = 3) -> str:
    quoted = [f"`{name}`" for name in names[:most]]
    if len(names) > most:
        quoted.append(f"{len(names) - most} more")
    return " and ".join(filter(None, [", ".join(quoted[:-1]), *quoted[-1:]]))
