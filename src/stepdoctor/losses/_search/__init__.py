"""Finds which rows are nearest or farthest. Only indices come out, and no graph is built.

On a CPU, `tree`, `sweep` or `small_batch` does the bulk of the work, and `exact` settles what
rounding leaves in doubt. That takes decisions on the host, so every other device uses `shortlist`,
which takes none.
"""

from stepdoctor.losses._search.hardest import hardest_pairs
from stepdoctor.losses._search.nearest import nearest_partners, padding_mask

__all__ = ["hardest_pairs", "nearest_partners", "padding_mask"]
