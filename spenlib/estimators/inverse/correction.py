"""Correcting answers with a few runs of the true simulator, in standard units.

This is defect correction. A run measures the defect, which is the simulator's outcome less the
forward model's, and the descent then solves for the forward model plus that defect. From the second
run on, Broyden's secant update also estimates how the defect changes with the design.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spenlib.energies.jacobians import times
from spenlib.estimators.inverse.functions import doubles
from spenlib.estimators.inverse.search import Answers, Search

Simulator = Callable[[np.ndarray], Any]
# A shorter move, in standard deviations, is within the descent's own precision and earns no run.
_STILL = 1e-5


def _run(simulator: Simulator, designs: Tensor, columns: int) -> Tensor:
    """Return the simulator's outcomes (M, P) for designs (M, D), both in the user's units."""
    shape = len(designs), columns
    rule = f"simulator must map a NumPy array {tuple(designs.shape)} to numbers of shape {shape}"
    try:
        with torch.enable_grad():  # The simulator may use autograd for ends of its own.
            outcomes = doubles(simulator(designs.numpy()))
    except Exception as error:
        error.add_note(f"{rule}, with NaN for a run that fails.")
        raise
    if shape not in (outcomes.shape, (*outcomes.shape, 1)):
        raise ValueError(f"{rule}, got shape {tuple(outcomes.shape)}")
    return outcomes.view(shape)


def corrected(search: Search, rows: Tensor, found: Answers, f: Simulator, calls: int) -> Answers:
    """Return, for each answer to ``x[rows]``, the best of up to `calls` designs on which f ran.

    Their residuals are the measured ones, and infinite for an answer with no successful run.
    """
    model, shape = search.model, found.designs.shape[:2]
    rows, y = rows.repeat_interleave(shape[1]), found.designs.flatten(0, 1).clone()
    x, best, last = search.x[rows], y.clone(), y.clone()
    residuals, defects = torch.full_like(x, torch.inf), torch.zeros_like(x)
    slopes = x.new_zeros(*x.shape, y.shape[1])
    busy = torch.arange(len(y))[~found.residuals.isinf().any(-1).flatten()]

    def expected(at: Tensor | slice, designs: Tensor) -> Tensor:
        """Return what f should give ``busy[at]``: the forward model plus the defect's tangent."""
        i = busy[at]
        return search.forward(designs) + defects[i] + times(slopes[i], designs - last[i])

    while len(busy):
        outcomes = model.x_axes.standardise(_run(f, model.place_inside(y[busy]), x.shape[1]))
        ran = (outcomes.isfinite() | x[busy].isnan()).all(1)
        busy, outcomes, calls = busy[ran], outcomes[ran], calls - 1
        miss, now = outcomes - x[busy], y[busy]
        better = miss.square().nanmean(1) < residuals[busy].square().nanmean(1)
        best[busy[better]], residuals[busy[better]] = now[better], miss[better]
        if not (calls and len(busy)):
            break
        # The least change of the slopes that explains this run. The first has no step, so none.
        step, surprise = now - last[busy], outcomes - expected(slice(None), now)
        change = surprise[..., None] * step[:, None] / step.square().sum(1)[:, None, None]
        slopes[busy] += change.nan_to_num(0, 0, 0)
        last[busy], defects[busy] = now, outcomes - search.forward(now)
        allowed = ~search.solve(expected, rows[busy], now[:, None]).isinf().any(1)
        y[busy] = now
        busy = busy[allowed & ((now - last[busy]).norm(dim=1) > _STILL)]
    residuals = residuals.unflatten(0, shape)
    return search.ranked(Answers(best.unflatten(0, shape), residuals, residuals.square()))
