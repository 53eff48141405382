"""The first derivatives of a gradient descent that has already been run without a graph.

Step t moves by ``-step_size * gradient``, and each later step multiplies a change in that move by
``I - step_size * Hessian``. The visited points are known, so one batched call gives the gradients
and Hessians of all steps, and only that one call is back-propagated.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def differentiable_end(
    expansion: Callable[[Tensor], tuple[Tensor, Tensor]],
    start: Tensor,
    path: Tensor,
    step_sizes: Tensor,
) -> Tensor:
    """Return the end of each path, with the graph that an unrolled descent would give it.

    Args:
        expansion: The energy's gradient and Hessian.
        start: The starts of M descents an input, with their graph, (B, M, D).
        path: Those starts and the point after each of T steps, detached, (B, M, T + 1, D).
        step_sizes: (T,).
    """
    steps, dim = len(step_sizes), start.shape[-1]
    gradients, hessians = expansion(path[:, :, :-1].reshape(len(path), -1, dim))
    identity, sizes = torch.eye(dim, dtype=path.dtype, device=path.device), -step_sizes[:, None]
    jacobians = torch.addcmul(identity, hessians.view(-1, steps, dim, dim), sizes.detach()[:, None])
    carries = [identity.expand(len(jacobians), -1, -1).contiguous()]
    for jacobian in reversed(jacobians.unbind(1)):
        carries.append(torch.bmm(jacobian, carries[-1]))
    moves = torch.cat([start.reshape(-1, 1, dim), gradients.view(-1, steps, dim) * sizes], 1)
    change = torch.bmm(
        (moves - moves.detach()).view(len(moves), 1, -1), torch.cat(carries[::-1], 1)
    )
    return path[:, :, -1] + change.view_as(start)
