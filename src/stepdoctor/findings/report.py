"""The records of a report. Their field names are the keys of the JSON format."""

from dataclasses import dataclass, field
from typing import Literal

from stepdoctor.findings.credentials import masked
from stepdoctor.findings.edits import Edit
from stepdoctor.findings.units import size

FORMAT_VERSION = 1
NO_STEP = "no-step"
"""The code of the `unwatched` entry which says that no step was completed."""
_LONGEST_REASON = 300  # An error may quote a whole tensor.

Severity = Literal["error", "warning", "note"]


class _Quoting:
    """A record that quotes the script. Every format is made from these, and so is masked."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in ("message", "label", "source", "fix", "no_edit"):
                setattr(self, name, masked(value))
            elif name in ("evidence", "disabled"):
                setattr(self, name, list(map(masked, value)))


@dataclass
class Related(_Quoting):
    """Another line that takes part in a fault."""

    file: str
    line: int
    label: str
    source: str = ""
    """The line's text, so that a saved report reads without the script."""
    span: tuple[int, int] | None = None
    """The expression within `source`: character offsets from 0, the end excluded."""


@dataclass
class Finding(_Quoting):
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
    consequences: int = 0
    """Other findings that this one caused, and that are therefore not listed."""
    capped: int = 0
    """Further lines with this rule's finding, past the limit for one rule."""
    ranks: list[int] = field(default_factory=list)
    """The ranks that have it, if it was merged from their reports."""
    edits: list[Edit] = field(default_factory=list)
    """Alternative repairs, best first."""
    no_edit: str = ""
    """Why no edit of a file can make the fix, as when the value was given on the command line."""

    @property
    def key(self) -> tuple[str, str | None, int | None]:
        """Its identity, which stays the same from step to step and from rank to rank."""
        return self.rule, self.file, self.line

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
    update: float | None = None
    """By what share of their size a typical update changed its weights."""


@dataclass
class TensorSummary:
    """The inputs or the targets of some batches. It holds none of their rows."""

    shape: list[int]
    dtype: str
    rows: int
    mean: float | None = None
    std: float | None = None
    min: float | None = None
    max: float | None = None
    classes: int | None = None
    """For labels: how many different ones were seen."""
    commonest_share: float | None = None
    """Of the labels that count, the share of the commonest class."""
    ignored_share: float | None = None


@dataclass
class SplitSummary:
    """The data of training, or of one evaluation."""

    name: str
    inputs: TensorSummary | None = None
    targets: TensorSummary | None = None


@dataclass
class ParameterSummary:
    """Counts of elements. A tensor counts as changed if any of its elements has."""

    total: int
    trainable: int
    changed: int


@dataclass
class MemoryLine(_Quoting):
    """Tensor bytes that one line allocated and that were still alive when measured."""

    file: str | None
    line: int | None
    bytes: int
    label: str = ""
    source: str = ""


@dataclass
class PeakMemory:
    """The most bytes that tensors took on a GPU, and the most that it holds."""

    bytes: int
    limit: int

    def __str__(self) -> str:
        return f"{size(self.bytes)} of {size(self.limit)}"


@dataclass
class LearningVerdict:
    """Whether the run learnt, and the numbers behind that. One that is not known is None."""

    verdict: Literal["learning", "not-learning", "diverged", "unclear"]
    evidence: list[str] = field(default_factory=list)
    start: float | None = None
    end: float | None = None
    """With `start`, the task's loss, without penalties and constant factors."""
    floor: float | None = None
    """What the best constant answer scores on the run's targets."""
    curve: list[Sample] = field(default_factory=list)
    """The task's loss, each sample a mean of the steps from there to the next."""

    @property
    def has_failed(self) -> bool:
        return self.verdict in ("not-learning", "diverged")


@dataclass
class Trial(_Quoting):
    """One repeat of the recorded steps by `examine`, scored on rows that it did not train on."""

    subject: str
    """What was changed, such as "the learning rate". Empty for the script as it is."""
    label: str
    """How, such as "a rate of 0.001"."""
    loss: float
    floor: float
    """What the best constant answer scores after the same change."""
    value: float | None = None
    """In a sweep, the value that was tried."""
    is_cause: bool = False


@dataclass
class Examination(_Quoting):
    """What `examine` tried, and what came of it."""

    evidence: list[str] = field(default_factory=list)
    """Its conclusions: what it confirmed, what it ruled out, and what it could not judge."""
    steps: int = 0
    """Of each trial."""
    trials: list[Trial] = field(default_factory=list)


@dataclass
class Report(_Quoting):
    """What one watch found and measured, and what it could not see."""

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
    peak_memory: PeakMemory | None = None
    unwatched_codes: dict[str, str] = field(default_factory=dict)
    """The code of each sentence in `unwatched`."""
    inputs_tried: int | None = None
    """Set by `check_loss`, which tries inputs where a run takes steps."""
    learning: LearningVerdict | None = None
    """None in a report of `check_loss`, or of a release that gave no verdict."""
    parameters: ParameterSummary | None = None
    data: list[SplitSummary] = field(default_factory=list)
    """Training first."""
    examination: Examination | None = None
    """Set by `examine`."""

    def note_unwatched(self, code: str, text: str) -> None:
        if text not in self.unwatched:
            self.unwatched.append(text)
        self.unwatched_codes[text] = code

    def note_disabled(self, text: str) -> None:
        if (text := masked(text)[:_LONGEST_REASON]) not in self.disabled:
            self.disabled.append(text)

    def drop_unwatched(self, code: str) -> None:
        self.unwatched = [text for text in self.unwatched if self.unwatched_codes.get(text) != code]
        self.unwatched_codes = {text: c for text, c in self.unwatched_codes.items() if c != code}
