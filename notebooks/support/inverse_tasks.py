"""The forward models of the chapter on inverse problems, with their priors and their obstacles."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

REACH, DISC, DISC_RADIUS = 2.0, (0.9, 0.0), 0.2
BALL, BALL_RADIUS = (0.25, 0.0, 0.55), 0.25
_GRAVITY, _MASS, _DRAG = 9.81, 0.2, 0.25
# From each joint of the arm in space to the next, along its own z axis.
_LINKS = (0.15, 0.2, 0.2, 0.2, 0.2, 0.1, 0.1)
_LIMITS = np.array([2.9, 2.0, 2.9, 2.0, 2.9, 2.0, 2.9])
# The tool is off the last axis, so that the last joint matters.
_TOOL = 0.08


def sine(y: Tensor) -> Tensor:
    """Return sin 3πy₁ + cos 3πy₂, (..., 1)."""
    return (3 * math.pi * y[..., :1]).sin() + (3 * math.pi * y[..., 1:]).cos()


def arm_points(y: Tensor) -> Tensor:
    """Return the planar arm's base, its two joints and its tip, (..., 4, 2)."""
    slider, first, second, third = y.unbind(-1)
    headings = torch.stack([first, second - first, third - second - first], -1)
    links = torch.stack([headings.cos(), headings.sin()], -1) * y.new_tensor([[0.5], [0.5], [1]])
    base = torch.stack([torch.zeros_like(slider), slider], -1)
    return torch.cat([base[..., None, :], links], -2).cumsum(-2)


def ballistics(y: Tensor) -> Tensor:
    """Return where a ball lands, (..., 1), from its launch point, angle and speed."""
    across, height, angle, speed = y.split(1, -1)
    rate = _DRAG / _MASS
    terminal = _GRAVITY / rate
    rise = (speed * angle.sin() + terminal) / rate
    # Height is concave in time, so Newton's method cannot overshoot from this late beginning.
    time = (height + rise) / terminal
    for _ in range(20):
        decay = (-rate * time).exp()
        time = time - (height + rise * (1 - decay) - terminal * time) / (
            rate * rise * decay - terminal
        )
    return across + speed * angle.cos() / rate * (1 - (-rate * time).exp())


def robot_points(y: Tensor) -> Tensor:
    """Return the ends of the seven links of an arm in space, then its tool, (..., 8, 3).

    The joints turn about their own z and y axes by turns.
    """
    across, side, along = torch.eye(3).to(y).expand(*y.shape[:-1], 3, 3).unbind(-2)
    links = []
    for joint, (angle, length) in enumerate(zip(y.split(1, -1), _LINKS, strict=True)):
        cos, sin = angle.cos(), angle.sin()
        if joint % 2:
            along, across = cos * along + sin * across, cos * across - sin * along
        else:
            across, side = cos * across + sin * side, cos * side - sin * across
        links.append(length * along)
    return torch.stack([*links, _TOOL * across], -2).cumsum(-2)


def stuck_slider(x: Tensor, y: Tensor) -> Tensor:
    """Hold the planar arm's slider at zero."""
    return y[..., :1]


def outside_disc(x: Tensor, y: Tensor) -> Tensor:
    """Keep the planar arm's two joints out of the disc."""
    return (DISC_RADIUS - (arm_points(y)[..., 1:3, :] - y.new_tensor(DISC)).norm(dim=-1)).relu()


def outside_ball(x: Tensor, y: Tensor) -> Tensor:
    """Keep the ends of the robot's links out of the ball, as one violation: the deepest."""
    distance = (robot_points(y)[..., :-1, :] - y.new_tensor(BALL)).norm(dim=-1)
    return (BALL_RADIUS - distance.amin(-1, keepdim=True)).relu()


def _launches(random: np.random.Generator, rows: int) -> np.ndarray:
    point = random.normal([0, 1.5], 0.5, (rows, 2)).clip([-np.inf, 0])
    return np.c_[point, np.radians(random.uniform(9, 81, rows)), random.poisson(15, rows)]


class Task(NamedTuple):
    """A forward model, and a way to draw so many designs."""

    forward: Callable[[Tensor], Tensor]
    prior: Callable[[np.random.Generator, int], np.ndarray]

    def pairs(self, rows: int, *seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Draw outcomes (N, P) and their designs (N, D)."""
        designs = self.prior(np.random.default_rng(seed), rows)
        return self.forward(torch.tensor(designs)).numpy(), designs

    def errors(self, outcomes: np.ndarray, designs: np.ndarray) -> np.ndarray:
        """Return the true mean squared error of each of K designs for each outcome, (N, K)."""
        reached = self.forward(torch.tensor(designs).double()).numpy()
        return np.square(reached - outcomes[:, None]).mean(-1)


TASKS = {
    "sine": Task(sine, lambda random, rows: random.uniform(-1, 1, (rows, 2))),
    "arm": Task(
        lambda y: arm_points(y)[..., -1, :],
        lambda random, rows: random.normal(0, [0.25, 0.5, 0.5, 0.5], (rows, 4)),
    ),
    "ballistics": Task(ballistics, _launches),
}
ROBOT = Task(
    lambda y: robot_points(y)[..., -1, :],
    lambda random, rows: random.uniform(-_LIMITS, _LIMITS, (rows, 7)),
)
