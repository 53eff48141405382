"""Label sequences with scores on single positions and on neighbouring pairs."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from spenlib.checks import check_count, check_items, check_tensor, has_values, widen
from spenlib.structures.graph import Graph, Ranking, connect, rank_paths
from spenlib.structures.host import Counts, on_host, read_counts
from spenlib.structures.masks import read_scores
from spenlib.structures.structure import Structure

# On a CPU, a product of two matrices of scores pays for the step that it saves while it has at most
# about this many terms: it was faster at 500, and slower at 16,000.
_FEW_TERMS = 4096
_IGNORE_INDEX = -100  # The default of PyTorch's cross_entropy.
_INFEASIBLE = "no feasible solution: every sequence scores -inf"


def _below_best(scores: Tensor, axes: int | tuple[int, int]) -> Tensor:
    return scores - scores.amax(axes, keepdim=True)


def _mark(labels: Tensor) -> Tensor:
    """Turn one-hot labels (..., T, C) into a solution, which also marks their pairs."""
    solutions = labels.new_zeros(*labels.shape[:-1], 1 + labels.shape[-1], labels.shape[-1])
    solutions[..., 0, :] = labels
    solutions[..., 1:, 1:, :] = labels[..., :-1, :, None] * labels[..., 1:, None, :]
    return solutions


def _forward_algorithm(scores: Tensor) -> Tensor:
    """Return the log partition functions of packed scores (B, ..., T, 1 + C, C)."""
    *leading, length, _, classes = scores.shape
    # With the problems on the last axis, every sum runs over whole rows of memory.
    scores = scores.flatten(0, -4).permute(1, 2, 3, 0).clone(memory_format=torch.contiguous_format)
    # A logsumexp of nothing but -inf has a gradient of NaN. This floor has the same weight of 0.
    floor = torch.finfo(scores.dtype).min / (4 * length)
    scores[0, 1:] = 0  # No pair ends at the first position.
    unary, pairs = scores.split([1, classes], 1)
    steps = (unary + pairs).clamp(min=floor)
    # Taking out the maxima keeps all sums small, and so precise, on a sequence of any length.
    top = steps.detach().amax((1, 2), keepdim=True)
    steps, tops = steps - top, [top.sum((0, 1, 2))]
    # Small matrices are multiplied in pairs, which takes log T rounds in place of T steps.
    while len(steps) > 1 and steps[0].numel() * classes <= _FEW_TERMS:
        paired, odd = steps.split([len(steps) // 2 * 2, len(steps) % 2])
        left, right = paired.unflatten(0, (-1, 2)).unbind(1)
        steps = torch.cat([(left[:, :, :, None] + right[:, None]).logsumexp(2), odd])
    first, *rest = steps.unbind()
    alpha = first[0]
    for step in rest:
        tops.append(alpha.detach().amax(0))
        alpha = ((alpha - tops[-1])[:, None] + step).logsumexp(0)
    total = (torch.stack(tops).sum(0) + alpha.logsumexp(0)).view(leading)
    check_items(total < floor / 2, _INFEASIBLE)
    return total


def _check_shape(name: str, value: Tensor, shape: tuple[int, ...]) -> None:
    check_tensor(name, value, "...", floating=False)
    if value.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(value.shape)}")


def _read_mask(mask: Tensor) -> Counts:
    """Return the lengths that a padding mask (B, T) gives."""
    check_tensor("mask", mask, "B, T", floating=False)
    lengths = (mask != 0).sum(1)
    real = torch.arange(mask.shape[1], device=mask.device) < lengths.clamp(min=1)[:, None]
    expected = "mask must be true at one or more real positions, then false on the padding"
    check_items(mask != real, f"{expected}, but is not")
    return lengths.tolist() if has_values(mask) else lengths


@functools.lru_cache(maxsize=1)
def _trellis(length: int, classes: int) -> Graph:
    """Make the graph whose edges are the entries of packed scores.

    After the source, each position has a node before each label, one after each, and one to end at.
    """
    entries = np.arange(length * (1 + classes) * classes).reshape(length, 1 + classes, classes)
    nodes = 1 + np.arange(length * (2 * classes + 1)).reshape(length, -1)
    before, after, end = np.split(nodes, [classes, 2 * classes], 1)
    return connect(
        (0, before[0], entries.size),
        (before, after, entries[:, 0]),
        (after[:-1, :, None], before[1:, None], entries[1:, 1:]),
        (after, end, entries.size),
    )


class Chain(Structure):
    """A sequence of T labels from C classes, solved by the Viterbi algorithm.

    Scores and costs are (B, ..., T, 1 + C, C), as :meth:`pack` makes them. Entry ``[t, 0, j]``
    scores label j at position t, and ``[t, 1 + i, j]`` scores label i at t - 1 followed by j at t.
    Only the single positions take noise, and ``solution[..., 0, :]`` holds the one-hot labels.

    A tagger makes a chain for each batch. :meth:`scores` takes its network's outputs,
    :meth:`log_likelihood` and :meth:`hamming_costs` take its integer tags, and :meth:`to_tags`
    gives such tags back. Whatever the tags hold in the padding is ignored.

    Args:
        lengths: For a padded batch, how many leading positions of each item are real, (B,).
            Padding may hold any number or -inf, but not NaN, and a solution is zero there.
        mask: In place of `lengths`, (B, T): true at the real positions, which come first.
    """

    axes = "B, ..., T, 1 + C, C"
    takes_doubles = True
    lengths: Counts | None = None
    _mask_shape: torch.Size | None = None

    def __init__(self, lengths: Counts | None = None, *, mask: Tensor | None = None) -> None:
        if lengths is not None and mask is not None:
            raise ValueError("give either lengths or mask, but both were given")
        self.lengths = lengths if mask is None else _read_mask(mask)
        self._mask_shape = None if mask is None else mask.shape

    @staticmethod
    def pack(unary: Tensor, pairwise: Tensor | None = None) -> Tensor:
        """Join position scores (B, ..., T, C) and pair scores (C, C) or (B, ..., T - 1, C, C).

        In the longer form, an axis of size 1 before the last two shares its pair scores.
        """
        check_tensor("unary", unary, "B, T, C, ...")
        *leading, length, classes = unary.shape
        pairs = unary.new_zeros(*unary.shape, classes)
        if pairwise is not None:
            check_tensor("pairwise", pairwise, "...", floating=False)
            square, full = (classes, classes), (*leading, length - 1, classes, classes)
            fits = all(size in (1, most) for size, most in zip(pairwise.shape, full, strict=False))
            if pairwise.shape[-2:] != square or pairwise.ndim not in (2, fits * len(full)):
                raise ValueError(
                    f"pairwise must have shape {square} or {full}, got {tuple(pairwise.shape)}"
                )
            pairs[..., 1:, :, :] = pairwise
        return torch.cat([unary[..., None, :], pairs], -2)

    def scores(
        self,
        unary: Tensor,
        pairwise: Tensor | None = None,
        *,
        start: Tensor | None = None,
        end: Tensor | None = None,
    ) -> Tensor:
        """Do as :meth:`pack`, with scores (C,) for each item's first label and its last real one.

        ``pairwise[i, j]`` scores label i followed by j. A score of -inf forbids its choice.
        """
        check_tensor("unary", unary, "B, T, C, ...")
        real = self._real(unary.shape[:-1], unary.device)
        place = real.cumsum(-1) * real
        for name, extra, at in (("start", start, 1), ("end", end, real.sum(-1, keepdim=True))):
            if extra is not None:
                _check_shape(name, extra, unary.shape[-1:])
                unary = unary + extra.where((place == at)[..., None], 0)
        return self.pack(unary, pairwise)

    def from_tags(self, tags: Tensor, classes: int) -> Tensor:
        """Turn integer tags (B, ..., T) into 0/1 solutions (B, ..., T, 1 + C, C)."""
        check_tensor("tags", tags, "B, T, ...", floating=False)
        if tags.is_floating_point():
            raise TypeError(f"tags must have an integer dtype, got {tags.dtype}")
        check_count("classes", classes)
        labels = tags[..., None] == torch.arange(classes, device=tags.device)
        real = self._real(tags.shape, tags.device)
        expected = f"tags must be from 0 to {classes - 1} outside the chain's padding (see mask)"
        check_items(real & ~labels.any(-1), f"{expected}, but one is not")
        return _mark((labels & real[..., None]).to(torch.get_default_dtype()))

    @staticmethod
    def to_tags(solutions: Tensor) -> Tensor:
        """Turn solutions (B, ..., T, 1 + C, C) into integer tags (B, ..., T).

        Padded positions get -100, which PyTorch's losses ignore. So do all positions of the
        zeros that :func:`k_best` gives past an item's last solution.
        """
        check_tensor("solutions", solutions, "B, T, 1 + C, C, ...", floating=False)
        *leading, _, classes = solutions.shape
        _check_shape("solutions", solutions, (*leading, 1 + classes, classes))
        labels = solutions[..., 0, :]
        check_items(labels != labels.bool(), "solutions must be 0/1, as from argmax, but are not")
        return labels.byte().argmax(-1).where(labels.bool().any(-1), _IGNORE_INDEX)

    def hamming_costs(self, tags: Tensor, classes: int) -> Tensor:
        """Return the costs for a direct loss that counts the labels that differ from `tags`."""
        labels = self.from_tags(tags, classes)[..., 0, :]
        return self.pack(labels.sum(-1, keepdim=True) - labels)

    def log_partition(self, scores: Tensor) -> Tensor:
        r"""Return :math:`\log \sum_y \exp \langle s, y \rangle` for each item, (B, ...).

        Its gradient is the marginals of the conditional random field (CRF): the chance of each
        label and each pair, which is 0 in the padding and wherever a score is -inf. It runs on the
        scores' device, and has second derivatives. For half precision the result is float32.

        Raises:
            ValueError: Every sequence of some item scores -inf.
        """
        return _forward_algorithm(self._read(scores)).to(widen(scores).dtype)

    def log_likelihood(self, scores: Tensor, tags: Tensor) -> Tensor:
        """Return the CRF's log probability of integer tags (B, ..., T), as (B, ...).

        It is -inf for tags that a score of -inf forbids.
        """
        plain = self._read(scores)
        _check_shape("tags", tags, scores.shape[:-2])
        own = plain.where(self.from_tags(tags, scores.shape[-1]).bool(), 0).sum((-3, -2, -1))
        return (own - _forward_algorithm(plain)).to(widen(scores).dtype)

    def _read(self, scores: Tensor) -> Tensor:
        """Check scores, and leave only one way through the padding, which scores zero."""
        self.check(scores)
        if self.lengths is not None:
            filler = scores.new_zeros(scores.shape[-2:])
            filler[0, 1:] = -math.inf
            real = self._real(scores.shape[:-2], scores.device)
            scores = scores.where(real[..., None, None], filler)
        return read_scores(scores)

    def check(self, scores: Tensor) -> None:
        """Also refuse scores that were not packed."""
        super().check(scores)
        if scores.shape[-2] != scores.shape[-1] + 1:
            raise ValueError(
                f"scores must have shape ({self.axes}), as from Chain.pack, "
                f"got {tuple(scores.shape)}"
            )

    def _lengths(self, batch: int, most: int) -> np.ndarray:
        given = np.full(batch, most) if self.lengths is None else self.lengths
        return read_counts("lengths", given, batch, 1, most)

    def _real(self, shape: torch.Size, device: torch.device) -> Tensor:
        """Mark the positions that are not padding, in a form that broadcasts to (B, ..., T)."""
        if self._mask_shape and self._mask_shape != (expected := (shape[0], shape[-1])):
            raise ValueError(f"mask must have shape {expected}, got {tuple(self._mask_shape)}")
        lengths = self.lengths
        if not isinstance(lengths, Tensor) or has_values(lengths):
            lengths = torch.from_numpy(self._lengths(shape[0], shape[-1]))
        real = torch.arange(shape[-1], device=device) < lengths.to(device)[:, None]
        return real.view(shape[0], *[1] * (len(shape) - 2), -1)

    def most_ones(self, shape: torch.Size) -> int:
        """Count a label and a pair for each position."""
        return 2 * shape[-3]

    def mask_noise(self, noise: Tensor) -> Tensor:
        """Leave the pair scores without noise."""
        noise[..., 1:, :] = 0
        return noise

    def solve(self, scores: Tensor) -> Tensor:
        """Mark the best labels and the pairs that they form."""
        if self.lengths is None:
            return self._viterbi(scores)
        real = self._real(scores.shape[1:-2], scores.device)[..., None, None]
        # Where both labels and pairs score zero, every continuation is as good as any other.
        return self._viterbi(scores.where(real, 0)).mul_(real)

    def rank_solutions(self, scores: Tensor, k: int) -> Ranking:
        """Rank the paths through the trellis."""
        batch, *_, length, _, classes = scores.shape
        values = on_host(scores).reshape(batch, -1, scores.shape[-3:].numel())
        ends = np.outer(self._lengths(batch, length), [0, 2 * classes + 1])
        return rank_paths(values, _trellis(length, classes), k, 2 * length + 1, ends)

    @staticmethod
    def _viterbi(scores: Tensor) -> Tensor:
        wide = widen(scores)
        # What all labels of a position share changes no decision, and would swamp the later terms.
        unary = _below_best(wide[..., 0, :], -1).unbind(-2)
        pairwise = _below_best(wide[..., 1:, :], (-2, -1)).unbind(-3)
        best, pointers = unary[0], []
        for single, pairs in zip(unary[1:], pairwise[1:], strict=True):
            best, pointer = (best[..., None] + pairs).max(-2)
            best = _below_best(best + single, -1)
            pointers.append(pointer)
        total, last = best.max(-1, keepdim=True)
        # A position with nothing but -inf leaves NaN from there on.
        check_items(total.isnan().any(0), _INFEASIBLE)
        path = [last]
        for pointer in reversed(pointers):
            path.append(pointer.gather(-1, path[-1]))
        labels = torch.zeros_like(scores[..., 0, :]).scatter_(-1, torch.stack(path[::-1], -2), 1)
        return _mark(labels)
