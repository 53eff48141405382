"""Starts for the requests that the heads were not trained for: a constraint, or a free outcome.

The heads share out all the solutions, so a cap would push each head beyond it onto its limit. Their
job is done anew here, by k-means on a sample of the solutions that are allowed. A centroid of such
solutions lies inside a cap, and not on it.
"""

import copy

import numpy as np
import torch
from sklearn.cluster import k_means
from torch import Tensor

from spenlib.descent.constraints import Projection
from spenlib.estimators.inverse.search import SAME, Search, misses

# The sample has so many solutions for each start, and at least as many as eight starts would get.
# That is enough for k-means to cover the book's arm task as well as the heads do.
_EACH, _FEWEST = 32, 256
# No sampled solution meets an equality, so one in this many, the nearest to it, stand in.
_ONE_IN = 8
# The most solutions that are sampled at a time, which bounds the memory.
_MOST = 2**14


def spread_starts(search: Search, rows: Tensor, k: int, weights: Tensor) -> Tensor:
    """Return k starts (B, k, D) that are spread over the allowed solutions of ``x[rows]``.

    `weights` (D,) says how much each axis of a design counts in a distance.
    """
    size, starts = max(_EACH * k, _FEWEST), []
    # The sample comes from the surrogate, because the user's forward model may be slow.
    plain = copy.copy(search)
    plain.given = plain.constraint = None
    for part in rows.split(_MOST // size + 1):
        sample = plain.descend(part, search.model.neighbours(search.x[part], 0, size), brief=True)
        faults = torch.where(misses(sample.residuals.square(), search.tolerance), torch.inf, 0)
        if search.constraint:
            # The number of violations counts first, so that a cap holds beside an equality.
            violations = search.constraint(part.repeat_interleave(size))
            y = sample.designs.flatten(0, 1)[:, None]
            faults += violations(y)[0].count_nonzero(-1).view(-1, size)
            faults += Projection(violations).distance(y).tanh().view(-1, size)
        for designs, allowed in zip(sample.by(faults).designs, faults == 0, strict=True):
            count = max(int(allowed.sum()), k) if allowed.any() else size // _ONE_IN
            starts.append(_centroids(designs[:count], k, weights / weights.max()))
    return torch.stack(starts)


def _centroids(designs: Tensor, k: int, weights: Tensor) -> Tensor:
    """Return k centroids of designs (N, D), with repeats if fewer than k of them differ."""
    points = ((designs / SAME).round().unique(dim=0) * SAME * weights).numpy()
    centroids = k_means(points, min(k, len(points)), n_init=1, random_state=0)[0]
    return torch.from_numpy(np.resize(centroids, (k, len(weights)))) / weights
