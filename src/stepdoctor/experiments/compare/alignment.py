"""Puts two runs' marks side by side, and finds the steps at which they may part."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stepdoctor.experiments.compare.records import DIGESTED, Load
from stepdoctor.experiments.compare.runs import Marks, Run

ROUNDING = 2e-5
"""The largest relative difference that rounding in float32 makes within one step."""
_EXACT_ENOUGH = 1e-6
"""Weights that stay this near have had the same updates, however those were computed."""
_JUMP = 20
"""Rounding errors grow gradually. A gap that grows by this factor in one step may be a change."""
_SAME_WEIGHTS = 1e-3
"""Weights that were saved in a lower precision are still this near."""
_LARGE = 0.1
"""Not even bfloat16 rounds so coarsely."""
_RESULTS = ("weights", "gradients", "buffers", "evaluation")


def is_resumed(run: Run, other: Run) -> bool:
    """It reads more checkpoints before its first step than the other run does."""
    return len(run.all(Load)) > len(other.all(Load))


def known_offset(a: Run, b: Run) -> int | None:
    """The step of `a` at which `b` begins, if its weights or its optimizer tell."""
    found = np.flatnonzero(a.marks["weights"]["digest"] == b.marks["weights"]["digest"][0])
    counted = int(b.marks["updates"][0] - max(a.marks["updates"][0], 0))
    # A warm-up or a skipped update leaves the weights as they were.
    if counted > 0 and (counted in found or not found.any()):
        return counted
    return int(found[0]) if len(found) and found[0] else None


def guessed_offset(a: Run, b: Run) -> int:
    """For a resumed run whose first weights are none of the other run's."""
    own, first = a.marks[1 : a.steps], b.marks[:1]
    if not len(own):
        return 0
    gaps = _gaps(own["weights"], first["weights"])
    if gaps.min() < min(_SAME_WEIGHTS, _gaps(a.marks[:1]["weights"], first["weights"])[0] / _JUMP):
        return 1 + int(gaps.argmin())
    if a.has_ended and b.has_ended and a.steps > b.steps:
        return a.steps - b.steps
    for name in ("inputs", "torch", "settings"):
        if len(found := np.flatnonzero(own[name] == first[name])) == 1:
            return 1 + int(found[0])
    return 0


@dataclass
class Alignment:
    """Step `n` of `b` is step `n + offset` of `a`. Steps here are those of `b`."""

    a: Run
    b: Run
    offset: int = 0
    is_repeat: bool = False
    is_resume: bool = False

    @property
    def steps(self) -> int:
        return max(min(self.a.steps - self.offset, self.b.steps), 0)

    @property
    def end_together(self) -> bool:
        return self.a.steps - self.offset == self.b.steps

    @cached_property
    def marks(self) -> tuple[Marks, Marks]:
        """With the last mark, if that follows the same step in both runs."""
        is_whole = self.end_together and self.a.was_halted == self.b.was_halted
        count = min(len(self.a.marks) - self.offset, len(self.b.marks), self.steps + is_whole)
        return self.a.marks[self.offset :][: max(count, 0)], self.b.marks[: max(count, 0)]

    def differs(self, name: str) -> Marks:
        """For each step, whether the bits of this part of its mark differ."""
        a, b = (marks[name] for marks in self.marks)
        if name in DIGESTED:
            return np.asarray(a != b)
        differs = a["digest"] != b["digest"]
        if name in ("buffers", "evaluation", "losses") and not self.is_repeat:
            # One run may evaluate more often, or hold a buffer that the other computes.
            differs &= a["size"] == b["size"]
        if name == "evaluation" and self.is_resume:
            differs[:1] = False  # What came before the checkpoint is not done again.
        return np.asarray(differs)

    def gaps(self, name: str) -> Marks:
        return np.where(self.differs(name), _gaps(*(marks[name] for marks in self.marks)), 0.0)

    @cached_property
    def first(self) -> int | None:
        """The first step in which any result differs in any bit."""
        names = (*_RESULTS, "losses") if self.is_repeat else _RESULTS
        found = np.flatnonzero(np.any([self.differs(name) for name in names], axis=0))
        return int(found[0]) if len(found) else None

    def differing(self, step: int) -> list[str]:
        names = ("inputs", "losses", "settings", *_RESULTS)
        return [name for name in names if self.differs(name)[step : step + 1].any()]

    @property
    def keeps_weights(self) -> bool:
        """The weights stay together, as when a loss is doubled and the rate is halved."""
        weights = self.marks[0]["weights"]
        has_moved = _gaps(weights, weights[:1]).max(initial=0) > 100 * _EXACT_ENOUGH
        return bool(
            has_moved
            and self.differs("settings").any()
            and self.gaps("weights").max() <= _EXACT_ENOUGH
        )

    @property
    def computes_same_numbers(self) -> bool:
        """Then the runs should print the same. A part of a batch has a loss of its own."""
        sizes = [marks["losses"]["size"][1:] for marks in self.marks]
        is_whole = len(self.a.ranks) == len(self.b.ranks) and bool((sizes[0] == sizes[1]).all())
        return is_whole and self.gaps("weights").max(initial=0) < ROUNDING

    @property
    def usual_backwards(self) -> tuple[int, int]:
        a, b = (
            int(np.median(run.marks["losses"]["size"][: run.steps])) for run in (self.a, self.b)
        )
        return a, b

    def largest_gap(self, step: int, names: tuple[str, ...] = _RESULTS) -> float:
        return max(float(self.gaps(name)[step]) for name in names)

    def is_beyond_rounding(self, step: int) -> bool:
        """As the marks alone show, for the first step that differs."""
        sizes = [marks["weights"]["size"][step] for marks in self.marks]
        names = ("buffers", "evaluation") if self.keeps_weights else _RESULTS
        return bool(sizes[0] == sizes[1]) and self.largest_gap(step, names) > _LARGE

    def later_suspects(self) -> list[int]:
        """After the first difference, the steps at which more than rounding may have begun."""
        is_suspect = np.zeros(len(self.marks[0]), bool)
        for name in _RESULTS:
            gaps = self.gaps(name)
            earlier = np.maximum.accumulate(np.append(_EXACT_ENOUGH, gaps[:-1]))
            if name != "gradients":  # These show the drift of the weights, however seldom read.
                drift = np.maximum.accumulate(np.append(0, self.gaps("weights")[:-1]))
                earlier = np.maximum(earlier, drift)
            is_suspect |= gaps > _JUMP * earlier
        for name in DIGESTED:
            if (differs := self.differs(name)[: self.steps]).any() and differs.argmax():
                is_suspect[differs.argmax()] = True
        return [int(step) for step in np.flatnonzero(is_suspect) if step > (self.first or 0)]

    def generators_part(self, step: int) -> set[int]:
        """The step up to this one, if any, at which the states of torch's generator part."""
        return set(np.flatnonzero(self.differs("torch")[: step + 1])[:1].tolist())

    def losses(self, step: int) -> tuple[float, float] | None:
        a, b = (marks["losses"][step : step + 1] for marks in self.marks)
        if not len(a) or a["size"] != 1 or b["size"] != 1 or len(self.a.ranks) != len(self.b.ranks):
            return None
        return float(a["total"][0]), float(b["total"][0])


def _gaps(a: Marks, b: Marks) -> Marks:
    """`Totals.gap`, for each step."""
    with np.errstate(all="ignore"):
        norms = np.sqrt(a["squares"]), np.sqrt(b["squares"])
        scale = np.maximum(np.maximum(*norms), np.finfo(float).tiny)
        largest = np.maximum(scale, np.maximum(abs(a["total"]), abs(b["total"])))
        gaps = np.maximum(abs(a["total"] - b["total"]) / largest, abs(norms[0] - norms[1]) / scale)
    return np.asarray(np.where(a["size"] == b["size"], np.nan_to_num(gaps, nan=1.0), 1.0))
