"""The k best distinct answers of an energy over labels: descend, round, anneal, and sort."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Generator, Tensor
from torch.nn.functional import pad
from tqdm import tqdm

from spenlib.checks import check_count, check_fits, check_items
from spenlib.descent.annealing import Labels, anneal, curvature_terms, neighbours
from spenlib.energies.domains import Box, Simplex
from spenlib.energies.landscape import Landscape
from spenlib.randomness import seeded, uniform

Descend = Callable[[Tensor, Tensor], tuple[Tensor, Landscape]]
"""Maps encoded inputs and starts to the ends of their descents, and the landscape over outputs."""
Answers = tuple[Tensor, Tensor]
"""Labels (B, n, L) and their energies (B, n)."""
# So many entries of y move at once: on a CPU they stay in its cache, and a GPU has enough to do.
_CPU_ENTRIES, _GPU_ENTRIES = 2**17, 2**23
# Steps between looks at the walkers. Each look costs about as much as a step.
_LOOK_EVERY = 5


class Effort(NamedTuple):
    """The arguments of :meth:`RandomizedSPEN.search` that say how much work to do, and how."""

    starts: int
    steps: int
    compile: bool


def best_distinct(answers: list[Answers], k: int) -> Answers:
    """Return the k lowest of all the answers, with copies given an infinite energy."""
    labels, energies = (torch.cat(parts, 1) for parts in zip(*answers, strict=True))
    # Sorting by a random 64-bit hash puts copies side by side.
    factors = torch.randint(2**62, labels.shape[2:], generator=seeded(0), device="cpu")
    hashes, order = (labels * factors.to(labels)).sum(-1).sort(stable=True)
    is_copy = hashes.diff(prepend=hashes[:, :1] - 1) == 0
    energies, best = energies.gather(1, order).masked_fill(is_copy, torch.inf).sort(stable=True)
    return labels.take_along_dim(order.gather(1, best[:, :k])[..., None], 1), energies[:, :k]


def _explore(
    problem: Labels,
    first: Tensor,
    best: list[Answers],
    k: int,
    effort: Effort,
    generator: Generator | None,
    bar: tqdm,
) -> Answers:
    """Return the k lowest of `best` and of all that the walkers from labels `first` come upon."""

    def with_new(labels: Tensor) -> list[Answers]:
        # NaN would sort last and be lost. As -inf it is kept, and refused at the end.
        energies = problem.energy(labels).nan_to_num(-torch.inf, torch.inf, -torch.inf)
        return [best_distinct([*best, (labels, energies)], k)]

    best = with_new(first)
    bar.update()
    if not effort.steps:
        return best[0]
    curvature = curvature_terms(problem, first)
    walk = anneal(problem, first, curvature, effort.steps, generator, effort.compile)
    for step, labels in enumerate(walk, 1):
        if step % _LOOK_EVERY == 0 or step == effort.steps:
            best = with_new(labels)
        bar.update()
    # Walkers seldom climb to the runners-up of a clear winner. Among independent labels, the k-th
    # best is at most log2(k) changes away, and each answer is reached in at most so many ways.
    for _ in range(depth := k.bit_length()):
        best = with_new(neighbours(problem, *best[0], curvature, 2 * depth * k))
    return best[0]


def search(
    descend: Descend,
    domain: Box | Simplex,
    x: Tensor,
    like: Tensor,
    k: int,
    effort: Effort,
    generator: Generator | None,
    progress: bool,
) -> tuple[Tensor, Tensor]:
    """Do :meth:`RandomizedSPEN.search` for encoded inputs x, and outputs like `like`, (D,)."""
    dim, k = len(like), check_count("k", k)
    check_fits(f"k={k} answers", max(len(x), 2 * k.bit_length()) * k * like.nbytes, x.device)
    room = max(1, (_CPU_ENTRIES if x.is_cpu else _GPU_ENTRIES) // dim)
    rounds = math.ceil(effort.starts / room)
    walkers = math.ceil(effort.starts / rounds)
    pieces = x.split(max(1, room // max(walkers, domain.classes, k)))
    total, found = len(pieces) * rounds * (effort.steps + 1), []
    with tqdm(total=total, desc="searching", disable=not progress, leave=False) as bar:
        for piece in pieces:
            best: list[Answers] = []
            for _ in range(rounds):
                start = domain.box.from_unit(uniform((len(piece), walkers, dim), like, generator))
                ends, landscape = descend(piece, start)
                problem = Labels(landscape, domain, like)
                best = [_explore(problem, domain.labels(ends), best, k, effort, generator, bar)]
            found += best
    labels, energies = (torch.cat(parts) for parts in zip(*found, strict=True))
    check_items(energies.isneginf(), "the energy of an answer is NaN or -inf")
    answers = domain.corner(labels, like).where(energies.isfinite()[..., None], 0)
    missing = k - energies.shape[1]
    return pad(answers, (0, 0, 0, missing)), pad(energies, (0, missing), value=torch.inf)
