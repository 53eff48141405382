"""Measures of an energy on the unit square, taken on a grid."""

import math

import torch
from torch import Tensor, nn


def square(points: int = 100, device: str | torch.device = "cpu") -> Tensor:
    """Return the centres of a grid of cells on the unit square, (points², 2), x varying fastest."""
    axis = (torch.arange(points, device=device) + 0.5) / points
    return torch.cartesian_prod(axis, axis).flip(1)


@torch.no_grad()
def count_minima(energy: nn.Module, x: Tensor) -> Tensor:
    """Count each input's local minima, as grid cells lower than all others within 0.1."""
    values = energy(x, square(50, x.device).expand(len(x), -1, -1)).view(-1, 1, 50, 50)
    return (values == -nn.functional.max_pool2d(-values, 11, 1, 5)).sum((1, 2, 3))


@torch.no_grad()
def log_likelihood(energy: nn.Module, x: Tensor, y: Tensor) -> float:
    """Return the mean log density of targets, normalised by a sum over a grid on the square."""
    cells = square(80, x.device).expand(len(x), -1, -1)
    normaliser = (-energy(x, cells)).logsumexp(1) - math.log(cells.shape[1])
    return float(-energy(x, y).mean() - normaliser.mean())
