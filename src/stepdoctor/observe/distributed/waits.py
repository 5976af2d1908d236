"""What each rank says of where it waits, and whether those waits can ever end."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from stepdoctor.torch_compat.collectives import BACKWARD, is_point_to_point

ENDED = "ended"
UNSEEN = "unseen"
"""NCCL's calls return at once, and the host then waits at any line that reads a tensor."""

Place = tuple[str, int, int, int | None, int | None]
"""The fields of a `Location`."""


@dataclass(frozen=True)
class Wait:
    """One rank's note in the store."""

    rank: int
    name: str
    members: list[int]
    shape: tuple[int, ...] | None
    peer: int | None
    collectives: dict[str, int]
    """How many it has begun, by the ranks of each of its groups."""
    stack: list[Place]
    batches: dict[str, int]
    """By loader: how many its running pass has given so far."""
    lengths: dict[str, int]
    """By loader: how many its last whole pass gave."""
    since: int = 0
    """The poll at which this wait began."""
    polls: int | None = None
    """The latest poll. None in a rank's last note."""

    def encode(self) -> str:
        return json.dumps(vars(self))

    @classmethod
    def decode(cls, note: bytes) -> "Wait":
        fields = json.loads(note)
        shape = None if fields["shape"] is None else tuple(fields["shape"])
        return cls(**fields | {"shape": shape, "stack": list(map(tuple, fields["stack"]))})

    def count_in_group_of(self, other: "Wait") -> int:
        return self.collectives.get(str(other.members), 0)


def is_deadlock(waits: Sequence[Wait]) -> bool:
    """`waits` has every rank's, in order. A rank that is only slow leaves no note at all."""
    waiting = [wait for wait in waits if wait.name != ENDED]
    return bool(waiting) and not any(_can_end(wait, waits) for wait in waiting)


def _can_end(wait: Wait, waits: Sequence[Wait]) -> bool:
    others = [waits[rank] for rank in wait.members if rank != wait.rank]
    if is_point_to_point(wait.name):
        wanted = "recv" if "send" in wait.name else "send"
        peers = [other for other in others if wait.peer in (None, other.rank)]
        return any(wanted in other.name and other.peer in (None, wait.rank) for other in peers)
    own = wait.count_in_group_of(wait)
    if wait.name in (BACKWARD, UNSEEN):
        # These may be at work. They wait only if they have begun what another rank is missing.
        counts = [(other, other.count_in_group_of(wait)) for other in others]
        named = [count for other, count in counts if other.name not in (BACKWARD, UNSEEN, ENDED)]
        is_abandoned = any(other.name == ENDED and count < own for other, count in counts)
        return not (is_abandoned or any(count <= own for count in named))
    return all(
        other.count_in_group_of(wait) >= own
        if other.name == ENDED
        else (other.name, other.members, other.shape) == (wait.name, wait.members, wait.shape)
        for other in others
    )
