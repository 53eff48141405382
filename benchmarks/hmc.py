"""35 HMC trajectories of 5 leapfrog steps, for K chains on each of B inputs."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import blackjax
import jax
import numpy as np
import torch
from torch import Tensor
from torchebm.core import BaseModel
from torchebm.samplers import HamiltonianMonteCarlo

import spenlib as sl
from benchmarks.harness import Case, Work
from benchmarks.models import TORCH, build, to_jax
from benchmarks.peer_formulas import JAX, X_DIM, Y_DIM, energy_of, mixture_slope, per_input
from spenlib.randomness import seeded

WARMUP, DRAWS, STEPS, STEP_SIZE = 25, 10, 5, 0.02
# XLA runs many chains of the GMM twice as fast in pieces of about this many.
PIECE = 256


def log_density(kind: str, p: Any, first: Any, closed_form: bool) -> Callable[[Any], Any]:
    """Return the log density of one chain's y (D,), with JAX's slope or the GMM's closed form."""

    def value(y: Any) -> Any:
        return -energy_of(kind, JAX, p)(first, y[None])[0]

    if not closed_form:
        return value
    custom = jax.custom_vjp(value)
    custom.defvjp(
        lambda y: (value(y), mixture_slope(p["log_sigma"], first, y)),
        lambda slope, weight: (-weight * slope,),
    )
    return custom


@functools.partial(jax.jit, static_argnums=(0, 1))
def in_blackjax(kind: str, tuned: bool, p: Any, x: Any, start: Any, key: Any) -> Any:
    """Return the ends of all the chains, from one compiled loop.

    Tuned, it takes the chains in pieces, and for the GMM it has the slope in closed form and the
    chains as the last axis. Those two make the hypernetwork slower.
    """
    closed_form, k = tuned and kind == "gmm", start.shape[1]

    def chain(first: Any, y: Any, key: Any) -> Any:
        density = log_density(kind, p, first, closed_form)
        kernel = blackjax.hmc(density, STEP_SIZE, jax.numpy.ones(Y_DIM), STEPS)
        keys = jax.random.split(key, WARMUP + DRAWS)
        end, _ = jax.lax.scan(lambda s, key: (kernel.step(key, s)[0], None), kernel.init(y), keys)
        return end.position

    def piece(first: Any, start: Any, keys: Any) -> Any:
        if not closed_form:
            return jax.vmap(jax.vmap(chain, (None, 0, 0)))(first, start, keys)
        means, flat = jax.numpy.moveaxis(first.repeat(k, 0), 0, -1), start.reshape(-1, Y_DIM)
        return jax.vmap(chain, (-1, -1, 0), -1)(means, flat.T, keys.ravel()).T

    parts = per_input(kind, p, x), start, jax.random.split(key, start.shape[:2])
    if not tuned:
        return piece(*parts)
    size = max(n for n in range(1, PIECE // k + 1) if len(x) % n == 0)
    pieces = [part.reshape(-1, size, *part.shape[1:]) for part in parts]
    return jax.lax.map(lambda one: piece(*one), pieces)


def case(kind: str, batch: int, k: int, width: int, device: str = "cpu") -> Case:
    """Return our interfaces, the peers, and a check that all sample one energy alike."""
    g = seeded(0)
    x, start = torch.randn(batch, X_DIM, generator=g), torch.rand(batch, k, Y_DIM, generator=g)
    energy = build(kind, width, g).to(device)
    x, start, g = x.to(device), start.to(device), torch.Generator(device).manual_seed(0)
    weights = {name: value.detach() for name, value in energy.named_parameters()}
    params = {name: to_jax(value) for name, value in weights.items()}
    first, plain = per_input(kind, weights, x), energy_of(kind, TORCH, weights)

    def ours(compile: bool, warmup: int = WARMUP) -> Tensor:
        options: Any = {"step_size": STEP_SIZE, "compile": compile, "generator": g}
        return sl.sample_hmc(energy, x, start, WARMUP + DRAWS - warmup, warmup, **options)[0][-1]

    class Model(BaseModel):
        """The peer gets the work on x for free."""

        def forward(self, y: Tensor) -> Any:
            return plain(first, y.view(start.shape)).flatten()

    sampler = HamiltonianMonteCarlo(
        Model(device=device), step_size=STEP_SIZE, n_leapfrog_steps=STEPS, device=device
    )

    def torchebm() -> Any:
        return sampler.sample(start.view(-1, Y_DIM), n_steps=WARMUP + DRAWS, generator=g)

    arguments = params, to_jax(x), to_jax(start), jax.random.key(0)
    peers: dict[str, Work] = {
        "torchebm": torchebm,
        "plain BlackJAX": lambda: in_blackjax(kind, False, *arguments).block_until_ready(),
        "tuned BlackJAX": lambda: in_blackjax(kind, True, *arguments).block_until_ready(),
    }

    def check() -> None:
        y = start.clone().requires_grad_()
        expected = energy(x, y).detach().cpu()
        slopes = torch.autograd.grad(energy(x, y).sum(), y)[0].cpu()
        np.testing.assert_allclose(plain(first, start).cpu(), expected, atol=1e-4)
        for item, closed_form in itertools.product(range(2), {False, kind == "gmm"}):
            density = log_density(kind, params, to_jax(first[item]), closed_form)
            value, slope = jax.vmap(jax.value_and_grad(density))(to_jax(start[item]))
            np.testing.assert_allclose(-value, expected[item], atol=1e-4)
            np.testing.assert_allclose(-slope, slopes[item], atol=1e-3)
        # The peers do not adapt. At their step size, the chains must end at the same mean energy.
        ends = [ours(False, 0), ours(True, 0), *(peer() for peer in peers.values())]
        levels = [
            plain(first, torch.from_dlpack(end).to(start).view(start.shape)).cpu() for end in ends
        ]
        for level in levels[1:]:
            gap = level - levels[0]
            np.testing.assert_array_less(gap.mean().abs(), 5 * gap.std() / gap.numel() ** 0.5)

    return {"eager": lambda: ours(False), "compiled": lambda: ours(True)}, peers, check
