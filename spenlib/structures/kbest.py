"""K different solutions: the K best of one score set, or one for each of K sets."""

import math

import numpy as np
import torch
from torch import Tensor

from spenlib.checks import check_count, check_fits, check_items, check_tensor, widen
from spenlib.structures.graph import BYTES_A_ONE, Ranking, connect, rank_paths
from spenlib.structures.masks import masks_in, read_scores
from spenlib.structures.structure import Argmax, Structure, as_structure


def _combine(ranking: Ranking, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Rank the ways to take one solution of each part of an item with `size` entries.

    Returns their entries (B, K, L), padded with `size`, and how far they are behind, (B, K).
    """
    entries, behind = ranking
    batch, parts, k, _ = entries.shape
    if parts == 1:
        return entries[:, 0], behind[:, 0]
    # Each way is a path that passes each part by one of its solutions. They hang in a binary tree,
    # best at the root, so that the next best is among three edges and not among k.
    most = max(1, int(np.isfinite(behind).sum(2).max()))
    part, each = np.arange(parts), size // parts
    choices = most * part[:, None] + np.arange(most)
    above = choices[:, (np.arange(1, most) - 1) // 2]
    graph = connect(
        (choices, choices[:, :1] + most, choices), (above, choices[:, 1:], choices.size)
    )
    scores = -behind[..., :most].reshape(batch, 1, -1)
    chosen, behind = rank_paths(scores, graph, k, parts * most.bit_length())
    ranks = np.sort(chosen[:, 0])[..., :parts] % most
    entries = entries[np.arange(batch)[:, None, None], part, ranks]
    entries = np.where(entries < each, entries + each * part[:, None], size)
    return entries.reshape(batch, k, -1), behind[:, 0]


def k_best(scores: Tensor, structure: Structure | Argmax, k: int) -> tuple[Tensor, Tensor]:
    """Return the `k` distinct solutions with the highest scores, best first.

    All of an item's axes make up one solution: for :class:`Categorical` on (B, T, C), these are the
    best ways to label all T positions. Ties come in no set order. The search runs on the CPU.

    A solver of your own must be exact for scores of either sign. It sees the batch as given, and
    -inf only where `scores` has it. It is called about k times for each one in a solution or, if
    solutions differ in their number of ones, for each entry. One with a ``max_score`` is refused.

    Args:
        scores: (B, ...). An entry of -inf is forbidden, and one with a mask such as -1e9 is used
            only after the solutions without one.
        structure: A structure or an argmax function.
        k: The number of solutions.

    Returns:
        The 0/1 solutions (B, k, ...), and their scores (B, k), which carry a gradient. Past an
        item's last solution they are zeros and -inf. Sums saturate at the dtype's range.

    Raises:
        ValueError: A batch item has no solution at all.
        MemoryError: The solutions cannot fit.
    """
    structure = as_structure(structure)
    structure.check(scores)
    k, batch, size = check_count("k", k), len(scores), scores.shape[1:].numel()
    what = f"k={k} solutions for scores shaped {tuple(scores.shape)}"
    check_fits(what, k * scores.nbytes, scores.device)
    ones = min(size, scores.shape[1:-1].numel() * structure.most_ones(scores.shape[1:]))
    check_fits(what, k * (scores.nbytes + batch * (ones + 1) * BYTES_A_ONE))
    plain = read_scores(scores.detach())
    if plain.dtype != (dtype := widen(scores).dtype) and not structure.takes_doubles:
        needs_mask = structure.argmax(scores)[masks_in(plain)].any()
        plain = plain if needs_mask else plain.to(dtype)
    entries, behind = _combine(structure.rank_solutions(plain, k), size)
    missing = torch.from_numpy(np.isinf(behind))
    check_items(missing[:, 0], "no feasible solution: scores of -inf forbid every one")
    missing = missing.to(scores.device)
    positions = torch.from_numpy(entries).to(scores.device)
    real = (positions < size) & ~missing[..., None]
    positions = positions.clamp(max=size - 1)
    found = scores.new_zeros(batch, k, size).scatter_add_(2, positions, real.to(scores.dtype))
    terms = scores.reshape(batch, size).gather(1, positions.flatten(1)).view_as(positions)
    terms, limits = widen(terms).where(real, 0), torch.finfo(scores.dtype)
    # Two masks of `finfo.min` must not add up to the -inf that marks the end, and rounding must
    # not lift a sum above an equal one before it. Neither repair is part of the gradient.
    values = terms.detach().sum(2).clamp(limits.min, limits.max).cummin(1).values
    values = (
        (values + (terms - terms.detach()).sum(2)).to(scores.dtype).masked_fill(missing, -math.inf)
    )
    return found.view(batch, k, *scores.shape[1:]), values


def distinct_argmax(scores: Tensor, structure: Structure | Argmax) -> Tensor:
    """Give each of K score sets in turn its best solution that no earlier set has.

    Use this to predict with sets that :func:`oracle_direct_loss` trained. There the noise keeps the
    K answers apart, so sets may learn to agree, and their plain maximisers then coincide. Each
    set's own maximiser is still among the answers, so the Oracle-K loss is never higher.

    Args:
        scores: K score sets for each input, (B, K, ...).
        structure: As in :func:`k_best`. It sees one score set at a time.

    Returns:
        0/1 solutions, (B, K, ...). A set with no new solution left repeats its best.
    """
    check_tensor("scores", scores, "B, K, N, ...")
    structure, sets = as_structure(structure), scores.detach().unbind(1)
    answers = structure.argmax(sets[0])[:, None]
    for count, one in enumerate(sets[1:], 2):
        found, values = k_best(one, structure, count)
        # Of tied solutions, the argmax may have another than the first of the K best.
        found = torch.cat([structure.argmax(one)[:, None], found], 1)
        new = torch.cat([values[:, :1], values], 1) > -math.inf
        for earlier in answers.unbind(1):
            new &= (found != earlier[:, None]).flatten(2).any(2)
        first = new.byte().argmax(1).view(-1, *[1] * one.ndim)
        answers = torch.cat([answers, found.take_along_dim(first, 1)], 1)
    return answers
