"""Settles, on a CPU, the rows that a sweep left in doubt. Of exact ties, the first wins."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from stepdoctor.losses._search.copies import first_copies
from stepdoctor.losses._search.products import harmless_centre, rounding_rate, squared_norms

_BLOCK = 2**18
# Squared distances that agree to this fraction count as tied.
_TIE = 1e-12


class ExactSearch:
    """A float64 product narrows the candidates; differences decide among those that remain."""

    def __init__(self, candidates: Tensor) -> None:
        self._candidates = candidates
        self._centre = harmless_centre(candidates).double()
        self._centred = candidates.to(torch.float64, copy=True).sub_(self._centre)
        self._norms = squared_norms(self._centred)
        self._rate = rounding_rate(candidates.shape[1], torch.float64)

    def settle(
        self,
        winners: Tensor,
        points: Tensor,
        sign: int = 1,
        excluded: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """Replaces each -1 in `winners` with the nearest candidate, or for `sign` -1 the farthest.

        `excluded(rows)` marks the candidates that those rows of `points` may not choose.
        """
        doubtful = (winners < 0).nonzero().flatten()
        if len(doubtful):
            for rows in doubtful.split(max(1, _BLOCK // len(self._candidates))):
                winners[rows] = self._best(points[rows].double(), sign, excluded and excluded(rows))

    def _best(self, points: Tensor, sign: int, excluded: Tensor | None) -> Tensor:
        centred = points - self._centre
        norms = squared_norms(centred).unsqueeze(1)
        scores = torch.addmm(
            self._norms + norms, centred, self._centred.T, beta=sign, alpha=-2 * sign
        )
        scores.nan_to_num_(0, 0, 0)  # Past 1e154 a square overflows, and any candidate will do.
        if excluded is not None:
            scores.masked_fill_(excluded, torch.inf)
        lowest = scores.amin(1, keepdim=True)
        slack = self._rate * (norms + lowest.abs()).nan_to_num_(0, 0, 0)
        close = scores <= lowest + slack
        best = close.max(1).indices
        unsure = ((close.sum(1) > 1) & (slack > _TIE * lowest.abs()).flatten()).nonzero().flatten()
        if len(unsure):
            # Copies of the first cannot beat it, and a collapsed batch holds little else.
            rivals = close[unsure] & (self._originals != self._originals[best[unsure], None])
            rivals.scatter_(1, best[unsure, None], True)
            best[unsure] = self._best_by_differences(points[unsure], rivals, sign)
        return best

    def _best_by_differences(self, points: Tensor, rivals: Tensor, sign: int) -> Tensor:
        scores = points.new_full(rivals.shape, torch.inf)
        for pairs in rivals.nonzero().split(max(1, _BLOCK // points.shape[1])):
            rows, columns = pairs.unbind(1)
            squares = squared_norms(points[rows] - self._candidates[columns])
            scores[rows, columns] = sign * squares.nan_to_num_()
        return scores.argmin(1)

    @cached_property
    def _originals(self) -> Tensor:
        return torch.from_numpy(first_copies(self._candidates.numpy()))
