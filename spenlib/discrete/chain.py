"""Label sequences with scores on single positions and on neighbouring pairs."""

import torch
from torch import Tensor

from spenlib.checks import check_items, check_tensor
from spenlib.discrete.structure import Structure, widen


def _below_best(scores: Tensor, axes: int | tuple[int, int]) -> Tensor:
    return scores - scores.amax(axes, keepdim=True)


class Chain(Structure):
    """A sequence of T labels from C classes, solved by the Viterbi algorithm.

    Scores and costs are (B, T, 1 + C, C), as :meth:`pack` makes them. Entry ``[t, 0, j]`` scores
    label j at position t, and ``[t, 1 + i, j]`` scores label i at t - 1 followed by j at t. Only
    the single positions take noise, so ``solution[:, :, 0]`` holds the one-hot labels.
    """

    axes = "B, T, 1 + C, C"

    @staticmethod
    def pack(unary: Tensor, pairwise: Tensor | None = None) -> Tensor:
        """Join position scores (B, T, C) and pair scores (C, C) or (B, T - 1, C, C)."""
        check_tensor("unary", unary, "B, T, C")
        batch, length, classes = unary.shape
        pairs = unary.new_zeros(batch, length, classes, classes)
        if pairwise is not None:
            shapes = (classes, classes), (batch, length - 1, classes, classes)
            if pairwise.shape not in shapes:
                raise ValueError(
                    f"pairwise must have shape {shapes[0]} or {shapes[1]}, "
                    f"got {tuple(pairwise.shape)}"
                )
            pairs[:, 1:] = pairwise
        return torch.cat([unary[:, :, None], pairs], 2)

    def check(self, scores: Tensor) -> None:
        """Also refuse scores that were not packed."""
        super().check(scores)
        if scores.shape[2] != scores.shape[3] + 1:
            raise ValueError(
                f"scores must have shape ({self.axes}), as from Chain.pack, "
                f"got {tuple(scores.shape)}"
            )

    def most_ones(self, shape: torch.Size) -> int:
        """Count a label and a pair for each position."""
        return 2 * shape[0]

    def mask_noise(self, noise: Tensor) -> Tensor:
        """Leave the pair scores without noise."""
        noise[..., 1:, :] = 0
        return noise

    def solve(self, scores: Tensor) -> Tensor:
        """Mark the best labels and the pairs that they form."""
        wide = widen(scores)
        # What all labels of a position share changes no decision, and would swamp the later terms.
        unary = _below_best(wide[..., 0, :], -1).unbind(2)
        pairwise = _below_best(wide[..., 1:, :], (-2, -1)).unbind(2)
        best, pointers = unary[0], []
        for single, pairs in zip(unary[1:], pairwise[1:], strict=True):
            best, pointer = (best[..., None] + pairs).max(-2)
            best = _below_best(best + single, -1)
            pointers.append(pointer)
        total, last = best.max(-1, keepdim=True)
        # A position with nothing but -inf leaves NaN from there on.
        check_items(total.isnan().any(0), "no feasible solution: every sequence scores -inf")
        path = [last]
        for pointer in reversed(pointers):
            path.append(pointer.gather(-1, path[-1]))
        labels = torch.zeros_like(scores[..., 0, :]).scatter_(-1, torch.stack(path[::-1], 2), 1)
        solutions = torch.zeros_like(scores)
        solutions[..., 0, :] = labels
        solutions[:, :, 1:, 1:] = labels[:, :, :-1, :, None] * labels[:, :, 1:, None]
        return solutions
