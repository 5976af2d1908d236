"""Lays out the trials of `examine`. Each loss is shown as a share of a constant answer's."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from stepdoctor.findings import Examination, Trial

_TOP = 1.25  # Of a constant answer's loss. Anything worse is drawn at the top.
_MOST_TRIALS, _MOST_TICKS = 100, 6


class Point(NamedTuple):
    """One trial of a sweep, in percentages of the plot from its top left corner."""

    x: float
    y: float
    trial: Trial


@dataclass
class Sweep:
    """The trials of one setting at several values."""

    subject: str
    points: list[Point]
    ticks: list[tuple[float, str]]


def share_of(trial: Trial) -> float:
    """From 0 to the top. A loss that is not finite is at the top."""
    scale = trial.floor if trial.floor > 0 else max(1.0, -trial.floor)
    share = 1 - (trial.floor - trial.loss) / scale
    return max(0.0, min(share, _TOP)) if math.isfinite(share) else _TOP


def height_of(share: float) -> float:
    return round(100 * (1 - share / _TOP), 1)


def lay_out_sweeps(examination: Examination | None) -> list[Sweep]:
    groups: dict[str, list[tuple[float, Trial]]] = {}
    for trial in examination.trials[:_MOST_TRIALS] if examination else ():
        if trial.value and 0 < trial.value < math.inf:
            groups.setdefault(trial.subject, []).append((math.log10(trial.value), trial))
    return [_sweep(subject, own) for subject, own in groups.items() if len(own) > 1]


def _sweep(subject: str, trials: list[tuple[float, Trial]]) -> Sweep:
    trials.sort(key=lambda pair: pair[0])
    low, high = math.floor(trials[0][0]), math.floor(trials[-1][0]) + 1

    def x_of(power: float) -> float:
        return round(100 * (power - low) / (high - low), 2)

    powers = range(low, high + 1, math.ceil((high - low + 1) / _MOST_TICKS))
    points = [Point(x_of(power), height_of(share_of(each)), each) for power, each in trials]
    return Sweep(subject, points, [(x_of(power), f"{float(f'1e{power}'):g}") for power in powers])


def trial_rows(examination: Examination | None) -> list[tuple[Trial, float]]:
    """Those of no sweep, and the cause, each with the width of its bar. The script comes first."""
    trials = examination.trials[:_MOST_TRIALS] if examination else []
    listed = [each for each in trials if each.value is None or each.is_cause]
    listed.sort(key=lambda each: (bool(each.subject), not each.is_cause, share_of(each)))
    return [(each, 100 - height_of(share_of(each))) for each in listed]
