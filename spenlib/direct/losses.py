"""Losses that are not linear in the solution."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from spenlib.checks import check_count, check_finite, check_items, check_number, check_tensor, widen
from spenlib.structures.binary import Binary
from spenlib.structures.host import on_host
from spenlib.structures.kbest import k_best
from spenlib.structures.masks import read_scores
from spenlib.structures.matching import Matching
from spenlib.structures.structure import Argmax, Structure, as_structure, full_precision, solve_each
from spenlib.structures.topk import TopK


@runtime_checkable
class Loss(Protocol):
    """What the direct losses accept in place of linear costs: any object with these two methods.

    It holds one batch's targets. With several draws or score sets, it is called once for each, so
    it always sees that batch.
    """

    def __call__(self, y: Tensor) -> Tensor:
        """Return the loss of each 0/1 solution of `y` (B, ...), as (B,)."""

    def argmax(self, scores: Tensor, epsilon: float, structure: Structure) -> Tensor:
        """Return the solutions (B, ...) that maximise ``<scores, y> + epsilon * loss(y)``.

        Unless you give a positive epsilon, it is negative. `structure` is the one that the direct
        loss was given, with an ``argmax`` for linear scores. If it has a ``max_score``, clamp the
        scores that you pass to it there.
        """


class F1Loss:
    """One minus the F1 score of each item's labels, as a :class:`Loss`.

    F1 is twice the number of labels that are both on and true, over the number on plus the number
    true. It is 1 where there are none of either. It counts all the axes of an item together, so on
    images it is the Dice score. The structure may be :class:`Binary`, for which the maximiser
    takes O(N log N) on the CPU, or :class:`TopK`, :class:`Categorical` or :class:`Matching`.

    Args:
        truth: The true labels, 0 or 1, (B, ...).
    """

    def __init__(self, truth: Tensor) -> None:
        check_tensor("truth", truth, "B, N, ...", floating=False)
        check_items((truth != 0) & (truth != 1), "truth must hold only 0s and 1s, but does not")
        self.truth = truth.detach().bool()

    def _as_sets(self, name: str, value: Tensor) -> Tensor:
        """Turn (B, ...) or (B, K, ...) into (K, B, ...)."""
        check_tensor(name, value, floating=False)
        shape = self.truth.shape
        if value.shape != shape and value.shape[:1] + value.shape[2:] != shape:
            raise ValueError(
                f"{name} must have the shape of truth, {tuple(shape)}, or that with a second axis "
                f"of K, got {tuple(value.shape)}"
            )
        return value[None] if value.shape == shape else value.transpose(0, 1)

    def __call__(self, y: Tensor) -> Tensor:
        """Return 1 - F1 for labels (B, ...) as (B,), or for (B, K, ...) as (B, K)."""
        sets = self._as_sets("y", y)
        check_items(~((y >= 0) & (y <= 1)), "y must hold labels from 0 to 1, but does not")
        losses = self.values(widen(sets) if y.is_floating_point() else sets.float())
        return losses[0] if y.shape == self.truth.shape else losses.T

    def argmax(self, scores: Tensor, epsilon: float, structure: Structure | None = None) -> Tensor:
        """Maximise ``<scores, y> + epsilon * (1 - F1)``, by default over :class:`Binary` labels."""
        structure = Binary() if structure is None else as_structure(structure)
        self._as_sets("scores", scores)
        structure.check(scores)
        sets = self._as_sets("scores", read_scores(scores.detach()))
        found = self.solve(sets, check_number("epsilon", epsilon), structure).to(scores.dtype)
        return found[0] if scores.shape == self.truth.shape else found.transpose(0, 1)

    def values(self, y: Tensor) -> Tensor:
        """Return the losses of (R, B, ...), as (R, B)."""
        y, truth = y.flatten(2), self.truth.flatten(1).to(y)
        return (y - truth).abs().sum(2) / (y.sum(2) + truth.sum(1)).clamp(min=1)

    def solve(self, scores: Tensor, epsilon: float, structure: Structure) -> Tensor:
        """Maximise R sets of checked scores, (R, B, ...)."""
        method = type(structure).solve
        if method in (TopK.solve, Matching.solve):
            # With a fixed number of labels on, F1 is linear.
            truth = self.truth.to(scores)
            total = (structure.solve(scores[:1])[0] + truth).flatten(1).sum(1)
            gains = 2 * truth / total.clamp(min=1).view(-1, *[1] * (truth.ndim - 1))
            return structure.solve(scores - epsilon * gains)
        if method is not Binary.solve:
            raise TypeError(
                "F1Loss needs the structure Binary(), TopK(k), Categorical() or Matching(), "
                f"got {getattr(structure, 'function', structure)!r}. On others, use AnyLoss"
            )
        from spenlib.structures.kernels.f1 import solve_f1

        values = on_host(scores.flatten(2))
        solutions, labels = np.zeros_like(values), self.truth.flatten(1).numpy(force=True)
        solve_f1(values, values.argsort(), np.ascontiguousarray(labels), epsilon, solutions)
        return torch.from_numpy(solutions).view(scores.shape).to(scores)


class Candidates(NamedTuple):
    """The k best `solutions` (k, ...) of some problems, best first, and their `losses`."""

    solutions: Tensor
    losses: Tensor

    def argmax(self, scores: Tensor, epsilon: float | Tensor) -> Tensor:
        """Return the first candidate that maximises ``<scores, y> + epsilon * loss(y)``."""
        # As differences from the best, the sums leave out the large terms that all of them share.
        terms = (self.solutions - self.solutions[0]) * scores.nan_to_num(neginf=0)
        gains = terms.reshape(*self.losses.shape, -1).sum(-1) + epsilon * self.losses
        best = gains.argmax(0).view(1, *gains.shape[1:], *[1] * (terms.ndim - gains.ndim))
        return self.solutions.take_along_dim(best, 0)[0]


class AnyLoss:
    """Any function of a solution, such as one minus the F1 of spans, as a :class:`Loss`.

    It maximises ``<scores, y> + epsilon * function(y)`` among the `k` solutions with the highest
    scores, so it works on every structure that :func:`k_best` does. **That is exact** if there are
    at most `k` solutions, or if the k-th trails the first in score by at least ``abs(epsilon)``
    times the function's range. Otherwise it may miss a better solution further down.

    An item gives a gradient only if one of its `k` best has a lower loss than the first. With many
    solutions, first train on a likelihood or on linear costs. The default epsilon is chosen from
    the lowest loss among the `k`.

    Args:
        function: Maps one batch's 0/1 solutions (B, ...) to their finite losses (B,), as a tensor,
            an array or a list. It needs no gradient, and is called about `k` times for each draw.
        k: The number of solutions to try, at least 2.
    """

    def __init__(self, function: Callable[[Tensor], Any], k: int = 16) -> None:
        if not callable(function):
            raise TypeError(f"function must be callable, got {type(function).__name__}")
        self.function, self.k = function, check_count("k", k, 2)

    def __call__(self, y: Tensor) -> Tensor:
        """Return the function's values for solutions (B, ...), as (B,)."""
        if (values := self.function(y)) is None:
            raise TypeError("function must return one loss for each batch item, got None")
        return torch.as_tensor(values, dtype=widen(y).dtype).to(y.device)

    def argmax(self, scores: Tensor, epsilon: float, structure: Structure | Argmax) -> Tensor:
        """Maximise ``<scores, y> + epsilon * function(y)`` among the k best of scores (B, ...)."""
        solutions = widen(self.best(scores, structure)).transpose(0, 1)
        candidates = Candidates(solutions, loss_values(self, solutions))
        found = candidates.argmax(read_scores(scores.detach()), check_number("epsilon", epsilon))
        return found.to(scores.dtype)

    def best(self, scores: Tensor, structure: Structure | Argmax) -> Tensor:
        """Return the k best solutions, (B, k, ...). Past an item's last, its first is repeated."""
        found, values = k_best(scores, structure, self.k)
        missing = values.isneginf().view(*values.shape, *[1] * (scores.ndim - 1))
        return found[:, :1].where(missing, found)


def loss_values(loss: Loss, y: Tensor) -> Tensor:
    """Return the losses of solutions (R, B, ...), as (R, B)."""
    if type(loss) is F1Loss:
        return loss.values(y)
    values = y.new_empty(y.shape[:2])
    with full_precision(y):
        for row, one in zip(values, y, strict=True):
            value = torch.as_tensor(loss(one.clone()), dtype=y.dtype)
            if value.shape != row.shape:
                raise ValueError(
                    f"the loss object must return one value for each batch item, shape "
                    f"{tuple(row.shape)}, got {tuple(value.shape)}"
                )
            row.copy_(value.detach())
    check_finite("the loss object's value", values.T)
    return values


def loss_argmax(
    loss: Loss, scores: Tensor, epsilon: float, structure: Structure, dtype: torch.dtype
) -> Tensor:
    """Return the maximisers of scores (R, B, ...) plus `epsilon` times the loss, as `dtype`."""
    if type(loss) is F1Loss:
        return loss.solve(scores, epsilon, structure).to(dtype)
    scores = scores.to(dtype)
    return solve_each(lambda one: loss.argmax(one, epsilon, structure), scores, "the loss's argmax")
