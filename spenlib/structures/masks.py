"""Large negative scores, such as -1e9 or ``finfo.min``, that stand for "only if unavoidable".

In single precision a sum that holds such a mask loses every ordinary term: the other scores, the
noise and the costs. In double precision it keeps them, if the mask is first clamped.
"""

import math

import torch
from torch import Tensor

from spenlib.checks import check_items, has_values, widen

SINGLE = -(2.0**13)
"""Down to here, single precision still resolves a thousandth, and scores are left as they are."""
# Beside a mask so many times its size, double precision resolves a millionth of a score.
_DEPTH = 2.0**32
# A mask is this many times the highest score in size or, if that is zero, below the second number.
_RATIO, _BESIDE_ZERO = 1e3, -1e8


def check_scores(scores: Tensor) -> float:
    """Refuse NaN and +inf, and return the lowest finite score.

    A graph cannot read the scores, and must allow for a mask, so it gets -inf.
    """
    if not has_values(scores):
        return 0.0 if scores.is_meta else -math.inf
    lowest, highest = scores.aminmax()
    if not highest.item() < math.inf:
        check_items(scores.isnan(), "scores hold NaN")
        check_items(scores.isposinf(), "scores hold +inf")
    least = lowest.item()
    return least if least > -math.inf else scores.detach().nan_to_num(neginf=0).amin().item()


def read_scores(scores: Tensor) -> Tensor:
    """Check scores (B, ...), and return them in a precision in which they can be added up.

    Each item's finite scores are clamped at ``-2**32 * max(1, abs(top))``, where `top` is its
    highest score other than zero. ``finfo.min`` counts as below that floor, in any dtype.
    """
    if check_scores(scores) > SINGLE:
        return widen(scores)
    # MPS has no double precision.
    wide = scores.float() if scores.device.type == "mps" else scores.double()
    real = scores > torch.finfo(scores.dtype).min
    tops = wide.detach().where(real & (scores != 0), -math.inf).reshape(len(scores), -1).amax(1)
    floors = -_DEPTH * tops.nan_to_num(neginf=0).abs().clamp(min=1)
    floors = floors.view(-1, *[1] * (scores.ndim - 1))
    return wide.clamp(min=floors).where(real, floors).masked_fill(scores.isneginf(), -math.inf)


def masks_in(scores: Tensor) -> Tensor:
    """Mark the scores that are far below the highest.

    This decides the default epsilon, and whether a user's solver is given doubles. The built-in
    solvers do not depend on it.
    """
    limit = -_RATIO * widen(scores.amax()).abs()
    return scores < limit.where(limit != 0, _BESIDE_ZERO).clamp(max=SINGLE)
