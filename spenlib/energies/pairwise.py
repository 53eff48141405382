"""An energy for many labels, with a weight for each pair of entries."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from spenlib.checks import check_count, check_fits
from spenlib.energies.landscape import BuiltInEnergy, Landscape, check_suits, product


class PairwiseEnergy(BuiltInEnergy):
    r"""Scores each entry of y by the input, and each pair of entries by a learned weight.

    .. math:: E_x(y) = -a\, x^\top y + \tfrac12\, y^\top W y

    x (B, D) holds one score for each entry of y: the one-hot clues of a puzzle, with zeros where
    there is none, or the output of the model's `encoder`. The number a is positive, and W is
    symmetric and begins at zero. A pair with a positive weight is one that the energy avoids.

    Args:
        dim: The size D of an output.
        ties: Integers (D, D). Pairs with the same number share one weight, so that what is learned
            about one holds for all. If (i, j) and (j, i) have two numbers, the pair takes the mean
            of their weights. By default every pair has its own.
    """

    ties: Tensor | None

    def __init__(self, dim: int, ties: Any = None) -> None:
        check_fits(f"the weights of dim={dim}", 4 * check_count("dim", dim) ** 2)
        super().__init__(dim, None)
        shape: tuple[int, ...] = (dim, dim)
        if ties is not None:
            ties = np.asarray(ties.cpu() if isinstance(ties, Tensor) else ties)
            if ties.dtype.kind not in "iub":
                raise TypeError(f"ties must hold integers, got {ties.dtype}")
            if ties.shape != shape:
                raise ValueError(f"ties must have shape {shape}, got {ties.shape}")
            numbers, ties = torch.tensor(ties.astype(np.int64)).unique(return_inverse=True)
            shape = numbers.shape
        self.register_buffer("ties", ties)
        self.weight = nn.Parameter(torch.zeros(shape))
        self.log_input_weight = nn.Parameter(torch.zeros(()))

    def matrix(self) -> Tensor:
        """Return W, (D, D)."""
        weight: Tensor = self.weight
        if self.ties is not None:
            weight = weight.index_select(0, self.ties.flatten()).view_as(self.ties)
        return (weight + weight.T) / 2

    def standard(self, x: Tensor) -> Landscape:
        """Compute the scores of the entries, and W."""
        x = x if x.is_floating_point() else x.to(self.weight.dtype)
        check_suits(x, self.y_dim, self.weight)
        scores, matrix = self.log_input_weight.exp() * x[:, None], self.matrix()
        self.region.fix_if_trained(scores, matrix)

        def pull(y: Tensor) -> Tensor:
            # W is symmetric, and its transpose has the layout that a large product reads.
            return product(y.flatten(0, 1).to(matrix.dtype), matrix.T).view(y.shape)

        def slope(ones: Tensor) -> Tensor:
            # The product with such a y is a sum of rows of W.
            rows = nn.functional.embedding_bag(ones.flatten(0, 1), matrix, mode="sum")
            return rows.unflatten(0, ones.shape[:2]) - scores

        dense = Landscape(lambda y: (y * (pull(y) / 2 - scores)).sum(2), lambda y: pull(y) - scores)
        sparse = Landscape(lambda ones: (slope(ones) - scores).gather(2, ones).sum(2) / 2, slope)
        return dense._replace(sparse=sparse)
