"""Correcting answers with a few runs of the true simulator, in standard units.

This is defect correction. A run measures the defect, which is the simulator's outcome less the
forward model's, and the descent then solves for the forward model plus that defect. How the defect
changes as an answer moves is learned from all the runs for its row, by ridge regression on the
surrogate's whitened features. That is the Bayesian update of its last layer.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spenlib.energies.jacobians import times
from spenlib.estimators.inverse.functions import doubles
from spenlib.estimators.inverse.search import SAME, Answers, Search
from spenlib.estimators.tables import as_table, column_names

Simulator = Callable[[np.ndarray], Any]
# A shorter move, in standard deviations, is within the descent's own precision and earns no run.
_STILL = 1e-5
# The ridge, as a share of the features' squared length. It keeps noise in two nearly equal runs
# from passing for a slope. On the book's arm, 1e-8 did as well without noise, and worse with it.
_RIDGE = 1e-5


def by_name(simulator: Simulator, names: list[str]) -> Simulator:
    """Return `simulator`, taking the named columns from any data frame that holds them all."""

    def run(designs: np.ndarray) -> Any:
        table = as_table(simulator(designs))
        named = names and set(names) <= set(column_names(table))
        return table.rename(columns=str)[names] if named else table

    return run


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


def _regression(features: Tensor, defects: Tensor) -> Tensor:
    """Fit weights (B, F, P) to runs (B, R, F) and (B, R, P), which are NaN where there is none."""
    ridge = _RIDGE * features.square().sum(-1).nanmean(1)[:, None, None]
    # Centring leaves the mean defect unpenalised, since a simulator may differ by any constant.
    features, defects = ((a - a.nanmean(1, True)).nan_to_num(0, 0, 0) for a in (features, defects))
    gram = features @ features.mT + ridge * torch.eye(features.shape[1])
    return features.mT @ torch.linalg.solve_ex(gram, defects)[0]


def corrected(search: Search, rows: Tensor, found: Answers, f: Simulator, calls: int) -> Answers:
    """Return, for each answer to ``x[rows]``, the best of up to `calls` designs on which f ran.

    Their residuals are the measured ones, and infinite for an answer with no successful run.
    """
    model, best, y = search.model, found.designs.clone(), found.designs.clone()
    x, busy = search.x[rows, None], ~found.residuals.isinf().any(-1)
    # A repeat costs no run. It takes the result of the first answer that it equals, if that is run.
    first = (torch.cdist(y, y) < SAME).byte().argmax(-1)
    own = torch.arange(y.shape[1])
    first = first.where((busy & (first == own)).gather(1, first), own)
    busy &= first == own
    residuals = torch.full_like(found.residuals, torch.inf)
    features: list[Tensor] = []
    defects: list[Tensor] = []

    def expected(at: Tensor, designs: Tensor) -> Tensor:
        """Return what f should give near the last runs of the busy answers at these positions."""
        row, answer = busy.nonzero()[at].T
        moves = model.surrogate.whitened(designs) - features[-1][row, answer]
        return search.forward(designs) + defects[-1][row, answer] + times(weights[row].mT, moves)

    while busy.any():
        outcomes, calls = torch.full_like(residuals, torch.nan), calls - 1
        outcomes[busy] = model.x_axes.standardise(_run(f, model.place_inside(y[busy]), x.shape[2]))
        busy &= (outcomes.isfinite() | x.isnan()).all(-1)
        better = busy & ((outcomes - x).square().nanmean(-1) < residuals.square().nanmean(-1))
        best[better], residuals[better] = y[better], (outcomes - x)[better]
        if not (calls and busy.any()):
            break
        ends = y[busy]
        outcomes[busy] -= search.forward(ends)
        defects.append(outcomes.where(busy[..., None], torch.nan))
        features.append(model.surrogate.whitened(y).double().where(busy[..., None], torch.nan))
        weights = _regression(torch.cat(features, 1), torch.cat(defects, 1))
        allowed = ~search.solve(expected, rows[busy.nonzero()[:, 0]], ends[:, None]).isinf().any(1)
        again = allowed & ((ends - y[busy]).norm(dim=1) > _STILL)
        y[busy], busy = ends, busy.masked_scatter(busy, again)
    best, residuals = (part.take_along_dim(first[..., None], 1) for part in (best, residuals))
    return search.ranked(Answers(best, residuals, residuals.square()))
