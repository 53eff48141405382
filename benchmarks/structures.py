"""The loss on matchings, forward and backward, and whole runs with a loss on top-k sets."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyepo
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

import spenlib as sl
from benchmarks.harness import Case
from notebooks.support import neighbours, records
from spenlib.randomness import seeded

EPSILON = -12.0


def _gradient(scores: Tensor, loss: Callable[[], Tensor]) -> Callable[[], Tensor]:
    return lambda: torch.autograd.grad(loss(), scores)[0]


def _ours(scores: Tensor, costs: Tensor, structure: Any, samples: int) -> dict[str, Any]:
    module = sl.DirectLoss(structure, 1.0, EPSILON, samples)
    return {
        "function": _gradient(
            scores,
            lambda: sl.direct_loss(
                scores, costs, structure, 1.0, EPSILON, samples, generator=seeded(1)
            ),
        ),
        "module": _gradient(scores, lambda: module(scores, costs, generator=seeded(1))),
    }


def matching(kind: str, batch: int, size: int, samples: int) -> Case:
    """The direct-loss step on "random" scores, or on scores that partly know how to sort."""
    g = seeded(0)
    numbers = torch.rand(batch, size, generator=g)
    costs = 1 - torch.eye(size)[numbers.argsort().argsort()]
    scores = torch.randn(batch, size, size, generator=g)
    if kind == "sorting":
        scores = -size * (numbers[..., None] - torch.linspace(0, 1, size)).square()
    scores.requires_grad_()

    def noise() -> Tensor:
        return -(-torch.rand(samples, batch, size, size, generator=seeded(1)).log()).log()

    def solve(values: Tensor) -> Tensor:
        matrices = values.view(-1, size, size).numpy()
        columns = np.stack([linear_sum_assignment(one, maximize=True)[1] for one in matrices])
        return torch.zeros_like(values).scatter_(
            -1, torch.from_numpy(columns).view(samples, batch, size, 1), 1
        )

    def scipy_loop() -> Tensor:
        perturbed = scores.detach() + noise()
        best, shifted = solve(perturbed), solve(perturbed + EPSILON * costs)
        return (scores * (shifted - best).mean(0)).sum() / (EPSILON * batch)

    class Assignment(pyepo.model.opt.optModel):
        def _getModel(self) -> Any:  # noqa: N802
            self.modelSense = pyepo.EPO.MAXIMIZE
            return None, range(size * size)

        def setObj(self, values: Any) -> None:  # noqa: N802
            self.values = values.reshape(size, size)

        def solve(self) -> Any:
            chosen = linear_sum_assignment(self.values, maximize=True)
            solution = np.zeros_like(self.values)
            solution[chosen] = 1
            return solution.ravel(), self.values[chosen].sum()

    class Gumbel:
        """The same noise as the other sides, and cheaper than PyEPO's own."""

        def sample(self, **_: object) -> Tensor:
            return noise().flatten(2).transpose(0, 1)

    # PyEPO steps by lambd times the gradient of the batch mean.
    imle = pyepo.func.implicitMLE(Assignment(), samples, 1.0, -EPSILON * batch, Gumbel())
    peers = {
        "PyEPO": _gradient(
            scores, lambda: (imle(scores.flatten(1)) * costs.flatten(1)).sum() / batch
        ),
        "SciPy loop": _gradient(scores, scipy_loop),
    }
    ours = _ours(scores, costs, sl.Matching(), samples)

    def check() -> None:
        expected = ours["function"]()
        for side in (ours | peers).values():
            np.testing.assert_allclose(side(), expected, atol=1e-6)

    return ours, dict(peers), check


def neighbour_runs() -> Iterator[dict[str, object]]:
    """Yield the time and accuracy of whole k-NN runs on the digits, each method as tuned."""
    tuning = pd.read_csv(records.RECORDED / "knn_tuning.csv")
    best = tuning.loc[tuning.groupby("method").accuracy.idxmax()].set_index("method").scale
    neighbours.trial("NeuralSort", "digits", steps=5)
    for seed in range(3):
        for method in ("direct, σ = 1", "NeuralSort", "stochastic NeuralSort"):
            start = time.perf_counter()
            row = neighbours.trial(method, "digits", scale=float(best[method]), seed=seed)
            yield {"method": method, "seed": seed, "seconds": time.perf_counter() - start} | row
