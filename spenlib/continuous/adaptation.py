"""Step-size adaptation for HMC, separately for every chain."""

import math

import torch
from torch import Tensor


class StepSizeAdapter:
    """Steers each chain's step size towards a target acceptance rate.

    The logarithm of the step size moves by ``gain * (acceptance - target)``. A chain's gain falls
    only when that error changes sign (Kesten's rule), so a step size that is wrong by orders of
    magnitude is corrected at full speed, and one that is about right settles. No chain sees
    another, so a bad chain or an input of another scale cannot disturb the rest.
    """

    def __init__(self, step_size: Tensor, target: float) -> None:
        self.target = target
        self.log_step_size = step_size.log()
        self.crossings = torch.ones_like(step_size)
        self.error = torch.zeros_like(step_size)
        # On a flat energy every proposal is accepted, and the step size would overflow.
        self.limit = math.log(torch.finfo(step_size.dtype).max) / 2

    def update(self, acceptance: Tensor) -> Tensor:
        """Take in one trajectory's acceptance probabilities and return the next step sizes."""
        error = acceptance - self.target
        self.crossings += (error * self.error).lt_(0)
        self.error = error
        self.log_step_size.addcdiv_(error, self.crossings, value=3).clamp_(-self.limit, self.limit)
        return self.log_step_size.exp()
