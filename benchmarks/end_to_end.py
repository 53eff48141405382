"""A run of end-to-end training: draw a batch and starts, descend, back-propagate, clip, update."""

import copy
import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

import spenlib as sl
from benchmarks.harness import Case, Run, Work
from benchmarks.jax_training import JaxTraining, TunedMixture
from benchmarks.models import TORCH, build
from benchmarks.peer_formulas import Y_DIM, energy_of, per_input
from spenlib.randomness import seeded

ROWS = 2048
# Small enough that repeated runs leave the weights, and so the work, as they were.
RATE = 1e-6


def case(
    kind: str,
    batch: int,
    k: int,
    width: int,
    steps: int,
    targets: int,
    run: int,
    device: str = "cpu",
) -> Case:
    """Return runs of `run` updates by us and the peers, and a check of their loss and gradient."""
    g = seeded(0)
    x, y = sl.datasets.ConditionalMixture().sample(ROWS, targets, generator=g)
    optimizer = sl.GradientDescent(steps, step_size=0.01 if kind == "gmm" else 0.05)
    model = sl.RandomizedSPEN(build(kind, width, g), sl.UniformStarts(k, Y_DIM), optimizer)
    model, x, y, g = model.to(device), x.to(device), y.to(device), torch.Generator(device)
    plain = {name.split(".", 1)[1]: copy.deepcopy(p) for name, p in model.named_parameters()}
    weights = {name: p.numpy(force=True) for name, p in plain.items()}
    in_jax = JaxTraining(kind, weights, k, RATE)
    tuned = (TunedMixture if kind == "gmm" else JaxTraining)(kind, weights, k, RATE)
    adam = torch.optim.Adam(plain.values(), RATE, fused=True)

    def plain_loss(x: Tensor, y: Tensor, generator: torch.Generator) -> Tensor:
        first, energy = per_input(kind, plain, x), energy_of(kind, TORCH, plain)

        def costs(point: Tensor, graph: bool) -> Tensor:
            for step_size in plain["log_step_sizes"].exp():
                point = point if graph and point.requires_grad else point.detach().requires_grad_()
                total = energy(first, point).sum()
                point = point - step_size * torch.autograd.grad(total, point, create_graph=graph)[0]
            return (point[:, None] - y[:, :, None]).square().sum(-1)

        start = torch.rand(len(x), k, Y_DIM, generator=generator, device=generator.device).to(x)
        if targets == 1:
            start = start.take_along_dim(costs(start, False).argmin(-1, keepdim=True), 1)
        return costs(start, True).min(-1).values.mean()

    def plain_run(count: int) -> None:
        for _ in range(count):
            rows = torch.randint(ROWS, (batch,), generator=g, device=device)
            adam.zero_grad()
            plain_loss(x[rows], y[rows], g).backward()
            torch.nn.utils.clip_grad_norm_(plain.values(), 1.0)
            adam.step()

    def ours(compile: bool, count: int) -> object:
        options: Any = {"batch_size": batch, "learning_rate": RATE, "progress": False}
        return sl.train(model, (x, y), steps=count, compile=compile, generator=g, **options)

    def check() -> None:
        data = x[:batch], y[:batch]
        start = torch.rand(len(data[0]), k, Y_DIM, generator=seeded(1))
        results = []
        for loss, parameters in [(model.loss, model.parameters()), (plain_loss, plain.values())]:
            value = loss(*data, generator=seeded(1))  # type: ignore[operator]
            slopes = torch.cat([s.flatten() for s in torch.autograd.grad(value, [*parameters])])
            results.append((value.item(), slopes.numpy(force=True)))
        for peer in [in_jax, tuned] if kind == "gmm" else [in_jax]:
            value, named = peer.value_and_grad(*(one.numpy(force=True) for one in (*data, start)))
            results.append((value, np.concatenate([np.ravel(named[name]) for name in plain])))
        ours, expected = results[0]
        for value, gradient in results[1:]:
            np.testing.assert_allclose(value, ours, rtol=2e-3)
            np.testing.assert_allclose(gradient, expected, atol=0.02 * np.abs(expected).max())

    # Only our compiled run has a cost of entry to spread, so the others can be shorter.
    short, arrays = max(run // 10, 5), (x.numpy(force=True), y.numpy(force=True))
    sides: dict[str, Work] = {
        "eager": Run(functools.partial(ours, False), short),
        "compiled": Run(functools.partial(ours, True), run),
    }
    peers: dict[str, Work] = {
        "plain PyTorch": Run(plain_run, short),
        "plain JAX": Run(functools.partial(in_jax.run, *arrays, batch), short),
        "tuned JAX": Run(functools.partial(tuned.scan, *arrays, batch), max(run // 4, 5)),
    }
    # The check comes first, while all sides have the same weights.
    check()
    return sides, peers, lambda: None
