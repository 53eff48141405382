"""Effective draws for each gradient: the default sampler beside window-adapted NUTS.

These are counts, so they do not depend on the machine or its load. Both sides run the same number
of chains from the same starts, in float32. NUTS adapts each chain alone, as BlackJAX does.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import blackjax
import jax
import numpy as np
import torch
from arviz_stats.base import array_stats
from torch import Tensor

import spenlib as sl
from spenlib.randomness import seeded

CHAINS, DRAWS, NUTS_WARMUP = 8, 1000, 1000


class Target(NamedTuple):
    """An energy of y (..., D), written for either array library, `torch` or `jax.numpy`."""

    dim: int
    energy: Callable[[Any, Any], Any]


class Run(NamedTuple):
    """Draws (draws, K, D), and the gradients that all chains took before and for them."""

    draws: np.ndarray
    warmup_gradients: int
    gradients: int


def gaussian(covariance: np.ndarray) -> Target:
    """Return a centred Gaussian."""
    root = np.linalg.cholesky(np.linalg.inv(covariance)).astype(np.float32)
    return Target(len(root), lambda ops, y: ((y @ ops.asarray(root)) ** 2).sum(-1) / 2)


def rotated(scales: np.ndarray) -> Target:
    """Return a Gaussian with these standard deviations along random directions."""
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(len(scales),) * 2))[0]
    return gaussian(axes * scales**2 @ axes.T)


def logistic(rows: int, dim: int) -> Target:
    """Return the posterior of a logistic regression on correlated features of mixed scales."""
    rng = np.random.default_rng(0)
    features = (rng.normal(size=(rows, dim)) + rng.normal(size=(rows, 1))) * np.logspace(-1, 1, dim)
    logits = features @ (rng.normal(size=dim) / features.std(0) / dim**0.5)
    signed = (features.T * np.sign(logits + rng.logistic(size=rows))).astype(np.float32)

    def energy(ops: Any, y: Any) -> Any:
        margins = y @ ops.asarray(signed)
        return ops.logaddexp(ops.zeros_like(margins), -margins).sum(-1) + (y**2).sum(-1) / 50

    return Target(dim, energy)


def banana(ops: Any, y: Any) -> Any:
    """Return the energy of N(0, 10²) by N(0, 1), bent into a parabola."""
    return y[..., 0] ** 2 / 200 + (y[..., 1] - 0.03 * (y[..., 0] ** 2 - 100)) ** 2 / 2


TARGETS = {
    "scales 1 and 100": gaussian(np.diag([1.0, 100**2])),
    "50 scales from 0.1 to 10": gaussian(np.diag(np.logspace(-1, 1, 50) ** 2)),
    "correlation 0.999": gaussian(np.array([[1, 0.999], [0.999, 1]])),
    "20 rotated scales from 0.1 to 10": rotated(np.logspace(-1, 1, 20)),
    "logistic regression": logistic(200, 10),
    "Student t": Target(10, lambda ops, y: 3 * ops.log1p(y**2 / 5).sum(-1)),
    "banana": Target(2, banana),
}


def ours(target: Target, start: np.ndarray, seed: int) -> Run:
    """Run `sample_hmc` at its defaults, counting the points at which it takes a gradient."""
    counts: list[int] = []

    def energy(x: Tensor, y: Tensor) -> Tensor:
        counts[-1] += y.shape[:2].numel() * y.requires_grad
        return target.energy(torch, y)

    # The same seed repeats the warm-up, so the difference is the cost of all draws but one.
    for draws in 1, DRAWS + 1:
        counts.append(0)
        kept, _ = sl.sample_hmc(
            energy, torch.zeros(1, 1), torch.tensor(start)[None], draws, generator=seeded(seed)
        )
    return Run(kept[1:, 0].numpy(), counts[0], counts[1] - counts[0])


def nuts(target: Target, diagonal: bool) -> Callable[[np.ndarray, int], Run]:
    """Compile BlackJAX's NUTS after its window adaptation; each leapfrog step is one gradient."""

    def log_density(y: Any) -> Any:
        return -target.energy(jax.numpy, y)

    def chain(key: Any, y: Any) -> Any:
        first, second = jax.random.split(key)
        adaptation = blackjax.window_adaptation(
            blackjax.nuts, log_density, is_mass_matrix_diagonal=diagonal
        )
        (state, parameters), history = adaptation.run(first, y, NUTS_WARMUP)
        kernel = blackjax.nuts(log_density, **parameters)

        def move(state: Any, key: Any) -> Any:
            state, info = kernel.step(key, state)
            return state, (state.position, info.num_integration_steps)

        _, (draws, steps) = jax.lax.scan(move, state, jax.random.split(second, DRAWS))
        return draws, history.info.num_integration_steps.sum(), steps.sum()

    chains = jax.jit(jax.vmap(chain))

    def run(start: np.ndarray, seed: int) -> Run:
        draws, early, late = chains(jax.random.split(jax.random.key(seed), len(start)), start)
        return Run(np.asarray(draws).swapaxes(0, 1), int(early.sum()), int(late.sum()))

    return run


def score(run: Run) -> dict[str, float]:
    """Return the worst axis's bulk effective draws, in all and for each gradient.

    Draws that alternate about the mean have more than their number, so squares are scored too.
    """
    row: dict[str, float] = {"warmup_gradients": run.warmup_gradients, "gradients": run.gradients}
    values = run.draws.astype(float).transpose(2, 1, 0)
    centred = values - values.mean((1, 2), keepdims=True)
    for name, series in ("ess", values), ("squares_ess", centred**2):
        row[name] = least = float(array_stats.ess(series).min())
        row[f"{name}_per_gradient"] = least / run.gradients
        row[f"{name}_per_gradient_with_warmup"] = least / (run.gradients + run.warmup_gradients)
    return row


def rows(
    targets: Iterable[str] = tuple(TARGETS), seeds: Iterable[int] = range(3)
) -> Iterator[dict[str, object]]:
    """Yield a row for each target, seed and sampler."""
    for name in targets:
        target = TARGETS[name]
        peers = {"NUTS, diagonal": nuts(target, True), "NUTS, dense": nuts(target, False)}
        for seed in seeds:
            start = np.random.default_rng(seed).normal(size=(CHAINS, target.dim)).astype(np.float32)
            runs = {"spenlib": ours(target, start, seed)}
            runs |= {sampler: peer(start, seed) for sampler, peer in peers.items()}
            for sampler, run in runs.items():
                yield {"target": name, "seed": seed, "sampler": sampler, **score(run)}
