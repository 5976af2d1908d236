"""The per-step check of ordinary steps, at the least possible cost.

Between two steps our code has left the CPU's cache, so each function call costs microseconds. When
a step looks like the one before it, only the loss and the learning rate are noted. Their events
are published later, in one batch, before any other.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from stepdoctor.facts import Stack
from stepdoctor.patching.frames import user_frames
from stepdoctor.torch_compat.compiler import never_compile_within

BackwardKey = tuple[int, int, int]
"""The id of the user's innermost code, the offset in it, and the step's count of autograd nodes."""


@never_compile_within
def users_place() -> tuple[int, int]:
    """The id of the user's innermost running code, and the offset in it."""
    for code, offset in user_frames(1):
        return id(code), offset
    return 0, 0


@dataclass(slots=True)
class FastPath:
    """Which calls may skip the observers for now, and the work that those calls have put off."""

    steps_left: int = 0
    optimizer_id: int = 0
    has_closure: bool = False
    backwards: dict[BackwardKey, tuple[Stack, bool]] = field(default_factory=dict)
    """Calls on a scalar on the CPU, with no singular node in its graph; and if in a closure."""
    largest_loss: float = 0.0
    """Of the finite ones off the fast path. A far larger loss gets a closer look at once."""
    backlog: list[tuple[Callable[..., None], Any, Any]] = field(default_factory=list)
    afterwards: list[Callable[[], None]] | None = None
    """While the backlog is being published: work that must wait for the present step."""

    def invalidate(self) -> None:
        """The next calls need a closer look."""
        self.steps_left = 0

    def flush(self) -> None:
        backlog, self.backlog = self.backlog, []
        waiting = self.afterwards = []
        try:
            for observe, first, second in backlog:
                observe(first, second)
        finally:
            self.afterwards = None
        for work in waiting:
            work()
