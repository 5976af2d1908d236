"""The pulse of uneventful steps, at the least possible cost.

Between two steps our code has left the CPU's cache, so each function call costs microseconds. When
a step looks like the one before it, only the loss and the learning rate are jotted down. The
observers hear of those steps later, in one batch, before they hear of anything else.
"""

from collections.abc import Callable
from typing import Any

from stepdoctor.facts import Stack

Form = tuple[int, int, int]
"""A backward call: the id of its caller's code, the offset in it, and the step's count of nodes."""

_MOST_FORMS = 256


class Express:
    __slots__ = ("backlog", "forms", "optimizer_id", "steps_left")

    def __init__(self) -> None:
        self.steps_left = 0
        """Until a step that needs a closer look."""
        self.optimizer_id = 0
        self.forms: dict[Form, Stack] = {}
        """Calls that the user makes on a scalar in the CPU, with no hazard in its graph."""
        self.backlog: list[tuple[Callable[..., None], Any, Any]] = []

    def admit(self, form: Form, stack: Stack) -> None:
        if len(self.forms) < _MOST_FORMS:
            self.forms[form] = stack

    def catch_up(self) -> None:
        backlog, self.backlog = self.backlog, []
        for observe, first, second in backlog:
            observe(first, second)
