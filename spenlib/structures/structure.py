"""What the estimator needs from a set of structures: a batched argmax."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Generator, Tensor

from spenlib.checks import autocasting, check_items, check_tensor, widen
from spenlib.randomness import gumbel
from spenlib.structures.graph import Ranking
from spenlib.structures.lawler import rank_by_partition
from spenlib.structures.masks import masks_in, read_scores

Argmax = Callable[[Tensor], Tensor]
"""Maps scores (B, ...) to the 0/1 tensor y of that shape which maximises ``<scores, y>``."""

# Integer programs take an entry as whole within 1e-5 or less; this leaves a tenfold margin.
_ROUND_OFF = 1e-4


class Structure:
    """A set of 0/1 tensors over which a linear score can be maximised.

    A subclass defines :meth:`solve` or :meth:`argmax`; where it has both, the losses use its
    ``argmax``. A score of -inf forbids its entry. A finite mask, such as -1e9 or ``finfo.min``,
    is avoided where possible, and leaves the choice among the other entries intact where not. For
    that the built-in structures add in double precision, and scores more than 2³² times the size
    of an item's highest, and below -2³², count as equal. A solver of your own gets them clamped
    there, in their own precision or, if its solution needs a mask, again as doubles.

    The built-in structures take further axes after the batch's, such as one for K score sets. Each
    place along them holds a problem of its own.
    """

    axes = "B, ..."
    max_score = math.inf
    """The highest score that the solver takes. Set it to 0 in a subclass for Dijkstra's algorithm.

    A higher score of yours is an error. Scores are clamped there after the noise is added, and
    again after the loss is, so the solver never sees a negative cost. The direct losses pass their
    gradient straight through the clamp, so it is biased while costs are small beside sigma.
    """
    takes_doubles = False
    # The default epsilon takes these shares of a lead in score, and of the part of it due to noise.
    # They come from training on paths, knapsacks and matchings. A first share of 1.5 shrinks scores
    # that have no noise, which raised a path's regret from 7.7% to 10.3%. A second share of 0
    # raised it from 6.7% to 6.9% with noise.
    epsilon_shares = 0.5, 1.5

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # A parent's ranking knows nothing of the solutions that a new solver allows.
        if "solve" in vars(cls) and "rank_solutions" not in vars(cls):
            cls.rank_solutions = Structure.rank_solutions  # type: ignore[method-assign]

    def check(self, scores: Tensor) -> None:
        """Refuse scores (B, ...) of the wrong shape, or above `max_score`."""
        further_axes = "...," in self.axes
        check_tensor("scores", scores, "B, ..." if further_axes else self.axes)
        if further_axes and (scores.ndim < self.axes.count(",") or not scores.numel()):
            raise ValueError(
                f"scores must have shape ({self.axes}) with no empty axis, "
                f"got {tuple(scores.shape)}"
            )
        if self.max_score < math.inf:
            why = "undirected edges and cycles allow no negative cost: pass -costs or -softplus(x)"
            problem = f"scores must be at most {self.max_score:g} ({why}), but one is higher"
            check_items(scores > self.max_score, problem)

    def clamp(self, scores: Tensor) -> Tensor:
        """Lower to `max_score` the scores that are above it."""
        return scores.clamp(max=self.max_score) if self.max_score < math.inf else scores

    def most_ones(self, shape: torch.Size) -> int:
        """Bound the number of ones in a solution for one batch item of this shape."""
        return shape.numel()

    def solve(self, scores: Tensor) -> Tensor:
        """Maximise R sets of checked scores for each batch item, (R, B, ...).

        Raises:
            ValueError: A batch item has no structure with a finite score.
        """
        raise NotImplementedError("a Structure must define solve, or its own argmax")

    def rank_solutions(self, scores: Tensor, k: int) -> Ranking:
        """Find the k best for checked scores (B, ...). This way needs nothing but the solver."""
        if self.max_score < math.inf:
            raise TypeError(
                "the K best need a solver that takes scores of any size, but this one has "
                f"max_score={self.max_score:g}. For routes, use ShortestPath with its own solver"
            )
        return rank_by_partition(self.solve, scores, k)

    def draw_noise(self, shape: Sequence[int], like: Tensor, generator: Generator | None) -> Tensor:
        """Draw independent standard Gumbel noise, with the dtype and device of `like`."""
        return gumbel(shape, like, generator)

    def mask_noise(self, noise: Tensor) -> Tensor:
        """Zero, in place, the entries of `noise` (R, B, ...) whose scores take no noise."""
        return noise

    def argmax(self, scores: Tensor) -> Tensor:
        """Return the best structure for each batch item: 0/1, shaped and typed like `scores`."""
        self.check(scores)
        plain = read_scores(scores.detach())
        return self.solve_like(plain[None], widen(scores))[0].to(scores.dtype)

    def solve_like(self, scores: Tensor, like: Tensor) -> Tensor:
        """Maximise scores (R, B, ...) that may be wider than `like`, and answer in its dtype."""
        scores = self.clamp(scores)
        if scores.dtype == like.dtype:
            return self.solve(scores)
        if self.takes_doubles:
            return self.solve(scores).to(like.dtype)
        found = self.solve(scores.to(like.dtype))
        return self.solve(scores).to(like.dtype) if found[masks_in(scores)].any() else found


def across_sets(function: Callable[[Tensor], Tensor], values: Tensor, k: int) -> Tensor:
    """Apply a function of (R, B, ...) to (R, B * k, ...), where k items in a row share an input.

    The function sees the inputs' own batch, so any data that it holds for each item still fits.
    """
    if k == 1:
        return function(values)
    results = function(values.unflatten(1, (-1, k)).transpose(1, 2).flatten(0, 1))
    return results.unflatten(0, (-1, k)).transpose(1, 2).flatten(1, 2)


def full_precision(like: Tensor) -> AbstractContextManager[Any]:
    """Turn autocast off: a user's solver that sums in half precision would miss the maximum."""
    return torch.autocast(like.device.type, enabled=False) if autocasting(like) else nullcontext()


def solve_each(function: Argmax, scores: Tensor, name: str) -> Tensor:
    """Call a user's maximiser on each set of scores (R, B, ...), and check what it returns."""
    solutions = torch.empty_like(scores)
    with full_precision(scores):
        for solution, one in zip(solutions, scores, strict=True):
            # The copy lets the function write to its argument.
            copy = one.clone(memory_format=torch.contiguous_format)
            found = torch.as_tensor(function(copy), dtype=scores.dtype)
            if found.shape != one.shape:
                raise ValueError(
                    f"{name} must return the shape of its scores, {tuple(one.shape)}, "
                    f"got {tuple(found.shape)}"
                )
            solution.copy_(found.detach())
    whole = solutions.round()
    solutions = whole.where((solutions - whole).abs() <= _ROUND_OFF, solutions)
    outside = ~((solutions >= 0) & (solutions <= 1))
    check_items(outside.any(0), f"{name} must return 0s and 1s, but did not")
    forbidden = (solutions != 0) & scores.isneginf()
    check_items(forbidden.any(0), f"no feasible solution: {name} chose a score of -inf")
    return solutions


class _UserStructure(Structure):
    """A user's argmax, called once for each set of scores so that it sees the batch as given."""

    def __init__(self, function: Argmax) -> None:
        self.function = function

    @property
    def owner(self) -> Structure:
        """The structure whose method this is, if any. Its checks and its noise still apply."""
        owner = getattr(self.function, "__self__", None)
        return owner if isinstance(owner, Structure) else Structure()

    @property
    def epsilon_shares(self) -> tuple[float, float]:  # type: ignore[override]
        return self.owner.epsilon_shares

    @property
    def max_score(self) -> float:  # type: ignore[override]
        return self.owner.max_score

    def check(self, scores: Tensor) -> None:
        self.owner.check(scores)

    def draw_noise(self, shape: Sequence[int], like: Tensor, generator: Generator | None) -> Tensor:
        return self.owner.draw_noise(shape, like, generator)

    def mask_noise(self, noise: Tensor) -> Tensor:
        return self.owner.mask_noise(noise)

    def solve(self, scores: Tensor) -> Tensor:
        return solve_each(self.function, scores, "the argmax function")


def as_structure(structure: Structure | Argmax) -> Structure:
    """Accept a structure, any object with an ``argmax`` method, or a plain argmax function."""
    function = getattr(structure, "argmax", structure)
    if isinstance(structure, type) or not callable(function):
        raise TypeError(
            f"structure must be an instance such as Matching(), or a function, got {structure!r}"
        )
    if isinstance(structure, Structure) and getattr(function, "__func__", None) is Structure.argmax:
        return structure
    return _UserStructure(function)
