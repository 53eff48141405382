"""What the estimator needs from a set of structures: a batched argmax."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from spenlib.checks import check_items, check_tensor

Argmax = Callable[[Tensor], Tensor]
"""Maps scores (B, ...) to the 0/1 tensor y of that shape which maximises ``<scores, y>``."""


class Structure:
    """A set of 0/1 tensors over which a linear score can be maximised.

    A subclass defines :meth:`solve`. A score of -inf forbids its entry.
    """

    axes = "B, ..."

    def check(self, scores: Tensor) -> None:
        """Refuse scores (B, ...) of the wrong shape, or with NaN or +inf."""
        check_tensor("scores", scores, self.axes)
        if not scores.is_meta and not scores.detach().amax().item() < math.inf:
            check_items(scores.isnan(), "scores hold NaN")
            check_items(scores.isposinf(), "scores hold +inf")

    def solve(self, scores: Tensor) -> Tensor:
        """Maximise R sets of checked scores for each batch item, (R, B, ...).

        Raises:
            ValueError: A batch item has no structure with a finite score.
        """
        raise NotImplementedError("a Structure must define solve, or its own argmax")

    def mask_noise(self, noise: Tensor) -> Tensor:
        """Zero, in place, the entries of `noise` (R, B, ...) whose scores take no noise."""
        return noise

    def argmax(self, scores: Tensor) -> Tensor:
        """Return the best structure for each batch item: 0/1, shaped and typed like `scores`."""
        self.check(scores)
        return self.solve(scores.detach()[None])[0]


class _UserStructure(Structure):
    """A user's argmax, called once for each set of scores so that it sees the batch as given."""

    def __init__(self, function: Argmax) -> None:
        self.function = function

    def solve(self, scores: Tensor) -> Tensor:
        solutions = torch.empty_like(scores)
        for solution, one in zip(solutions, scores, strict=True):
            found = torch.as_tensor(self.function(one))
            if found.shape != one.shape:
                raise ValueError(
                    f"the argmax function must return the shape of its scores, "
                    f"{tuple(one.shape)}, got {tuple(found.shape)}"
                )
            solution.copy_(found)
        outside = ~((solutions >= 0) & (solutions <= 1))
        check_items(outside.any(0), "the argmax function must return 0s and 1s, but did not")
        forbidden = (solutions != 0) & scores.isneginf()
        check_items(forbidden.any(0), "no feasible solution: the argmax chose a score of -inf")
        return solutions


def as_structure(structure: Structure | Argmax) -> Structure:
    """Accept a structure, any object with an ``argmax`` method, or a plain argmax function."""
    if isinstance(structure, Structure) and type(structure).solve is not Structure.solve:
        return structure
    function = getattr(structure, "argmax", structure)
    if isinstance(structure, type) or not callable(function):
        raise TypeError(
            f"structure must be an instance such as Matching(), or a function, got {structure!r}"
        )
    return _UserStructure(function)
