"""The Oracle-K cost: that of the best of K predictions (Guzman-Rivera et al., 2012)."""

from collections.abc import Callable

import torch
from torch import Tensor

from spenlib.checks import (
    check_fits,
    check_number,
    check_positive,
    check_tensor,
    widen,
)

Cost = Callable[[Tensor, Tensor], Tensor]
"""Maps predictions and targets, both (..., D), to one cost for each pair, (...)."""
AIDS = ("relax", "temperature", "diversity", "bandwidth", "ranking")
"""The keywords of a loss that help training, and have no place in an evaluation."""


def is_on(aid: float | Tensor) -> bool:
    """Say whether an aid is in use. One that comes as a tensor is not read."""
    return isinstance(aid, Tensor) or aid != 0


def squared_distance(predictions: Tensor, targets: Tensor) -> Tensor:
    """Return the squared Euclidean distance along the last axis, in at least single precision."""
    wide = widen(predictions) if isinstance(predictions, Tensor) else predictions
    return ((wide - targets) ** 2).sum(-1)


def as_targets(y: Tensor, predictions: Tensor) -> Tensor:
    """Return `y` as (B, M, D), refusing any shape that would only match by broadcasting."""
    check_tensor("y", y, floating=False)
    batch, _, dim = predictions.shape
    if y.ndim not in (2, 3) or len(y) != batch or y.shape[-1] != dim or y.numel() == 0:
        raise ValueError(
            f"y must have shape ({batch}, {dim}) or ({batch}, M, {dim}) to match predictions "
            f"of shape {tuple(predictions.shape)}, got {tuple(y.shape)}"
        )
    y = y if y.is_floating_point() else y.to(torch.promote_types(predictions.dtype, torch.float32))
    return y[:, None] if y.ndim == 2 else y


def cost_table(predictions: Tensor, y: Tensor, cost: Cost = squared_distance) -> Tensor:
    """Return the cost of each of K predictions against each of M targets, (B, M, K)."""
    check_tensor("predictions", predictions, "B, K, D")
    predictions = widen(predictions)
    y = widen(as_targets(y, predictions))
    pairs = torch.broadcast_tensors(predictions[:, None], y[:, :, None])
    check_fits("the table of costs", pairs[0].numel() * predictions.itemsize, predictions.device)
    table = cost(*pairs)
    if table.shape != pairs[0].shape[:-1]:
        raise ValueError(
            f"cost must reduce the last axis only: from shape {tuple(pairs[0].shape)} "
            f"it returned {tuple(table.shape)}"
        )
    return table


def oracle_cost(
    predictions: Tensor,
    y: Tensor,
    *,
    cost: Cost = squared_distance,
    relax: float = 0.0,
    temperature: float = 0.0,
    diversity: float = 0.0,
    bandwidth: float = 1.0,
) -> Tensor:
    r"""Return the mean over targets of :math:`\min_k \Delta(y_k, y^*)`.

    The last four arguments are aids to training; leave them out to evaluate. Costs are computed and
    returned in at least single precision, since a square soon overflows half precision.

    Args:
        predictions: K predictions for each input, (B, K, D). An array gives a float.
        y: One target (B, D) or several (B, M, D) for each input.
        cost: The cost :math:`\Delta` of one prediction, from two (..., D) tensors to (...).
        relax: The weight moved from the best prediction to the mean of all K, so that a
            prediction that never wins still gets a gradient.
        temperature: If positive, weights the K costs by ``softmax(-cost / temperature)``
            in place of taking the least. Anneal it to zero.
        diversity: The weight of a penalty on similar predictions: the mean over pairs of
            ``exp(-squared distance / bandwidth**2)``.
        bandwidth: The distance at which that penalty fades.
    """
    check_number("relax", relax, 0, 1)
    check_number("temperature", temperature, 0)
    check_number("diversity", diversity, 0)
    check_positive("bandwidth", bandwidth)
    table = cost_table(predictions, y, cost)
    if is_on(temperature):
        excess = (table - table.amin(-1, keepdim=True)).detach()
        # A temperature that rounds to zero would turn the winner's 0 into NaN.
        weights = (excess / -temperature).where(excess > 0, 0).softmax(-1)
        total = (weights * table).sum(-1).mean()
    else:
        # `min` sends the whole gradient to one of tied predictions, which pulls them apart.
        total = table.min(-1).values.mean()
    if is_on(relax):
        total = total + relax * (table.mean() - total)
    k = predictions.shape[1]
    if is_on(diversity) and k > 1:
        distances = cost_table(predictions, predictions)
        similarity = (distances / -(bandwidth**2)).exp()
        total = total + diversity * (k * similarity.mean() - 1) / (k - 1)
    return total
