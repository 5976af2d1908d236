"""The run's curves, in bounded memory."""

from dataclasses import dataclass

_MOST_POINTS = 512


@dataclass(slots=True)
class Point:
    step: int
    loss: float | None = None
    gradient_norm: float | None = None
    learning_rate: float | None = None


class History:
    def __init__(self) -> None:
        self._kept: list[Point] = []
        self._stride = 1
        self._latest: Point | None = None
        self.current = Point(0)

    @property
    def wants_gradient_norm(self) -> bool:
        """It costs a pass over every gradient, so only some of the kept points have one."""
        return self.current.step % max(64, 2 * self._stride) == 0

    def advance(self, step: int) -> None:
        """Close the current point and open that of `step`."""
        self._latest = self.current
        if self.current.step % self._stride == 0:
            self._kept.append(self.current)
            if len(self._kept) > _MOST_POINTS:
                self._stride *= 2
                self._kept = [point for point in self._kept if point.step % self._stride == 0]
        self.current = Point(step)

    def restart(self) -> None:
        self._kept, self._stride, self._latest = [], 1, None
        self.current.step = 0

    def points(self) -> list[Point]:
        unkept = self._latest and not (self._kept and self._kept[-1] is self._latest)
        return [*self._kept, self._latest] if unkept and self._latest else list(self._kept)
