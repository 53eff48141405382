"""Back-propagation along descents that have already been run without a graph.

A first derivative of a descent depends only on the energy's gradient and Hessian at the points
visited. Those are known after the first run, so all steps are evaluated in one batched call. The
optimizer then runs again on the linear maps ``y -> g_t + H_t (y - y_t)``, which visit the same
points and have the same first derivatives, at one small product a step.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def linearised(
    expansion: Callable[[Tensor], tuple[Tensor, Tensor]], visited: Tensor
) -> Callable[[Tensor], Tensor]:
    """Return a gradient function on (B * M, 1, D) that is linear around each point in turn.

    Args:
        expansion: The energy's gradient and Hessian.
        visited: The point before each of T steps, for M descents an input, (B, M, T, D).
    """
    batch, _, steps, dim = visited.shape
    points = visited.reshape(batch, -1, dim)
    gradients, hessians = expansion(points)
    intercepts = gradients - (hessians * points[..., None]).sum(-2)
    maps = zip(
        intercepts.view(-1, steps, 1, dim).unbind(1),
        hessians.view(-1, steps, dim, dim).unbind(1),
        strict=True,
    )

    def gradient(y: Tensor) -> Tensor:
        intercept, hessian = next(maps)
        return torch.baddbmm(intercept, y, hessian)

    return gradient
