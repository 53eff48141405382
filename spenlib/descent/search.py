"""The k best distinct answers of an energy over labels: descend, round, anneal, and sort."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Generator, Tensor
from torch.nn.functional import pad
from tqdm import tqdm

from spenlib.checks import check_count, check_fits, check_items
from spenlib.descent.annealing import Labels, anneal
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
    factors = torch.randint(2**62, labels.shape[2:], generator=seeded(0)).to(labels.device)
    hashes, order = (labels * factors).sum(-1).sort(stable=True)
    is_copy = hashes.diff(prepend=hashes[:, :1] - 1) == 0
    energies, best = energies.gather(1, order).masked_fill(is_copy, torch.inf).sort(stable=True)
    return labels.take_along_dim(order.gather(1, best[:, :k])[..., None], 1), energies[:, :k]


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
    dim, (starts, steps, compile) = len(like), effort
    check_fits(f"k={k} answers", len(x) * check_count("k", k) * like.nbytes, x.device)
    room = max(1, (_CPU_ENTRIES if x.is_cpu else _GPU_ENTRIES) // dim)
    rounds = -(-starts // room)
    walkers = -(-starts // rounds)
    pieces = x.split(max(1, room // max(walkers, domain.classes)))
    total = len(pieces) * rounds * (steps + 1)
    found = []
    with tqdm(total=total, desc="searching", disable=not progress, leave=False) as bar:
        for piece in pieces:
            best: list[Answers] = []
            for _ in range(rounds):
                start = domain.box.from_unit(uniform((len(piece), walkers, dim), like, generator))
                ends, landscape = descend(piece, start)
                problem, first = Labels(landscape, domain, like), domain.labels(ends)
                walk = itertools.chain([first], anneal(problem, first, steps, generator, compile))
                for step, labels in enumerate(walk):
                    if step % _LOOK_EVERY == 0 or step == steps:
                        # NaN would sort last and be lost. As -inf it is kept, and refused below.
                        energies = problem.energy(labels).nan_to_num(
                            -torch.inf, torch.inf, -torch.inf
                        )
                        best = [best_distinct([*best, (labels, energies)], k)]
                    bar.update()
            found += best
    labels, energies = (torch.cat(parts) for parts in zip(*found, strict=True))
    check_items(energies.isneginf(), "the energy of an answer is NaN or -inf")
    answers = domain.corner(labels, like).where(energies.isfinite()[..., None], 0)
    missing = k - energies.shape[1]
    return pad(answers, (0, 0, 0, missing)), pad(energies, (0, missing), value=torch.inf)
