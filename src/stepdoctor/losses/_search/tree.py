"""The k-d tree search on a CPU, for the clouds that it suits."""

import torch
from torch import Tensor

from stepdoctor.losses._search.exact import first_copies

_MOST_DIMENSIONS = 12
# Below this, a sweep over all of the candidates costs less than a walk down the tree.
_FEWEST_CANDIDATES = 1024
_FEWEST_POINTS = 128
_LEAF = 16
_PROBES = 16
# A pair costs the tree about 15 times what it costs a sweep.
_MOST_VISITED = 1 / 15


def nearest_by_tree(points: Tensor, candidates: Tensor) -> Tensor | None:
    """Each point's nearest candidate, or None where a sweep would be faster."""
    if (
        points.shape[1] > _MOST_DIMENSIONS
        or len(candidates) < _FEWEST_CANDIDATES
        or len(points) < _FEWEST_POINTS
    ):
        return None
    from scipy.spatial import KDTree

    # A tree cannot split copies of a point, and would search them one by one.
    kept = (first_copies(candidates) == torch.arange(len(candidates), device="cpu")).nonzero()[:, 0]
    points, distinct = points.double(), candidates[kept].double()
    tree = KDTree(distinct.numpy(), leafsize=_LEAF, balanced_tree=False, compact_nodes=False)
    probes = points[:: len(points) // _PROBES]
    reach = torch.from_numpy(tree.query(probes.numpy())[0])
    visited = _leaves_in_reach(probes, reach, distinct[torch.from_numpy(tree.indices)]) * _LEAF
    if visited > _MOST_VISITED * len(candidates) + 4 * _LEAF:
        return None
    found = tree.query(points.numpy(), workers=torch.get_num_threads())[1]
    # Past 1e154 a square overflows, and the tree answers with one past its end.
    return kept[torch.from_numpy(found).clamp_max_(len(kept) - 1)]


def _leaves_in_reach(probes: Tensor, reach: Tensor, ordered: Tensor) -> float:
    """About how many leaves a query must open: those whose box is as close as its answer.

    That is nearly all of them in many dimensions, or for a cloud collapsed inside a hollow one.
    """
    leaves = ordered[: len(ordered) // _LEAF * _LEAF].unflatten(0, (-1, _LEAF))
    probes = probes.unsqueeze(1)
    gaps = torch.linalg.vector_norm(probes.clamp(leaves.amin(1), leaves.amax(1)) - probes, dim=2)
    return int((gaps <= reach.unsqueeze(1)).sum()) / len(probes)
