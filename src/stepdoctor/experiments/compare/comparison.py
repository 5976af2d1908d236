"""Runs both sides with marks, and then again in detail around the steps at which they part."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from stepdoctor.experiments.compare.alignment import (
    ROUNDING,
    Alignment,
    guessed_offset,
    is_resumed,
    known_offset,
)
from stepdoctor.experiments.compare.causes import printed
from stepdoctor.experiments.compare.causes.cause import Cause, Pair
from stepdoctor.experiments.compare.causes.change import change_cause, rounding_cause
from stepdoctor.experiments.compare.causes.repeat import repeat_causes
from stepdoctor.experiments.compare.causes.resume import Resume
from stepdoctor.experiments.compare.records import MOST_STEPS, Backward, Failure, Forward
from stepdoctor.experiments.compare.runs import Run
from stepdoctor.experiments.compare.sides import Side

_MOST_SUSPECTS, _MOST_PROOFS = 3, 3
"""Each costs a rerun of both sides."""
_LARGE = 1e-2
"""Results so far apart in the step in which they first differ are never rounding."""
_PINNED = {
    "hash": "PYTHONHASHSEED",
    "torch": "the first state of torch's generator",
    "numpy": "the first state of NumPy's generator",
    "random": "the first state of `random`",
    "entropy": "the seeds from the operating system",
    "clock": "the clock",
    "listing": "the order of listings",
}


class Recorder(Protocol):
    """Runs a side once. `plan` holds fields of `Plan`."""

    folder: Path

    def record(self, side: Side, purpose: str, **plan: Any) -> Run: ...


class Trouble(Exception):
    """The error for runs that cannot be compared."""

    def __init__(self, message: str, run: Run | None = None) -> None:
        super().__init__(message)
        self.run = run


@dataclass
class Result:
    """What a comparison found. Steps are those of the alignment."""

    alignment: Alignment
    cause: Cause | None = None
    step: int = 0
    printed: tuple[str, str] | None = None
    """The two numbers, if only a printed result differs."""
    unwatched: list[str] = field(default_factory=list)

    @property
    def is_different(self) -> bool:
        return self.cause is not None and self.cause.rule != "rounding-difference"


class Comparison:
    """One comparison of two sides."""

    def __init__(self, a: Side, b: Side, recorder: Recorder, steps: int | None = None) -> None:
        self._sides = {a.name: a, b.name: b}
        self._recorder, self._steps = recorder, steps or MOST_STEPS
        self._is_repeat = a.is_same_as(b)

    def run(self) -> Result:
        a, b = (self._marks(side) for side in self._sides.values())
        result = Result(alignment := self._align(a, b))
        if alignment.first is None:
            self._explain_end(result)
        elif self._is_repeat:
            self._explain_repeat(result, alignment.first, *self._sides.values())
        else:
            self._explain_change(result, alignment.first)
        if not result.is_different and alignment.gaps("weights").max(initial=0) < ROUNDING:
            self._explain_output(result)
        return result

    def _marks(self, side: Side, **plan: Any) -> Run:
        run = self._recorder.record(side, "recording", **{"steps": self._steps, **plan})
        if failure := next(run.everywhere(Failure), None):
            raise Trouble(f"the recording of {side.name} failed: {failure.reason}")
        if not run.steps and run.has_failed:
            status = run.outcome.status
            raise Trouble(f"{side.name} ended with status {status} before its first step", run)
        if not run.steps:
            raise Trouble(f"{side.name} made no step: it called neither backward nor an optimizer")
        return run

    def _align(self, a: Run, b: Run) -> Alignment:
        if self._is_repeat:
            return Alignment(a, b, is_repeat=True)
        if is_resumed(a, b) or (known_offset(a, b) is None and known_offset(b, a)):
            a, b = b, a
        offset = known_offset(a, b)
        if offset is None and not is_resumed(b, a):
            return Alignment(a, b)
        if a.was_halted and self._steps < MOST_STEPS:  # It must get to where the other begins.
            weights = None if offset else int(b.marks["weights"]["digest"][0])
            steps = self._steps + (offset or 0)
            a = self._marks(self._sides[a.name], steps=steps, counted_from=weights)
            offset = known_offset(a, b)
        offset = guessed_offset(a, b) if offset is None else offset
        if offset >= a.steps:
            raise Trouble(
                f"{b.name} resumes after step {offset:,}, and {a.name} makes only {a.steps:,}"
                " steps:"
                " they have none in common"
            )
        # A fresh start from a checkpoint of weights is a changed program, and no resume.
        is_same_script = len({side.script.program.file for side in self._sides.values()}) == 1
        return Alignment(
            a, b, offset, is_resume=offset > 0 or (is_same_script and is_resumed(b, a))
        )

    def _details(
        self, alignment: Alignment, step: int, sides: tuple[Side, Side], *, is_synced: bool = False
    ) -> Alignment:
        detailed = {0, max(step - 1, 0), step} | alignment.generators_part(step)
        offset, weights = alignment.offset, str(self._recorder.folder / "weights.pt")
        plans: list[dict[str, Any]] = [{}, {}]
        if is_synced and step > 1:
            plans = [
                {"save_weights": (step - 1 + offset, weights)},
                {"load_weights": (step - 1, weights)},
            ]
        a, b = (
            self._recorder.record(
                side,
                f"examining step {step + shift:,}",
                steps=step + shift + 1,
                detailed=frozenset({0, *(each + shift for each in detailed)}),
                **plan,
            )
            for side, shift, plan in zip(sides, (offset, 0), plans, strict=True)
        )
        for run in (a, b):
            if failure := next(run.everywhere(Failure), None):
                raise Trouble(f"the recording of {run.name} failed: {failure.reason}")
        return Alignment(a, b, offset, alignment.is_repeat, alignment.is_resume)

    def _ordered(self, alignment: Alignment) -> tuple[Side, Side]:
        return self._sides[alignment.a.name], self._sides[alignment.b.name]

    def _explain_repeat(self, result: Result, step: int, *sides: Side) -> None:
        first = result.alignment
        marks = Alignment(first.a, first.b, is_repeat=True)
        details = self._details(marks, step, (sides[0], sides[-1]))
        causes = repeat_causes(pair := Pair(details.a, details.b, 0, step))
        result.step, result.cause = step, self._proven(causes, step, sides[-1])
        if result.cause is None and _largest_gap(first, step) < _LARGE / 100:
            result.cause = rounding_cause(pair)
            result.cause.fix = (
                "for equal bits, call `torch.use_deterministic_algorithms(True)` and keep the"
                " number of threads the same"
            )
        result.cause = result.cause or _unlocated(pair, "varying-value")

    def _proven(self, causes: list[Cause], step: int, side: Side) -> Cause | None:
        """The first cause without which the runs agree, or else the likeliest."""
        tried: set[str] = set()
        for cause in causes:
            if not cause.pin or len(tried) == _MOST_PROOFS:
                break
            if cause.pin in tried:
                continue
            tried.add(cause.pin)
            purpose, pinned = f"pinning {_PINNED[cause.pin]}", frozenset([cause.pin])
            a, b = (
                self._recorder.record(side, purpose, steps=step + 1, pinned=pinned) for _ in "ab"
            )
            if a.steps and b.steps and Alignment(a, b, is_repeat=True).first is None:
                cause.evidence.append(
                    f"with {_PINNED[cause.pin]} pinned, two runs agree in that step"
                )
                return cause
            if cause.pin == "entropy":  # Not every way to ask for such a seed can be pinned.
                break
        return next(iter(causes), None)

    def _explain_change(self, result: Result, first: int) -> None:
        marks = result.alignment
        suspects = [first, *marks.later_suspects()]
        for step in suspects[:_MOST_SUSPECTS]:
            details = self._details(marks, step, self._ordered(marks), is_synced=step > first)
            if step == first and self._explain_chance(result, details, step):
                return
            pair = Pair(details.a, details.b, marks.offset, step)
            cause = Resume(pair).cause(marks.differing(step)) if marks.is_resume else None
            steps = list(range(max(step - 1, 0), step + 1))
            cause = cause or change_cause(pair, steps, keeps_weights=marks.keeps_weights)
            if not cause and step == first and _is_certain(marks, step):
                cause = _unlocated(
                    pair, "state-not-restored" if marks.is_resume else "changed-operation"
                )
            if cause:
                result.cause, result.step = cause, step
                return
            if step == first:
                result.cause, result.step = rounding_cause(pair), step
        if len(suspects) > _MOST_SUSPECTS:
            step = suspects[_MOST_SUSPECTS] + marks.offset
            result.unwatched.append(
                f"whether the gap that opens from step {step:,} on is rounding too"
            )

    def _explain_chance(self, result: Result, details: Alignment, step: int) -> bool:
        """A side that does not repeat itself differs from any other run for that reason."""
        marks = result.alignment
        for earlier, again in ((marks.b, details.b), (marks.a, details.a)):
            own = Alignment(earlier, again, is_repeat=True)
            if (
                own.first is not None
                and own.first < again.steps
                and _largest_gap(own, own.first) > _LARGE / 100
            ):
                side = self._sides[earlier.name]
                inner = Result(own)
                self._explain_repeat(inner, own.first, side)
                if inner.cause and inner.cause.rule != "rounding-difference" and inner.cause.pin:
                    inner.cause.evidence.insert(
                        0, f"{side.name} differs even from a second run of itself"
                    )
                    result.cause, result.step = inner.cause, step
                    return True
        return False

    def _explain_output(self, result: Result) -> None:
        """The training is the same. A metric may still be computed or accumulated otherwise."""
        marks = result.alignment
        if (first := printed.first_mismatch(marks.a, marks.b, marks.offset)) is None:
            return
        details = self._details(marks, step := first.mine.step, self._ordered(marks))
        pair = Pair(details.a, details.b, marks.offset, step)
        found = printed.first_mismatch(details.a, details.b, marks.offset)
        # A number that changes from run to run of two different programs is some measurement.
        if found is None or (found.numbers != first.numbers and not marks.is_repeat):
            return
        if (lines := printed.sources(pair, found)) is None:
            return
        if marks.is_repeat:
            causes = repeat_causes(pair, printed.printing_lines(pair, found))
            cause = next((each for each in causes if each.rule == "unseeded-draw"), None)
        elif marks.is_resume:
            cause = Resume(pair).variable(printed.printing_lines(pair, found))
        else:
            cause = printed.metric_cause(pair, found, lines)
        if cause:
            result.cause, result.step, result.printed = cause, step, first.numbers

    def _explain_end(self, result: Result) -> None:
        """The common steps are the same. One run may still end too early, or too late."""
        marks = result.alignment
        has_ended = marks.a.has_ended and marks.b.has_ended
        if marks.end_together or not has_ended or not (marks.is_resume or marks.is_repeat):
            return
        details = self._details(marks, marks.steps, self._ordered(marks))
        pair, result.step = Pair(details.a, details.b, marks.offset, marks.steps), marks.steps
        if marks.is_resume:
            result.cause = Resume(pair).early_end()
        else:
            result.cause = next(iter(repeat_causes(pair)), _unlocated(pair, "varying-value"))


def _largest_gap(marks: Alignment, step: int) -> float:
    names = ("weights", "gradients", "buffers", "evaluation")
    return max(float(marks.gaps(name)[step]) for name in names)


def _is_certain(marks: Alignment, step: int) -> bool:
    """The marks alone show more than rounding."""
    if marks.keeps_weights:
        return max(marks.gaps(name)[step] for name in ("buffers", "evaluation")) > _LARGE
    sizes = [each["weights"]["size"][step] for each in marks.marks]
    return sizes[0] == sizes[1] and _largest_gap(marks, step) > 10 * _LARGE


def _unlocated(pair: Pair, rule: str) -> Cause:
    calls = [*pair.b.all(Backward, pair.step), *pair.b.all(Forward, pair.step)]
    return Cause(
        rule,
        pair.b.at(calls[0].stack) if calls else None,
        "the runs differ here, for a reason that lies outside the recorded lines",
        "the first result that differs",
        "look at what this step gets from threads, compiled code, extensions or files",
    )
