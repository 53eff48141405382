"""How often `sample_hmc` reports a problem: on healthy targets, and on ones that it cannot sample.

These are counts, so they do not depend on the machine or its load. A call's inputs all have the
same density, and a call counts as an alarm if any one of them fails.
"""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import joblib
import torch
from torch import Tensor

import spenlib as sl
from spenlib.randomness import seeded

# The estimated effects of coaching in eight schools, and their standard errors.
EFFECTS = torch.tensor([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = torch.tensor([15.0, 10, 16, 11, 9, 11, 10, 18])


class Target(NamedTuple):
    """An energy of y (..., D), on a box or on all of space."""

    dim: int
    energy: Callable[[Tensor], Tensor]
    domain: sl.Box | None = None


class Shape(NamedTuple):
    """The size of a call."""

    inputs: int
    chains: int
    draws: int
    warmup: int | None = None


def normal(y: Tensor) -> Tensor:
    """Return the energy of a standard normal."""
    return y.square().sum(-1) / 2


def schools_prior(mean: Tensor, log_scale: Tensor) -> Tensor:
    """Return the energy of a N(0, 5²) mean and of the logarithm of a half-Cauchy(5) scale."""
    return (mean.square() / 50 + ((2 * log_scale).exp() / 25).log1p() - log_scale)[..., 0]


def centred_schools(y: Tensor) -> Tensor:
    """Return the eight-schools posterior over the effects, which narrows as their scale falls."""
    mean, log_scale, effects = y.split([1, 1, 8], -1)
    spread = normal((effects - mean) / log_scale.exp()) + 8 * log_scale[..., 0]
    return schools_prior(mean, log_scale) + spread + normal((EFFECTS - effects) / ERRORS)


def non_centred_schools(y: Tensor) -> Tensor:
    """Return the same posterior over standardised effects, which does not narrow."""
    mean, log_scale, standard = y.split([1, 1, 8], -1)
    effects = mean + log_scale.exp() * standard
    return schools_prior(mean, log_scale) + normal(standard) + normal((EFFECTS - effects) / ERRORS)


def funnel(y: Tensor) -> Tensor:
    """Return Neal's funnel: the first axis is N(0, 3²), and is the log variance of the others."""
    first, rest = y[..., :1], y[..., 1:]
    return normal(first / 3) + normal(rest * (-first / 2).exp()) + rest.shape[-1] * y[..., 0] / 2


def separate_modes(y: Tensor) -> Tensor:
    """Return two Gaussians far apart, with weights of 0.9 and 0.1."""
    return -torch.logaddexp(-normal(y - 10), -normal(y + 10) - math.log(9))


def banana(y: Tensor) -> Tensor:
    """Return a standard normal bent into a parabola."""
    return normal(y[..., :1]) + 2 * (y[..., 1] - y[..., 0].square() / 2).square()


HEALTHY = {
    "Gaussian": Target(2, normal),
    "Gaussian, 100 axes": Target(100, normal),
    "Student t": Target(2, lambda y: 3 * (y.square() / 5).log1p().sum(-1)),
    "Beta(0.5, 2)": Target(2, lambda y: (y.log() / 2 - (1 - y).log()).sum(-1), sl.Box()),
}
# These can be sampled, but are curved enough for a rare divergence, of which Stan would warn too.
CURVED = {"banana": Target(2, banana), "non-centred schools": Target(10, non_centred_schools)}
FAULTY = {
    "centred schools": Target(10, centred_schools),
    "funnel": Target(10, funnel),
    "separate modes": Target(2, separate_modes),
}
SHAPES = {
    "4 chains, 1,000 draws": Shape(1, 4, 1000),
    "64 chains, 10 draws": Shape(1, 64, 10),
    "warmup=25, 25 chains, 10 draws": Shape(1, 25, 10, 25),
}
MORE_SHAPES = {
    "1 chain, 1,000 draws": Shape(1, 1, 1000),
    "100 inputs, 4 chains, 10 draws": Shape(100, 4, 10),
    "100 inputs, warmup=200, 4 chains, 200 draws": Shape(100, 4, 200, 200),
    "100 inputs, warmup=25, 25 chains, 10 draws": Shape(100, 25, 10, 25),
}


def alarms(target: Target, shape: Shape, seed: int) -> dict[str, int]:
    """Sample from scattered starts, and count the inputs that have each problem."""
    warnings.filterwarnings("ignore", ".*are unreliable")
    generator, size = seeded(seed), (shape.inputs, shape.chains, target.dim)
    unit = torch.rand(size, generator=generator)
    # Stan's default starts are uniform between -2 and 2.
    start = 4 * unit - 2 if target.domain is None else unit
    _, info = sl.sample_hmc(
        lambda x, y: target.energy(y),
        torch.zeros(shape.inputs, 1),
        start,
        shape.draws,
        shape.warmup,
        domain=target.domain,
        generator=generator,
    )
    counts = {name: int(inputs.sum()) for name, inputs in info.problems.items()}
    return {"inputs": shape.inputs, "failed": int(info.failed.sum()), **counts}


def rows(seeds: Iterable[int] = range(3)) -> Iterator[dict[str, object]]:
    """Yield a row for each seed, target and shape."""
    kinds = {"healthy": HEALTHY, "curved": CURVED, "faulty": FAULTY}
    runs = [
        ({"kind": kind, "target": name, "call": call, "seed": seed}, (target, shape, seed))
        for seed in seeds
        for kind, targets in kinds.items()
        for name, target in targets.items()
        for call, shape in (SHAPES | MORE_SHAPES if kind == "healthy" else SHAPES).items()
    ]
    # Nothing is timed, so the runs may share the machine.
    counts = joblib.Parallel(-1)(joblib.delayed(alarms)(*arguments) for _, arguments in runs)
    for (labels, _), found in zip(runs, counts, strict=True):
        yield labels | found
