"""One end-to-end training step: draw starts, descend, back-propagate and update with Adam."""

from typing import Any

import jax
import numpy as np
import optax
import torch
from torch import Tensor

import spenlib as sl
from benchmarks.harness import Case, Work
from benchmarks.peer_energies import JAX, TORCH, X_DIM, Y_DIM, build, energy_of, per_input, to_jax
from spenlib.randomness import seeded

# Small enough that repeated steps leave the weights, and so the work, as they were.
RATE = 1e-6


def case(kind: str, batch: int, k: int, width: int, steps: int) -> Case:
    """Return our interfaces, the peers, and a check that all give one loss and gradient."""
    g = seeded(0)
    x, y = torch.randn(batch, X_DIM, generator=g), torch.rand(batch, Y_DIM, generator=g)
    optimizer = sl.GradientDescent(steps, step_size=0.01 if kind == "gmm" else 0.05)
    model = sl.RandomizedSPEN(build(kind, width, g), sl.UniformStarts(k, Y_DIM), optimizer)
    plain = {
        name.split(".", 1)[1]: value.detach().clone().requires_grad_()
        for name, value in model.named_parameters()
    }
    params = {name: to_jax(value) for name, value in plain.items()}

    def plain_loss(generator: torch.Generator) -> Tensor:
        energy = energy_of(kind, TORCH, plain)
        point = torch.rand(batch, k, Y_DIM, generator=generator).requires_grad_()
        for step_size in plain["log_step_sizes"].exp():
            total = energy(per_input(kind, plain, x), point).sum()
            point = point - step_size * torch.autograd.grad(total, point, create_graph=True)[0]
        return (point - y[:, None]).square().sum(-1).min(1).values.mean()

    def jax_loss(p: Any, x: Any, y: Any, point: Any) -> Any:
        first, energy = per_input(kind, p, x), energy_of(kind, JAX, p)
        for step_size in jax.numpy.exp(p["log_step_sizes"]):
            point = point - step_size * jax.grad(lambda y: energy(first, y).sum())(point)
        return ((point - y[:, None]) ** 2).sum(-1).min(1).mean()

    adam = optax.adam(RATE)
    state, data = (params, adam.init(params), jax.random.key(0)), (to_jax(x), to_jax(y))

    @jax.jit
    def jax_update(state: Any, x: Any, y: Any) -> Any:
        p, moments, key = state
        key, fresh = jax.random.split(key)
        gradient = jax.grad(jax_loss)(p, x, y, jax.random.uniform(fresh, (batch, k, Y_DIM)))
        updates, moments = adam.update(gradient, moments)
        return optax.apply_updates(p, updates), moments, key

    def jax_step() -> None:
        nonlocal state
        state = jax.block_until_ready(jax_update(state, *data))

    losses: dict[str, tuple[Any, list[Any]]] = {
        "default": (lambda g: model.loss(x, y, generator=g), list(model.parameters())),
        "plain PyTorch": (plain_loss, list(plain.values())),
    }

    def torch_step(name: str) -> Work:
        loss, parameters = losses[name]
        adam = torch.optim.Adam(parameters, RATE, fused=True)

        def step() -> None:
            adam.zero_grad()
            loss(g).backward()
            adam.step()

        return step

    def check() -> None:
        start = to_jax(torch.rand(batch, k, Y_DIM, generator=seeded(1)))
        value, gradient = jax.jit(jax.value_and_grad(jax_loss))(state[0], *data, start)
        expected = np.concatenate([np.ravel(gradient[name]) for name in plain])
        for loss, parameters in losses.values():
            found = loss(seeded(1))
            slopes = torch.cat([s.flatten() for s in torch.autograd.grad(found, parameters)])
            np.testing.assert_allclose(found.item(), value, rtol=2e-3)
            np.testing.assert_allclose(slopes, expected, atol=0.02 * np.abs(expected).max())

    ours = {"default": torch_step("default")}
    return ours, {"plain PyTorch": torch_step("plain PyTorch"), "JAX": jax_step}, check
