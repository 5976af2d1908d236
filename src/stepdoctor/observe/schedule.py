"""How deeply each step is watched. By step count and never by the clock, so a report repeats."""

from collections.abc import Hashable

_BATCH = 64
_FIRST_STEPS = 4
_MOST_NOVELTIES = 96
_MOST_ON_SUSPICION = 48


class Schedule:
    def __init__(self, trace_at: frozenset[int], trace_all: bool, last_step: int | None) -> None:
        self._last_step = last_step
        self._asked = {step + offset for step in trace_at for offset in (-1, 0, 1)}
        self.trace_all = trace_all
        self._until = _FIRST_STEPS - 1
        self._novelties: set[Hashable] = set()
        self._extra_steps = 0

    def is_asked_for(self, step: int) -> bool:
        return self.trace_all or step in self._asked

    def is_traced(self, step: int) -> bool:
        # Steps 32, 512, 8192 and so on.
        sampled = step >= 32 and _is_power_of_two(step) and step.bit_length() % 4 == 2
        return step <= self._until or sampled or self.is_asked_for(step)

    def is_inspected(self, step: int) -> bool:
        """Gradients and weights are measured, which costs far less than a trace."""
        is_due = step <= 8 or step <= self._until or _is_power_of_two(step)
        return is_due or self.trace_all or step in self._asked

    def uneventful_from(self, step: int) -> int:
        """How many steps from this one on are not inspected, and end with nothing to do."""
        due = [
            1 << step.bit_length(),
            (step // _BATCH + 1) * _BATCH,
            *(s for s in self._asked if s > step),
        ]
        if self._last_step is not None and self._last_step > step:
            due.append(self._last_step)
        return 0 if self.is_inspected(step) or step % _BATCH == 0 else min(due) - step - 1

    def is_reviewed(self, step: int) -> bool:
        return step >= 128 and _is_power_of_two(step)

    def extend(self, step: int, more: int) -> bool:
        """Trace this step and `more` after it, unless the allowance for that is spent."""
        if step + more > self._until:
            if self._extra_steps >= _MOST_ON_SUSPICION + step.bit_length() * 4:
                return False
            self._extra_steps += step + more - max(self._until, step - 1)
            self._until = step + more
        return True

    def is_novel(self, happening: Hashable) -> bool:
        if len(self._novelties) >= _MOST_NOVELTIES or happening in self._novelties:
            return False
        self._novelties.add(happening)
        return True

    def restart(self, step: int) -> None:
        """New code is about to run: treat it as a beginning."""
        self._novelties.clear()
        self._extra_steps = 0
        self._until = step + _FIRST_STEPS - 1


def _is_power_of_two(number: int) -> bool:
    return number & (number - 1) == 0
