"""A listener to a library's calls, whose failure the report names."""

from collections.abc import Callable

from stepdoctor.facts import PartDisabled, Unwatched
from stepdoctor.patching import Patches, listening

Note = Callable[[PartDisabled | Unwatched], None]


class Listener(listening.Listener):
    """The patches of an adapter, or of the search for settings."""

    def __init__(self, name: str, patches: Patches, note: Note) -> None:
        super().__init__(patches, lambda reason: note(PartDisabled(name, reason)))
        self.name, self.note = name, note
