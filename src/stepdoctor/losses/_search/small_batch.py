"""The hardest pairs of a batch whose distances fit in a CPU's cache.

At this size the time goes into starting operations, which NumPy does several times faster.
"""

import numpy as np
import torch
from torch import Tensor

from stepdoctor.losses._search.products import rounding_rate

MOST_ROWS = 384


def hardest_in_small_batch(points: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """As `hardest_pairs`, but with -1 for an anchor's partner that rounding leaves in doubt."""
    count, dimensions = points.shape
    ids, rows = labels.numpy(), np.arange(count)
    same = np.flatnonzero(ids[:, None] == ids)
    sizes = np.bincount(same // count)
    anchors = (sizes > 1) & (sizes < count)

    # Half of each squared distance, less the row's own norm: negated for positives, then as it is.
    scores = points.new_empty(2, count, count)
    centred = points - points.mean(0)
    torch.mm(centred, centred.T, out=scores[1])
    both = scores.numpy()
    positives, negatives = both.reshape(2, -1)
    # An overflow or a NaN fails the last comparison, and so is left in doubt.
    with np.errstate(all="ignore"):
        halves = both[1].diagonal() / 2
        np.subtract(halves, both[1], out=both[1])
        positives.fill(np.inf)
        positives[same] = -negatives[same]
        negatives[same] = np.inf

        pairs = both.argmin(2)
        winners = (((0,), (1,)), rows, pairs)
        lowest = both[winners]
        both[winners] = np.inf
        slack = rounding_rate(dimensions, points.dtype) * (2 * halves + np.abs(lowest))
        sure = scores.amin(2).numpy() > lowest + slack + dimensions * np.finfo(both.dtype).tiny
    pairs[anchors & ~sure] = -1
    return torch.from_numpy(pairs), torch.from_numpy(anchors)
