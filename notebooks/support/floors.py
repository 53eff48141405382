"""The least Oracle-K cost that any predictor can reach on the two-cluster data.

Up to a rigid motion, an input's distribution depends only on the distance between its two modes.
Each floor is therefore computed at a few quantiles of that distance, and averaged.
"""

from statistics import fmean

import torch
from sklearn.cluster import KMeans
from torch import Tensor
from torch.quasirandom import SobolEngine

import spenlib as sl
from spenlib.datasets import ConditionalMixture
from spenlib.experiments.clusters import MIXTURE, held_out

_QUANTILES = 8


def _separations(mixture: ConditionalMixture, x: Tensor) -> list[float]:
    distances = mixture.means(x.cpu()).diff(dim=1).norm(dim=-1).flatten().sort().values
    return [float(part.mean()) for part in distances.chunk(_QUANTILES)]


def centred_targets(separation: float, sigma: float, count: int, seed: int) -> Tensor:
    """Draw evenly spread samples, with the modes on the first axis either side of the origin."""
    unit = SobolEngine(3, scramble=True, seed=seed).draw(count)
    points = sl.Gaussian(0, sigma).from_unit(unit[:, :2])
    points[:, 0] += separation * ((unit[:, 2] < 0.5).float() - 0.5)
    return points


def best_points(separation: float, sigma: float, k: int) -> tuple[float, Tensor]:
    """Return the cost of the best K points on fresh samples, and those points, by k-means."""
    fitted, fresh = (centred_targets(separation, sigma, 8192, seed) for seed in (0, 1))
    found = KMeans(k, n_init=8, random_state=0).fit(fitted.numpy())
    centres = torch.tensor(found.cluster_centers_)
    return float(sl.oracle_cost(centres[None], fresh[None])), centres


def best_points_floor(mixture: ConditionalMixture, x: Tensor, k: int = 8) -> float:
    """Return the mean cost of the best K points."""
    return fmean(best_points(one, mixture.sigma, k)[0] for one in _separations(mixture, x))


def rank_points(points: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Order G points by distance from each target. Returns the steps in cost, and the order."""
    costs, order = torch.cdist(targets, points).square().sort()
    return costs.diff(prepend=costs.new_zeros(len(costs), 1)), order


def expected_minimum(probabilities: Tensor, increments: Tensor, order: Tensor, k: int) -> Tensor:
    """Return the exact Oracle-K cost of K independent draws from a distribution on G points.

    The cost passes each step exactly when all K draws fall on that point or a farther one.
    """
    farther = probabilities.expand(len(order), -1).gather(1, order).flip(1).cumsum(1).flip(1)
    return (increments * farther**k).sum(1).mean()


def best_draws(separation: float, sigma: float, k: int) -> tuple[float, Tensor, Tensor]:
    """Return the least cost of K independent draws from a grid, the grid, and its probabilities."""
    # The problem is convex and has two mirror symmetries, so one quadrant describes it all.
    margin = 3 * sigma
    across = torch.linspace(0, separation / 2 + margin, 20)
    quadrant = torch.cartesian_prod(across, torch.linspace(0, margin, 10))
    signs = torch.tensor([[1, 1], [1, -1], [-1, 1], [-1, -1]])
    points = (signs[:, None] * quadrant).flatten(0, 1)
    fitted, fresh = (
        rank_points(points, centred_targets(separation, sigma, count, seed).abs())
        for seed, count in enumerate((512, 4096))
    )
    logits = torch.zeros(len(quadrant), requires_grad=True)
    adam = torch.optim.Adam([logits], 0.3, betas=(0.7, 0.9), eps=1e-12)
    for _ in range(60):
        adam.zero_grad()
        expected_minimum(logits.repeat(4).softmax(0), *fitted, k).backward()
        adam.step()
    probabilities = logits.detach().repeat(4).softmax(0)
    return float(expected_minimum(probabilities, *fresh, k)), points, probabilities


def independent_floor(mixture: ConditionalMixture, x: Tensor, k: int = 8) -> float:
    """Return the mean cost of the best K independent draws from any distribution."""
    return fmean(best_draws(one, mixture.sigma, k)[0] for one in _separations(mixture, x))


def for_test_inputs(
    k: int = 8, noise: float = MIXTURE.sigma, device: str = "cpu"
) -> dict[str, float]:
    """Return both floors for the test inputs of Table 1. They are always computed on the CPU."""
    mixture, (x, _) = ConditionalMixture(sigma=noise), held_out("test")
    return {
        "best points": best_points_floor(mixture, x, k),
        "independent draws": independent_floor(mixture, x, k),
    }
