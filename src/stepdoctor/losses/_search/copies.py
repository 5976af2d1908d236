"""Finds duplicate points."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def first_copies(points: NDArray[Any]) -> NDArray[np.intp]:
    """For each row, the index of the first row equal to it, or rarely its own."""
    rows = np.arange(len(points))
    # Sorting one projection is far quicker than sorting rows. A collision only hides a copy.
    keys = np.einsum("ij,j->i", points, np.sin(np.sqrt(np.arange(points.shape[1]) + 2)))
    ordered = np.sort(keys)
    if (ordered[1:] != ordered[:-1]).all():
        return rows
    _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
    return np.where((points == points[firsts[groups]]).all(1), firsts[groups], rows)
