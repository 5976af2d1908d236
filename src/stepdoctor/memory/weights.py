"""How much each piece's terms weigh in the whole batch's loss."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from stepdoctor.memory.terms import Reading, Term

Law = Literal["sum", "rows"] | int
"""A term adds up over pieces, is averaged by rows, or by the count at this index."""

Totals = Mapping[Hashable, float]

Weightings = Mapping[Hashable, Sequence[float]]
"""The ways to weigh the pieces, by name: "sum", "rows", and each term that has a count."""

# Counts come in the loss's dtype. The rival readings are apart by a factor of two.
_COUNT_ROUNDING = 0.02


@dataclass
class Plan:
    """What is known about how one loss function splits."""

    laws: dict[Hashable, Law] = field(default_factory=dict)
    guessed: set[Hashable] = field(default_factory=set)
    """Terms that were zero whenever they were checked, which fits any law."""
    by_term: bool = True
    """False to take the loss as one term, as when a loop makes a term for each row."""
    count_first: bool = False
    """The terms' counts are out of step, so their totals take a forward pass of their own."""
    eager: bool = False
    """The loss is computed by compiled code, which hides its counts."""

    def covers(self, reading: Reading) -> bool:
        return all(
            key in self.laws and not (key in self.guessed and _is_telling(term.value))
            for key, term in reading.terms.items()
        )

    def learn(self, whole: Reading, pieces: Sequence[Reading]) -> None:
        """Settle the law of each new term, from a few rows read whole and in pieces."""
        for key in {key for reading in (whole, *pieces) for key in reading.terms}:
            if key in self.laws and key not in self.guessed:
                continue
            parts = [(piece.terms[key], piece.rows) for piece in pieces if key in piece.terms]
            term = whole.terms.get(key) or parts[0][0]
            law = _law_from_counts(term, [part for part, _ in parts])
            if law is None:
                law = _law_from_values(term, parts, whole.rows)
            self.guessed.discard(key)
            if law is None:
                law = "sum" if term.looks_summed else "rows"
                self.guessed.add(key)
            self.laws[key] = law

    def guess(self, reading: Reading) -> None:
        """Go by the shape of one piece's graph, for terms that no check could settle."""
        for key, term in reading.terms.items():
            # An outer divisor may be a constant; the innermost is the likeliest to be a count.
            by_shape: Law = "sum" if term.looks_summed else "rows"
            self.laws.setdefault(key, len(term.counts) - 1 if term.counts else by_shape)
            self.guessed.discard(key)

    def counts(self, reading: Reading) -> dict[Hashable, float]:
        laws = ((key, self.laws[key]) for key in reading.terms)
        return {key: reading.terms[key].counts[law] for key, law in laws if isinstance(law, int)}

    def totals(self, readings: Sequence[Reading]) -> dict[Hashable, float]:
        totals: dict[Hashable, float] = {}
        for reading in readings:
            for key, count in self.counts(reading).items():
                totals[key] = totals.get(key, 0) + count
        return totals

    def weights(self, reading: Reading, rows: int, totals: Totals) -> dict[Hashable, float]:
        """Each term's weight in a batch of `rows`. A mean over nothing stays what it is: NaN."""
        weights = {
            key: 1.0 if self.laws[key] == "sum" else reading.rows / rows for key in reading.terms
        }
        for key, count in self.counts(reading).items():
            if totals.get(key) != 0:
                weights[key] = count / totals[key] if count else 0.0
        return weights

    def weightings(self, readings: Sequence[Reading]) -> Weightings:
        rows, totals = sum(reading.rows for reading in readings), self.totals(readings)
        weights = [self.weights(reading, rows, totals) for reading in readings]
        return {
            "sum": [1.0] * len(readings),
            "rows": [reading.rows / rows for reading in readings],
            **{key: [piece.get(key, 0.0) for piece in weights] for key in totals},
        }

    def term_values(self, readings: Sequence[Reading]) -> dict[Hashable, float]:
        rows, totals = sum(reading.rows for reading in readings), self.totals(readings)
        values: dict[Hashable, float] = {}
        for reading in readings:
            for key, weight in self.weights(reading, rows, totals).items():
                if weight:
                    values[key] = values.get(key, 0) + weight * reading.terms[key].value
        return values

    def value(self, readings: Sequence[Reading]) -> float:
        """The whole batch's loss."""
        # Beside a mean over nothing, the rest can't be told.
        known = [reading for reading in readings if all(self.counts(reading).values())]
        known = known or [reading for reading in readings if math.isfinite(reading.rest())]
        rows = sum(reading.rows for reading in known)
        rest = sum(reading.rest() * reading.rows / rows for reading in known)
        terms = sum(self.term_values(readings).values())
        return terms + rest if math.isfinite(terms) else terms


def _is_telling(value: float) -> bool:
    return value != 0 and math.isfinite(value)


def _law_from_counts(whole: Term, parts: Sequence[Term]) -> Law | None:
    """The outermost count that adds up over pieces; failing that, one that varies at all."""
    columns = [[part.counts[index] for part in parts] for index in range(len(whole.counts))]
    varying = []
    for index, (count, column) in enumerate(zip(whole.counts, columns, strict=True)):
        if math.isclose(count, sum(column), rel_tol=_COUNT_ROUNDING, abs_tol=1e-4):
            return index
        if any(other != count for other in column):
            varying.append(index)
    return varying[0] if varying else None


def _law_from_values(whole: Term, parts: Sequence[tuple[Term, int]], rows: int) -> Law | None:
    as_sum = sum(part.value for part, _ in parts)
    as_mean = sum(part.value * part_rows / rows for part, part_rows in parts)
    if not _is_telling(as_sum - as_mean):
        return None
    return "sum" if abs(whole.value - as_sum) < abs(whole.value - as_mean) else "rows"
