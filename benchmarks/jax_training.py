"""End-to-end training in JAX, plain and tuned. It imports neither PyTorch nor spenlib."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import optax

from benchmarks.peer_formulas import JAX, Y_DIM, energy_of, mixture_slope, per_input


class JaxTraining:
    """A randomized SPEN whose whole update, with its batch and its starts, is one `jit` call."""

    def __init__(self, kind: str, weights: Mapping[str, np.ndarray], k: int, rate: Any) -> None:
        self.kind, self.k = kind, k
        self.optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate))
        parameters = {name: jax.numpy.array(value) for name, value in weights.items()}
        self.state = parameters, self.optimizer.init(parameters), jax.random.key(0)

    def _loss(self, p: Any, x: Any, y: Any, start: Any) -> Any:
        first, energy = per_input(self.kind, p, x), energy_of(self.kind, JAX, p)

        def costs(point: Any) -> Any:
            for step_size in jax.numpy.exp(p["log_step_sizes"]):
                point = point - step_size * jax.grad(lambda y: energy(first, y).sum())(point)
            return ((point[:, None] - y[:, :, None]) ** 2).sum(-1)

        # With one target, only the winner is back-propagated, as in spenlib.
        if y.shape[1] == 1:
            start = jax.numpy.take_along_axis(start, costs(start).argmin(-1, keepdims=True), 1)
        return costs(start).min(-1).mean()

    @functools.partial(jax.jit, static_argnums=(0, 4))
    def _update(self, state: Any, x: Any, y: Any, batch: int) -> Any:
        p, moments, key = state
        key, for_rows, for_starts = jax.random.split(key, 3)
        rows = jax.random.randint(for_rows, (batch,), 0, len(x))
        start = jax.random.uniform(for_starts, (batch, self.k, Y_DIM))
        loss, gradient = jax.value_and_grad(self._loss)(p, x[rows], y[rows], start)
        updates, moments = self.optimizer.update(gradient, moments)
        return (optax.apply_updates(p, updates), moments, key), loss

    def value_and_grad(self, x: Any, y: Any, start: Any) -> Any:
        """Return the loss and its gradient at the present weights."""
        return jax.jit(jax.value_and_grad(self._loss))(self.state[0], x, y, start)

    def run(self, x: np.ndarray, y: np.ndarray, batch: int, steps: int) -> float:
        """Make updates without waiting for any but the last, and return its loss."""
        data = jax.numpy.array(x), jax.numpy.array(y)
        for _ in range(steps):
            self.state, loss = self._update(self.state, *data, batch)
        return float(loss)

    @functools.partial(jax.jit, static_argnums=(0, 4, 5))
    def _updates(self, state: Any, x: Any, y: Any, batch: int, steps: int) -> Any:
        return jax.lax.scan(lambda now, _: self._update(now, x, y, batch), state, length=steps)

    def scan(self, x: np.ndarray, y: np.ndarray, batch: int, steps: int) -> float:
        """Make all the updates in one compiled loop, and return the last loss."""
        data = jax.numpy.array(x), jax.numpy.array(y)
        self.state, losses = self._updates(self.state, *data, batch, steps)
        return float(losses[-1])


class TunedMixture(JaxTraining):
    """The GMM with its slope in closed form, the batch as the last axis, and a scanned descent.

    The same changes make the hypernetwork slower, so it has no such class.
    """

    def _loss(self, p: Any, x: Any, y: Any, start: Any) -> Any:
        means = jax.numpy.moveaxis(per_input("gmm", p, x), 0, -1)[:, :, None]

        def step(point: Any, step_size: Any) -> Any:
            return point - step_size * mixture_slope(p["log_sigma"], means, point), None

        ends, _ = jax.lax.scan(step, start.T, jax.numpy.exp(p["log_step_sizes"]))
        # Python's sum writes the short axis out term by term, which XLA runs faster.
        costs: Any = sum((ends[:, :, None] - y.T[:, None]) ** 2)
        return costs.min(0).mean()
