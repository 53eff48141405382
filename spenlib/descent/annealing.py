"""Simulated annealing on labels, steered by an energy's gradient.

Each of n walkers for each input holds L labels, as integers (B, n, L). At every step it redraws
some of them at once, each from its distribution given the others.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from spenlib.checks import widen
from spenlib.energies.domains import Box, Simplex
from spenlib.energies.landscape import Landscape
from spenlib.randomness import uniform
from spenlib.training.compiling import Compiler

# The first steps only go downhill, so that the temperatures are measured near minima.
_GREEDY_STEPS = 10
# A label whose second class lies a gap above its first takes it about once in 50 draws at the
# first of these shares of the gap, and hardly ever at the second.
_HOT, _COLD = 1 / 4, 1 / 16


class Labels(NamedTuple):
    """A landscape over outputs, read at the corners of a domain. Corners are typed like `like`."""

    landscape: Landscape
    domain: Box | Simplex
    like: Tensor

    def energy(self, labels: Tensor) -> Tensor:
        """Return the energies, (B, n)."""
        landscape, y = self._read(labels)
        return landscape.energy(y)

    def slopes(self, labels: Tensor) -> Tensor:
        """Return the energy's slope toward each class of each label, (B, n, L, C)."""
        landscape, y = self._read(labels)
        return self.domain.by_class(widen(landscape.gradient(y)))

    def _read(self, labels: Tensor) -> tuple[Landscape, Tensor]:
        """Return a landscape, and the labels in the form that it takes."""
        if self.landscape.sparse and isinstance(self.domain, Simplex):
            firsts = torch.arange(0, len(self.like), self.domain.classes, device=labels.device)
            return self.landscape.sparse, firsts + labels
        return self.landscape, self.domain.corner(labels, self.like)


class Walkers(NamedTuple):
    """The labels, the slopes there, and the share of labels that each redraws, (B, n, 1)."""

    labels: Tensor
    slopes: Tensor
    share: Tensor


def curvature_terms(problem: Labels, labels: Tensor) -> Tensor:
    """Return what the slopes miss of the change in energy from class c to d, (B, L, C, C).

    By the trapezoid rule, the change is the mean of the slopes at the two ends. For a quadratic
    energy that is exact, and the difference between the slopes is the same whatever the other
    labels are. So it is measured once, by giving each label of one walker each class in turn.
    """
    (batch, walkers, length), classes = labels.shape, problem.domain.classes
    rows = []
    for entry in torch.arange(length * classes, device=labels.device).split(walkers):
        probe, label = torch.arange(len(entry), device=labels.device), entry // classes
        changed = labels[:, :1].repeat(1, len(entry), 1)
        changed[:, probe, label] = entry % classes
        rows.append(problem.slopes(changed)[:, probe, label])
    slopes = torch.cat(rows, 1).view(batch, length, classes, classes)
    if not slopes.isfinite().all():
        raise ValueError(
            "annealing needs the energy's gradient at the corners of the domain, but it is not "
            "finite there, as with log(y) or sqrt(y). Add a small constant to y, or pass steps=0."
        )
    own = slopes.diagonal(dim1=2, dim2=3)
    return ((own[..., None] - slopes) + (own[..., None, :] - slopes.mT)) / 2


def conditionals(labels: Tensor, slopes: Tensor, curvature: Tensor) -> Tensor:
    """Return the energy with each class of each label, up to a constant, as (C, B, n, L)."""
    batch, length, classes, _ = curvature.shape
    first_rows = classes * torch.arange(batch * length, device=curvature.device)
    rows = first_rows.view(batch, 1, length) + labels
    terms = curvature.view(-1, classes).index_select(0, rows.flatten())
    # With the classes first, sums over them run along whole vectors.
    return (slopes + terms.view_as(slopes)).movedim(-1, 0).contiguous()


def move(
    problem: Labels, walkers: Walkers, curvature: Tensor, temperature: Tensor, noise: Tensor
) -> Walkers:
    """Make one step at temperatures (B, n, 1), with uniform noise (B, n, L)."""
    old, share = walkers.labels, walkers.share
    energies = conditionals(walkers.labels, walkers.slopes, curvature)
    # The exponential is several times slower where it underflows.
    sums = ((energies.amin(0) - energies) / temperature).clamp(min=-50).exp().cumsum(0)
    drawn = (sums[:-1] <= noise / share * sums[-1]).sum(0)
    new = drawn.where(noise < share, old)
    slopes = problem.slopes(new)

    # Labels that change together can spoil each other's gain, as when all of them fill one gap.
    # If the energy rises by over twice their own uphill moves, the walker stays and changes fewer.
    uphill = (energies.gather(0, new[None]) - energies.gather(0, old[None]))[0].relu()
    both = walkers.slopes + slopes
    rise = (both.gather(-1, new[..., None]) - both.gather(-1, old[..., None]))[..., 0] / 2
    taken = (rise - 2 * uphill).sum(-1, keepdim=True) <= temperature
    share = torch.where(taken, 1.5 * share, share / 2).clamp(1 / old.shape[-1], 1)
    return Walkers(new.where(taken, old), slopes.where(taken[..., None], walkers.slopes), share)


def neighbours(
    problem: Labels, labels: Tensor, energies: Tensor, curvature: Tensor, count: int
) -> Tensor:
    """Return the `count` changes of one label, to any of the answers, that should lie lowest."""
    options = conditionals(labels, problem.slopes(labels), curvature)
    promised = energies[..., None] + options - options.gather(0, labels[None])
    promised = promised.scatter(0, labels[None], torch.inf).movedim(0, -1)
    best = promised.flatten(1).topk(min(count, promised[0].numel()), largest=False).indices
    answer, label, chosen = torch.unravel_index(best[..., None], promised.shape[1:])
    return labels.take_along_dim(answer, 1).scatter(2, label, chosen)


def gap_ladder(energies: Tensor) -> Tensor:
    """Give walker i of n the quantile (i + 1/2) / n of the gaps between two best classes.

    An energy may have several scales, such as weak rules and strong clues. Each scale then has
    walkers at its own temperature, in proportion to the labels that it decides.
    """
    length = energies.shape[-1]
    gaps = energies.topk(2, 0, largest=False).values.diff(dim=0)[0].flatten(1).sort().values
    return gaps[:, length // 2 :: length, None]


def anneal(
    problem: Labels,
    labels: Tensor,
    curvature: Tensor,
    steps: int,
    generator: Generator | None,
    compile: bool,
) -> Iterator[Tensor]:
    """Yield the labels after each step."""
    slopes = problem.slopes(labels)
    walkers = Walkers(labels, slopes, slopes.new_ones(*labels.shape[:2], 1))
    gaps, run = torch.zeros_like(walkers.share), functools.partial(move, problem)
    if compile:
        run = functools.partial(Compiler(), "move", run)
    for step in range(steps):
        if step == _GREEDY_STEPS:
            gaps = gap_ladder(conditionals(walkers.labels, walkers.slopes, curvature))
        temperature = gaps * _HOT * (_COLD / _HOT) ** (step / steps) + torch.finfo(gaps.dtype).tiny
        noise = uniform(labels.shape, slopes, generator)
        walkers = run(walkers, curvature, temperature, noise)
        yield walkers.labels
