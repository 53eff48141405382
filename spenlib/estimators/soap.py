"""SOAP: Adam in the eigenvectors of Shampoo's preconditioner, for small weight matrices.

An answer can be no more exact than the learned forward model. In the same time, this leaves that
model with a far smaller error than Adam does, because it undoes the correlation between units.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

# The weight of a new gradient in the running mean, and in the running second moments.
_MEAN, _SQUARE = 0.05, 0.02
# Steps between new eigenvectors, which cost as much as several steps. The first few all get them.
_REFRESH = 25


def _eigenvectors(moments: Tensor) -> Tensor:
    # In double precision on the CPU: some devices have no such kernel, and moments may be tiny.
    return torch.linalg.eigh(moments.cpu().double())[1].to(moments.dtype).to(moments.device)


class Soap(torch.optim.Optimizer):
    """Updates matrices only."""

    def __init__(self, matrices: Iterable[Tensor], rate: float) -> None:
        super().__init__(matrices, {"lr": rate})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Take one step along the matrices' gradients."""
        (group,) = self.param_groups
        for weight in group["params"]:
            slope, state = weight.grad, self.state[weight]
            if not state:
                state.update(step=0, mean=0 * slope, square=0 * slope)
                state.update(rows=slope @ slope.T, columns=slope.T @ slope)
            state["rows"].addmm_(slope, slope.T, beta=1 - _SQUARE, alpha=_SQUARE)
            state["columns"].addmm_(slope.T, slope, beta=1 - _SQUARE, alpha=_SQUARE)
            if state["step"] < _REFRESH or not state["step"] % _REFRESH:
                state["axes"] = _eigenvectors(state["rows"]), _eigenvectors(state["columns"])
            state["step"] += 1
            left, right = state["axes"]
            mean = left.T @ state["mean"].lerp_(slope, _MEAN) @ right
            size = state["square"].lerp_((left.T @ slope @ right).square(), _SQUARE).sqrt()
            # An old size does not fit new axes, so it must not let the mean through magnified.
            move = (mean / size).nan_to_num(0).clamp(-1, 1)
            weight.addmm_(left @ move, right.T, alpha=-group["lr"])
