"""Ways down a landscape. Each yields its iterates, so that a caller keeps only what it needs."""

import math
from collections.abc import Iterator

import torch
from torch import Generator, Tensor, nn

from spenlib.checks import check_count, check_fits, check_number, check_positive
from spenlib.energies.landscape import Landscape
from spenlib.energies.regions import Region


def log_parameter(name: str, value: float, steps: int) -> nn.Parameter:
    """Make one positive, trainable number a step, stored as its logarithm."""
    check_fits(f"steps={steps}", 4 * check_count("steps", steps))
    return nn.Parameter(torch.full((steps,), math.log(check_positive(name, value))))


class Unrolled(nn.Module):
    """An optimizer with a learned size for each step.

    Attributes:
        default_step: Whether the size of its steps was left to the library.
        units: The units of its steps, once they have been measured for a user's own energy.
    """

    def __init__(self, steps: int, step_size: float | None, default: float) -> None:
        super().__init__()
        self.default_step, self.units = step_size is None, Region()
        size = default if step_size is None else step_size
        self.log_step_sizes = log_parameter("step_size", size, steps)

    def step_sizes(self, like: Tensor) -> Tensor:
        """Return the step sizes, (steps,), with the dtype and device of `like`."""
        return self.log_step_sizes.exp().to(like)


class GradientDescent(Unrolled):
    r"""Unrolled gradient descent with a learned step size :math:`\eta_t` for each step.

    .. math:: v_t &= \beta v_{t-1} + \nabla E(y_{t-1}) \\ y_t &= y_{t-1} - \eta_t v_t

    With a built-in energy, every optimizer measures y in the units of the region. With one of your
    own, a `step_size` that you give applies to y as it is. The default is scaled to the energy's
    slope, so that a first step moves a typical start by a fiftieth of the region. That scale is
    measured once, when training begins. Until then it is measured for each input.

    Args:
        steps: The number of steps.
        step_size: The initial value of every :math:`\eta_t`. 0.05 by default.
        momentum: :math:`\beta`, from 0 to 1.
    """

    def __init__(
        self, steps: int = 10, *, step_size: float | None = None, momentum: float = 0.0
    ) -> None:
        super().__init__(steps, step_size, 0.05)
        self.momentum = check_number("momentum", momentum, 0, 1)

    def forward(
        self, landscape: Landscape, y: Tensor, generator: Generator | None = None
    ) -> Iterator[Tensor]:
        """Yield the point after each step."""
        velocity = None
        for step_size in self.step_sizes(y).unbind():
            gradient = landscape.gradient(y)
            if self.momentum and velocity is not None:
                gradient = gradient.add(velocity, alpha=self.momentum)
            velocity = gradient
            y = landscape.allowed(y, torch.addcmul(y, velocity, step_size, value=-1))
            yield y


class MirrorDescent(Unrolled):
    r"""Unrolled mirror descent, for labels in a :class:`Simplex` or a :class:`Box`.

    .. math:: z_t &= \beta_t z_{t-1} - \eta_t \nabla_y E(y_{t-1}) \\ y_t &= \text{softmax}(z_t)

    In a box, a sigmoid takes the place of the softmax. :class:`GradientDescent` on the logits z
    multiplies the slope by that of the softmax, which vanishes at a corner, so it cannot take back
    a choice. Here the slope acts in full, and :math:`\beta_t < 1` lets old evidence fade. Both
    numbers are learned for each step. With :math:`\beta_t = 0` this is mean-field inference.

    Args:
        steps: The number of steps.
        step_size: The initial value of every :math:`\eta_t`. 1 by default, which is scaled to an
            energy of your own as that of :class:`GradientDescent` is.
        decay: The initial value of every :math:`\beta_t`.
    """

    def __init__(
        self, steps: int = 12, *, step_size: float | None = None, decay: float = 0.8
    ) -> None:
        super().__init__(steps, step_size, 1.0)
        self.log_decays = log_parameter("decay", decay, steps)

    def forward(
        self, landscape: Landscape, z: Tensor, generator: Generator | None = None
    ) -> Iterator[Tensor]:
        """Yield the logits after each step. The landscape's gradient is the one in y."""
        for step_size, decay in zip(self.step_sizes(z), self.log_decays.exp().to(z), strict=True):
            z = landscape.allowed(z, torch.addcmul(decay * z, landscape.gradient(z), -step_size))
            yield z


class LineSearch(nn.Module):
    """Descent with backtracking line search, for test time. It has nothing to learn.

    Each start keeps its own step size. A trial that lowers the energy by a quarter of what the
    slope promises (Armijo's rule) is taken, and the step size grows by half. Otherwise the start
    stays and its step size halves. No start waits for another, and no energy ever rises.

    Args:
        steps: The number of trials.
        step_size: The first step size tried. 0.01 by default.
    """

    def __init__(self, steps: int = 50, *, step_size: float | None = None) -> None:
        super().__init__()
        self.steps = check_count("steps", steps)
        self.default_step, self.units = step_size is None, Region()
        self.step_size = check_positive("step_size", 0.01 if step_size is None else step_size)

    def forward(
        self, landscape: Landscape, y: Tensor, generator: Generator | None = None
    ) -> Iterator[Tensor]:
        """Yield the point after each trial."""
        y = landscape.allowed(y, y).detach()
        energy = landscape.energy(y).detach()[..., None]
        step_size = torch.full_like(energy, self.step_size)
        for _ in range(self.steps):
            with torch.no_grad():
                gradient = landscape.gradient(y)
                trial = landscape.allowed(y, y - step_size * gradient)
                if landscape.projection:  # Only the part of the slope that can be followed counts.
                    gradient = (y - trial) / step_size
                trial_energy = landscape.energy(trial)[..., None]
            promised = step_size * gradient.square().sum(-1, keepdim=True)
            # Reject on NaN: a comparison with NaN is false.
            taken = trial_energy < energy - promised / 4
            y, energy = trial.where(taken, y), trial_energy.where(taken, energy)
            step_size = torch.where(taken, step_size * 1.5, step_size / 2)
            yield y
