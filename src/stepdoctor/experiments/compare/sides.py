"""Reads one side of a comparison: a command line, split as a shell would and never run by one."""

import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path

from stepdoctor.experiments.options import Script

_VARIABLE = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_PYTHON = re.compile(r"python[\d.]*")
_FLAG = re.compile(r"-[bBdOPqsuv]+|-[WX].+")
_LAUNCHERS = {
    "torchrun": "torch.distributed.run",
    "accelerate": "accelerate.commands.accelerate_cli",
}
_SHELL_WORDS = {"|", "||", "&", "&&", ";", ">", ">>", "<", "2>", "2>&1"}
_NOTEBOOK_RUNNER = "stepdoctor.experiments.compare.recording.notebook"


@dataclass(frozen=True)
class Side:
    """One of the two commands."""

    name: str
    command: str
    """As given, without the variables: one may be a credential."""
    script: Script
    argv: tuple[str, ...]
    variables: dict[str, str] = field(default_factory=dict)

    def is_same_as(self, other: "Side") -> bool:
        return (self.argv, self.variables) == (other.argv, other.variables)


def parse_side(name: str, text: str) -> Side:
    """Raises `ValueError`, with a message for the user."""
    try:
        words = [text] if os.path.isfile(text) else shlex.split(text)
    except ValueError as error:
        raise ValueError(f"cannot split the command {text!r}: {str(error).lower()}") from None
    if shell_word := next((word for word in words if word in _SHELL_WORDS), None):
        raise ValueError(f"{text!r} holds `{shell_word}`, but no shell runs it: give one command")
    variables = {}
    while words and (match := _VARIABLE.fullmatch(words[0])) and not os.path.isfile(words[0]):
        variables[match[1]], words = os.path.expanduser(match[2]), words[1:]
    command, words = shlex.join(words), [os.path.expanduser(word) for word in words]
    python = [sys.executable]
    if words and _PYTHON.fullmatch(os.path.basename(words[0])):
        if os.sep in (given := words.pop(0)):
            python = [shutil.which(given) or ""]
        if not python[0]:
            raise ValueError(f"cannot run {given}: there is no such program")
        while words and (_FLAG.fullmatch(words[0]) or words[0] in ("-W", "-X")):
            count = 2 if words[0] in ("-W", "-X") else 1
            python, words = python + words[:count], words[count:]
    if not words or words == ["-m"]:
        raise ValueError(f'side {name} names no script: stepdoctor compare "train.py --lr 0.1"')
    if launcher := _LAUNCHERS.get(os.path.basename(words[0])):
        words = ["-m", launcher, *words[1:]]
    script = Script(tuple(words))
    if words[0] == "-m" and words[1] in _LAUNCHERS.values():
        script = _launched(words[2:], text)
    elif words[0].lower().endswith(".ipynb"):
        words = ["-m", _NOTEBOOK_RUNNER, *words]
    _ = script.program
    return Side(name, command, script, (*python, *words), variables)


def _launched(words: list[str], text: str) -> Script:
    """The script among a launcher's arguments."""
    for index, word in enumerate(words):
        if word in ("-m", "--module"):
            return Script(("-m", *(each for each in words[index + 1 :] if each[:1] != "-")))
        if Path(word).suffix == ".py":
            return Script(tuple(words[index:]))
    raise ValueError(f"{text!r} names no script for the launcher to start")
