"""What `examine`, `compare` and `fix` are all told."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from stepdoctor.runner.program import Program, find_module, find_script
from stepdoctor.watcher import Settings


@dataclass(frozen=True)
class Script:
    """A script, module or notebook with its arguments, as the user gave them."""

    words: tuple[str, ...]
    """What would follow `python`."""

    @cached_property
    def program(self) -> Program:
        """Raises `ValueError`, with a message for the user, if there is no such program."""
        is_module = self.words[0] == "-m" and len(self.words) > 1
        return find_module(*self.words[1:]) if is_module else find_script(*self.words)

    @property
    def folder(self) -> Path:
        return Path.cwd() if self.words[0] == "-m" else self.program.folder

    def __reduce__(self) -> tuple[object, ...]:
        return Script, (self.words,)  # Another process finds the program for itself.


@dataclass(frozen=True, kw_only=True)
class ExperimentOptions:
    """The options that the three commands share."""

    settings: Settings
    gpu: str | None = None
    steps: int | None = None
    no_sandbox: bool = False
