"""The records of a repair to the user's files. Their field names are keys of the JSON format."""

from dataclasses import dataclass
from difflib import SequenceMatcher

from stepdoctor.findings.credentials import masked


@dataclass(frozen=True)
class Replacement:
    """New text for one piece of a file. Lines end in a line feed here, whatever the file has."""

    file: str
    line: int
    source: str
    """The whole lines from `line` on that it touches, with credentials masked."""
    span: tuple[int, int]
    """What to replace within `source`: character offsets from 0, the end excluded."""
    text: str
    cell: int | None = None
    """In a notebook, the cell that `line` counts in: its position among all cells, from 1."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "source", masked(self.source))

    @property
    def result(self) -> str:
        """The lines of `source` after the change."""
        return self.source[: self.span[0]] + self.text + self.source[self.span[1] :]

    @property
    def diff(self) -> list[tuple[str, int | None, str]]:
        """Each line's sign (`-`, `+` or a space), its number if it is an old one, and its text."""
        old, new = self.source.split("\n")[:-1], self.result.split("\n")[:-1]
        rows: list[tuple[str, int | None, str]] = []
        for kind, start, end, first, last in SequenceMatcher(None, old, new).get_opcodes():
            sign = " " if kind == "equal" else "-"
            rows += [(sign, self.line + at, old[at]) for at in range(start, end)]
            rows += [("+", None, text) for text in new[first:last] if kind != "equal"]
        return rows

    @property
    def place(self) -> str:
        """The file as a finding names it."""
        return self.file if self.cell is None else f"{self.file}:cell {self.cell}"


@dataclass
class Edit:
    """One way to repair a fault: replacements that belong together, in one file or several."""

    description: str
    replacements: list[Replacement]
    is_confirmed: bool = False
    """By a rerun of `stepdoctor fix`. Any other edit is untried."""

    def __post_init__(self) -> None:
        self.description = masked(self.description)

    @property
    def files(self) -> list[str]:
        return list(dict.fromkeys(each.file for each in self.replacements))
