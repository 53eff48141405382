"""The leapfrog integrator, shared by HMC and the unrolled Hamiltonian predictor."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class PhasePoint(NamedTuple):
    """A position, its momentum and the energy's gradient there, each (B, K, D)."""

    position: Tensor
    momentum: Tensor
    gradient: Tensor


def leapfrog(
    gradient_at: Callable[[Tensor], Tensor], state: PhasePoint, step_size: Tensor, steps: int
) -> PhasePoint:
    """Follow Hamiltonian dynamics with unit mass.

    Reversible and volume-preserving. The state carries its gradient, so each step evaluates
    `gradient_at` once, and the half kicks between steps are merged.
    """
    position, momentum, gradient = state
    for step in range(steps):
        momentum = torch.addcmul(momentum, step_size, gradient, value=-1 if step else -0.5)
        position = torch.addcmul(position, step_size, momentum)
        gradient = gradient_at(position)
    return PhasePoint(position, torch.addcmul(momentum, step_size, gradient, value=-0.5), gradient)
