"""The records of a report. Their field names are the keys of the JSON format."""

from dataclasses import dataclass, field
from typing import Literal

FORMAT_VERSION = 1

Severity = Literal["error", "warning", "note"]


@dataclass
class Related:
    """Another line that takes part in a fault."""

    file: str
    line: int
    label: str
    source: str = ""
    """The line's text, so that a saved report reads without the script."""
    span: tuple[int, int] | None = None
    """The expression within `source`: character offsets from 0, the end excluded."""


@dataclass
class Finding:
    """One mistake, at the line that caused it."""

    rule: str
    family: str
    severity: Severity
    step: int
    count: int
    file: str | None
    line: int | None
    message: str
    evidence: list[str]
    fix: str
    related: list[Related] = field(default_factory=list)
    label: str = ""
    """What to write beside the underlined expression."""
    source: str = ""
    span: tuple[int, int] | None = None

    @property
    def is_alarm(self) -> bool:
        return self.severity != "note"


@dataclass
class Sample:
    """The run at one step. A measure that was not taken is None; any may be NaN or infinite."""

    step: int
    loss: float | None = None
    gradient_norm: float | None = None
    learning_rate: float | None = None


@dataclass
class LayerGradient:
    """How much gradient reached one layer when it was last measured."""

    name: str
    parameters: int
    state: Literal["flowing", "zero", "none", "frozen", "non-finite"]
    gradient_norm: float | None = None


@dataclass
class MemoryLine:
    """Tensor bytes that one line allocated and that were still alive when measured."""

    file: str | None
    line: int | None
    bytes: int
    label: str = ""
    source: str = ""


@dataclass
class Report:
    version: int = FORMAT_VERSION
    exit_code: int | None = None
    steps: int = 0
    unwatched: list[str] = field(default_factory=list)
    disabled: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    """Root cause first."""
    history: list[Sample] = field(default_factory=list)
    """A bounded number of samples, in step order, thinned as the run grows."""
    layers: list[LayerGradient] = field(default_factory=list)
    """In the optimizers' order, which is usually input to output."""
    memory: list[MemoryLine] = field(default_factory=list)
    """Largest first."""
    environment: dict[str, str] = field(default_factory=dict)
    """Versions and device, by name."""
    rank: int = 0
