"""Each row's farthest row of the same label, and nearest of another."""

import torch
from torch import Tensor

from stepdoctor.losses._numerics import result_dtype
from stepdoctor.losses._search.exact import ExactSearch
from stepdoctor.losses._search.products import finite_copy
from stepdoctor.losses._search.shortlist import best_of_shortlist
from stepdoctor.losses._search.sweep import EXCLUDED, Sweep, sweep_for_winners


def hardest_pairs(points: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The hardest positives stacked on the hardest negatives, and which rows have both.

    A row may be its own positive, at distance zero: no other positive is then any farther.
    """
    count = len(points)
    ordered, order = labels.sort(stable=True)
    starts = torch.searchsorted(ordered, labels)
    sizes = torch.searchsorted(ordered, labels, right=True) - starts
    anchors = (sizes > 1) & (sizes < count)
    if count == 0 or (points.is_cpu and not anchors.any()):
        return order.expand(2, -1), anchors
    points = points.detach().to(result_dtype(points))
    if points.is_cpu:
        return _on_cpu(points, labels, order, starts[order], sizes[order]), anchors
    batch = finite_copy(points).unsqueeze(0)
    positives = best_of_shortlist(batch, batch, lambda rows: labels[rows, None] != labels, sign=-1)
    negatives = best_of_shortlist(batch, batch, lambda rows: labels[rows, None] == labels)
    return torch.cat([positives, negatives]), anchors


def _on_cpu(points: Tensor, labels: Tensor, order: Tensor, starts: Tensor, sizes: Tensor) -> Tensor:
    """`order` sorts the rows by label; `starts` and `sizes` place each sorted row's label in it."""
    grouped = points.index_select(0, order)
    found = sweep_for_winners(
        grouped, grouped, lambda sweep: _search(sweep, starts, sizes), 2 * len(points)
    ).view(2, -1)
    del grouped
    pairs = torch.empty_like(found)
    pairs[:, order] = torch.where(found < 0, found, order[found])
    if pairs.min() < 0:
        points = finite_copy(points)
        exact = ExactSearch(points)
        exact.settle(pairs[0], points, -1, lambda rows: labels[rows, None] != labels)
        exact.settle(pairs[1], points, 1, lambda rows: labels[rows, None] == labels)
    return pairs


def _search(sweep: Sweep, starts: Tensor, sizes: Tensor) -> Tensor:
    farthest, nearest = sweep.row_tally(), sweep.row_tally()
    for rows, columns, tile, scratch in sweep.tiles():
        mirrored = rows != columns
        # Sorted by label, a tile's positives all lie in its bottom left corner, if it has any.
        top = max(rows.start, int(starts[columns.start]))
        if top < rows.stop:
            right = min(columns.stop, int(starts[rows.stop - 1] + sizes[rows.stop - 1]))
            low, left = slice(top, rows.stop), slice(columns.start, right)
            corner = tile[top - rows.start :, : right - columns.start]
            same = scratch[: corner.shape[0], : corner.shape[1]]
            torch.eq(starts[low, None].to(tile.dtype), starts[left].to(tile.dtype), out=same)
            scores = (1 - same).mul_(EXCLUDED).sub_(corner)
            corner.add_(same, alpha=EXCLUDED)
            if mirrored:
                farthest.offer(scores.T, left, low, same.T)
            farthest.offer(scores, low, left, scores)
        if mirrored:
            nearest.offer(tile.T, columns, rows, scratch.T)
        nearest.offer(tile, rows, columns, tile)
    return torch.cat([farthest.winners(), nearest.winners()])
