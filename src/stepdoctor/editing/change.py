"""What every change to the source is made of."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from stepdoctor.editing.document import Draft, Unsafe

_LONGEST_QUOTE = 60  # The diff beneath a description shows the rest.


class Change(ABC):
    """A frozen record. It reads no source until a finding is made of it."""

    @abstractmethod
    def make(self, draft: Draft) -> str:
        """Add splices to the draft and say what they do, or raise `Unsafe`."""


@dataclass(frozen=True, init=False)
class Repair(Change):
    """Changes that belong together, with a description in place of their own."""

    description: str
    changes: tuple[Change | None, ...]

    def __init__(self, description: str, *changes: Change | None) -> None:
        vars(self).update(description=description, changes=changes)

    def make(self, draft: Draft) -> str:
        said = []
        for change in self.changes:
            if change is None:
                raise Unsafe
            said.append(change.make(draft))
        return self.description or ", and ".join(dict.fromkeys(filter(None, said)))


Alternative = Change | Sequence[Change | None] | None
"""One edit: a change, or several that belong together. With a None in it, it is dropped."""


def quoted(code: str) -> str:
    text = " ".join(code.split())
    return f"`{text}`" if len(text) <= _LONGEST_QUOTE else f"`{text[: _LONGEST_QUOTE - 3]}...`"
