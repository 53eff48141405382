"""Other ways to solve an inverse problem. Each is fitted, and then gives k designs an outcome.

Those that need a learned forward model share the estimator's, so that they differ only in the
way that they use it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree
from sklearn.cluster import KMeans
from torch import Generator, Tensor, distributions, nn

import spenlib as sl
from spenlib.randomness import normal, perceptron, uniform

Solver = Callable[[np.ndarray, int], np.ndarray]
K, WIDTH, STEPS, ADJOINT_STEPS = 8, 64, 4000, 300
# The rows for which Neural Adjoint's starts descend together, few enough to stay in the cache.
_ROWS = 2048


class Problem(NamedTuple):
    """What every method is given: the training pairs, and the estimator fitted to them."""

    X: np.ndarray
    y: np.ndarray
    estimator: Any
    generator: Generator

    def standard(self, X: np.ndarray) -> Tensor:
        """Standardise outcomes."""
        return torch.tensor((X - self.X.mean(0)) / self.X.std(0)).float()

    def train(self, model: nn.Module, y: Tensor, rate: float, **options: Any) -> None:
        """Train on nine tenths of the rows, and keep the weights that do best on the rest."""
        parts = [part.tensor_split([len(y) // 10]) for part in (self.standard(self.X), y.float())]
        held, data = zip(*parts, strict=True)
        options |= {"steps": STEPS, "batch_size": 256, "learning_rate": rate, "progress": False}
        sl.train(model, data, validation=held, generator=self.generator, **options)


class _Tandem(nn.Module):
    """K heads, with a penalty on the residuals that a forward model gives them."""

    def __init__(self, problem: Problem) -> None:
        super().__init__()
        X, y = problem.X, problem.y
        centres = torch.tensor(KMeans(K, n_init=1, random_state=0).fit(y).cluster_centers_).float()
        # The heads are tuned in the designs' own units, but for launch speeds, far from 0.
        low, high = centres.double().aminmax(dim=0)
        far = (low + high).abs().max() / 2 > 3
        region = sl.Gaussian((low + high) / 2, (high - low).max()) if far else sl.Gaussian()
        options: Any = {"centres": centres, "region": region, "generator": problem.generator}
        self.heads = sl.KHeads(X.shape[1], y.shape[1], K, WIDTH, **options)
        learned, mean, std = problem.estimator.forward_model(), X.mean(0), X.std(0)
        self.outcomes = lambda y: (learned(y) - y.new_tensor(mean)) / y.new_tensor(std)
        self.unit = float(y.var(0).mean())

    def loss(
        self, x: Tensor, y: Tensor, *, generator: Generator, pull: float, relax: float = 0.0
    ) -> Tensor:
        designs = self.heads.train()(x)
        loss = sl.oracle_cost(designs, y, relax=relax) / self.unit
        return loss + pull * (self.outcomes(designs) - x[:, None]).square().mean() if pull else loss


def tandem(problem: Problem, pull: float, rate: float = 1e-2) -> Solver:
    """Train K heads on the Oracle-K cost and, from halfway, on the learned residual too."""
    model = _Tandem(problem)

    def options(done: float) -> dict[str, float]:
        return {"pull": pull * max(2 * done - 1, 0), "relax": 0.05 * max(1 - 4 * done, 0)}

    problem.train(model, torch.tensor(problem.y), rate, loss_options=options)
    return lambda X, k: model.heads.eval()(problem.standard(X)).double().numpy()


def heads(problem: Problem, rate: float) -> Solver:
    """Train K heads on the Oracle-K cost alone."""
    return tandem(problem, 0.0, rate)


class _Mixture(nn.Module):
    """A network that outputs a mixture of Gaussians with independent axes."""

    def __init__(self, x_dim: int, y_dim: int, components: int, generator: Generator) -> None:
        super().__init__()
        self.components, outputs = components, components * (1 + 2 * y_dim)
        self.network = perceptron(x_dim, WIDTH, WIDTH, outputs, generator=generator)
        self.centres = normal((components, y_dim), torch.empty(0), generator)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        outputs = self.network(x).unflatten(-1, (self.components, -1))
        means, spreads = outputs[..., 1:].chunk(2, -1)
        return outputs[..., 0].log_softmax(-1), means + self.centres, (spreads - 1).exp() + 1e-3

    def loss(self, x: Tensor, y: Tensor, *, generator: Generator) -> Tensor:
        log_weights, means, spreads = self(x)
        each = distributions.Normal(means, spreads, validate_args=False).log_prob(y[:, None])
        return -(log_weights + each.sum(-1)).logsumexp(-1).mean()


def mixture(problem: Problem, components: float) -> Solver:
    """Fit a mixture density network by likelihood, and draw from it."""
    mean, std, generator = problem.y.mean(0), problem.y.std(0), problem.generator
    model = _Mixture(problem.X.shape[1], len(mean), int(components), generator)
    problem.train(model, torch.tensor((problem.y - mean) / std), 1e-2)

    @torch.no_grad()
    def solve(X: np.ndarray, k: int) -> np.ndarray:
        log_weights, *parts = model(problem.standard(X))
        chosen = torch.multinomial(log_weights.exp(), k, True, generator=generator)[..., None]
        means, spreads = (part.take_along_dim(chosen, 1) for part in parts)
        return mean + std * (means + spreads * normal(means.shape, means, generator)).numpy()

    return solve


def adjoint(problem: Problem, rate: float, starts: Solver | None = None) -> Solver:
    """Neural Adjoint: Adam with a penalty for leaving the data's range.

    It begins at `starts` or, by default, at uniform points of that range.
    """
    learned = problem.estimator.forward_model()
    low, high = torch.tensor(problem.estimator.bounds_).float()
    middle, half, std = (low + high) / 2, (high - low) / 2, torch.tensor(problem.X.std(0)).float()

    def descend(x: Tensor, k: int) -> Tensor:
        if starts:
            u = (torch.tensor(starts(x.numpy(), k)).float() - middle) / half
        else:
            u = 2 * uniform((len(x), k, len(low)), x, problem.generator) - 1
        adam = torch.optim.Adam([u.requires_grad_()], rate, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, ADJOINT_STEPS)
        for _ in range(ADJOINT_STEPS):
            adam.zero_grad()
            misses = ((learned(middle + half * u) - x[:, None]) / std).square().mean(-1)
            (misses + 10 * (u.abs() - 1).relu().mean(-1)).sum().backward()
            adam.step()
            schedule.step()
        return middle + half * u.detach()

    def solve(X: np.ndarray, k: int) -> np.ndarray:
        parts = torch.tensor(X).float().split(_ROWS // k)
        return torch.cat([descend(x, k) for x in parts]).double().numpy()

    return solve


def adjoint_from_rows(problem: Problem, rate: float) -> Solver:
    """Neural Adjoint from the designs of the training rows with the nearest outcomes."""
    return adjoint(problem, rate, nearest(problem))


def nearest(problem: Problem) -> Solver:
    """Return the designs of the training rows with the nearest outcomes."""
    tree = KDTree(problem.standard(problem.X))
    return lambda X, k: problem.y[tree.query(problem.standard(X), k)[1]]


def scattered(problem: Problem) -> Solver:
    """Return the designs of random training rows, which are draws from the prior."""
    random = np.random.default_rng(problem.generator.initial_seed())
    return lambda X, k: problem.y[random.integers(len(problem.y), size=(len(X), k))]


def then_descent(problem: Problem, starts: Solver) -> Solver:
    """Use another method's answers as the starts of the estimator's Gauss-Newton descent."""
    return lambda X, k: problem.estimator.predict(X, k, start=starts(X, k))
