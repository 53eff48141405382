"""What the estimator needs from a set of structures: a batched argmax."""

import math
from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor

from spenlib.checks import autocasting, check_items, check_tensor
from spenlib.discrete.masks import SHALLOWEST, Mask, join_masks, split_masks

Argmax = Callable[[Tensor], Tensor]
"""Maps scores (B, ...) to the 0/1 tensor y of that shape which maximises ``<scores, y>``."""

# Integer programs take an entry as whole within 1e-5 or less; this leaves a tenfold margin.
_ROUND_OFF = 1e-4


class Structure:
    """A set of 0/1 tensors over which a linear score can be maximised.

    A subclass defines :meth:`solve` or :meth:`argmax`; where it has both, the losses use its
    ``argmax``. A score of -inf forbids its entry. A finite mask, such as -1e9 or ``finfo.min``,
    is avoided where possible, and leaves the choice among the other entries intact where not.
    """

    axes = "B, ..."

    def check(self, scores: Tensor) -> None:
        """Refuse scores (B, ...) of the wrong shape."""
        check_tensor("scores", scores, self.axes)

    def most_ones(self, shape: torch.Size) -> int:
        """Bound the number of ones in a solution for one batch item of this shape."""
        return shape.numel()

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
        plain, masks = read_scores(scores.detach())
        return solve_masked(self, plain[None], masks)[0].to(scores.dtype)


def widen(scores: Tensor) -> Tensor:
    """Return `scores` in at least single precision: half precision cannot tell their sums apart."""
    return scores.float() if scores.itemsize < 4 else scores


def read_scores(scores: Tensor) -> tuple[Tensor, list[Mask]]:
    """Refuse NaN and +inf. Return the scores in at least single precision, their masks apart."""
    wide = widen(scores)
    if scores.is_meta:
        return wide, []
    lowest, highest = wide.aminmax()
    if not highest.item() < math.inf:
        check_items(scores.isnan(), "scores hold NaN")
        check_items(scores.isposinf(), "scores hold +inf")
    return (wide, []) if lowest.item() > -SHALLOWEST else split_masks(wide, scores.dtype)


def solve_masked(structure: Structure, scores: Tensor, masks: list[Mask]) -> Tensor:
    """Maximise scores (R, B, ...) together with the masks that were taken out of them."""
    if masks:
        scores = join_masks(scores, masks, structure.most_ones(scores.shape[2:]))
    return structure.solve(scores)


class _UserStructure(Structure):
    """A user's argmax, called once for each set of scores so that it sees the batch as given."""

    def __init__(self, function: Argmax) -> None:
        self.function = function

    @property
    def owner(self) -> Structure:
        """The structure whose method this is, if any. Its checks and its noise still apply."""
        owner = getattr(self.function, "__self__", None)
        return owner if isinstance(owner, Structure) else Structure()

    def check(self, scores: Tensor) -> None:
        self.owner.check(scores)

    def mask_noise(self, noise: Tensor) -> Tensor:
        return self.owner.mask_noise(noise)

    def solve(self, scores: Tensor) -> Tensor:
        solutions = torch.empty_like(scores)
        # A solver that sums in half precision would miss the maximum.
        device = scores.device.type
        with torch.autocast(device, enabled=False) if autocasting(scores) else nullcontext():
            for solution, one in zip(solutions, scores, strict=True):
                # The copy lets the function write to its argument.
                found = torch.as_tensor(self.function(one.clone()), dtype=scores.dtype)
                if found.shape != one.shape:
                    raise ValueError(
                        f"the argmax function must return the shape of its scores, "
                        f"{tuple(one.shape)}, got {tuple(found.shape)}"
                    )
                solution.copy_(found.detach())
        whole = solutions.round()
        solutions = whole.where((solutions - whole).abs() <= _ROUND_OFF, solutions)
        outside = ~((solutions >= 0) & (solutions <= 1))
        check_items(outside.any(0), "the argmax function must return 0s and 1s, but did not")
        forbidden = (solutions != 0) & scores.isneginf()
        check_items(forbidden.any(0), "no feasible solution: the argmax chose a score of -inf")
        return solutions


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
