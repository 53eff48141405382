"""35 HMC trajectories of 5 leapfrog steps, for K chains on each of B inputs."""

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
from benchmarks.peer_formulas import JAX, X_DIM, Y_DIM, energy_of, per_input
from spenlib.randomness import seeded

WARMUP, DRAWS, STEPS, STEP_SIZE = 25, 10, 5, 0.02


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

    @jax.jit
    def chains(p: Any, x: Any, start: Any, key: Any) -> Any:
        def chain(first: Any, y: Any, key: Any) -> Any:
            kernel = blackjax.hmc(
                lambda y: -energy_of(kind, JAX, p)(first, y[None])[0],
                STEP_SIZE,
                jax.numpy.ones(Y_DIM),
                STEPS,
            )
            keys = jax.random.split(key, WARMUP + DRAWS)
            end, _ = jax.lax.scan(
                lambda s, key: (kernel.step(key, s)[0], None), kernel.init(y), keys
            )
            return end.position

        keys = jax.random.split(key, (batch, k))
        return jax.vmap(jax.vmap(chain, (None, 0, 0)))(per_input(kind, p, x), start, keys)

    arguments = params, to_jax(x), to_jax(start), jax.random.key(0)
    peers: dict[str, Work] = {
        "torchebm": torchebm,
        "BlackJAX": lambda: chains(*arguments).block_until_ready(),
    }

    def check() -> None:
        expected = energy(x, start).detach().cpu()
        in_jax = energy_of(kind, JAX, params)(per_input(kind, params, to_jax(x)), to_jax(start))
        for found in (plain(first, start).cpu(), in_jax):
            np.testing.assert_allclose(found, expected, atol=1e-4)
        # The peers do not adapt. At their step size, the chains must end at the same mean energy.
        ends = [ours(False, 0), ours(True, 0), *(peer() for peer in peers.values())]
        levels = [
            plain(first, torch.from_dlpack(end).to(start).view(start.shape)).cpu() for end in ends
        ]
        for level in levels[1:]:
            gap = level - levels[0]
            np.testing.assert_array_less(gap.mean().abs(), 5 * gap.std() / gap.numel() ** 0.5)

    return {"eager": lambda: ours(False), "compiled": lambda: ours(True)}, peers, check
