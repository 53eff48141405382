"""Finding K good and different designs for each outcome, in standard units.

An outcome that is left free is NaN, and so are its residuals. Means over columns pass over them.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from spenlib.descent.constraints import MET, ROUNDS, Projection, joined
from spenlib.descent.gauss_newton import GaussNewton
from spenlib.energies.autodiff import landscape_of
from spenlib.energies.residual import ResidualEnergy
from spenlib.estimators.inverse.functions import Function, read_constraint, read_forward
from spenlib.estimators.inverse.manifold import ON
from spenlib.estimators.inverse.model import InverseModel

NEGLIGIBLE = 1e-5
"""A squared error of this share of an outcome's variance is no miss, however exact the model is."""
SAME = 1e-3
"""Designs are the same if they are this near, in standard deviations."""
# The descent goes in rounds of so many steps, so that only the hard starts pay for the long ones.
# A start drops out when a round leaves over _STALLED of its squared residual, or under _SOLVED of
# the tolerance.
_STEPS, _STALLED, _SOLVED = (3, 3, 5, 8, 12, 16), 0.9, 1e-6
# While spare starts are still to come, a slow start gets only so many rounds. With all of them,
# prediction on the book's arm task takes a third longer.
_FEW_ROUNDS = 3
# An outcome that lacks K good answers gets so many batches of spare starts, which double in size.
_RESTARTS, _FIRST_BATCH = 3, 8


class Answers(NamedTuple):
    """Designs (B, K, D), their residuals (B, K, P), and their expected squared errors (B, K, P)."""

    designs: Tensor
    residuals: Tensor
    squares: Tensor

    def by(self, key: Tensor, k: int | None = None) -> "Answers":
        """Return the k of least `key` (B, K), in order. Ties stay as they are."""
        order = key.argsort(dim=1, stable=True)[:, :k, None]
        return Answers(*(part.take_along_dim(order, 1) for part in self))


def misses(squares: Tensor, tolerance: Tensor | float) -> Tensor:
    """Mark the squared errors (..., P) that are beyond the tolerance."""
    return (squares / tolerance).nanmean(-1) > 1


class NumberedResiduals(ResidualEnergy):
    """The energy of M designs (M, 1, D) that each have a problem of their own.

    Its function maps the problems' numbers (M,) and the designs (M, D) to residuals (M, R).
    """

    def residuals(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the residuals (M, 1, R) of the problems with numbers x."""
        return self.model(x, y[:, 0])[:, None]  # type: ignore[call-arg]


class BoxProjection(Projection):
    """The projection onto bounds alone, which spends nothing on the many points inside them."""

    def distance(self, u: Tensor) -> Tensor:
        """Return how far each point (M, 1, D) is beyond the bounds, (M, 1)."""
        return self.violations(u)[0].abs().amax(-1)

    def slide(self, origin: Tensor, u: Tensor, freedom: Any = None) -> Tensor:
        """Turn the steps that end outside."""
        if not (out := self.distance(u)[:, 0] > 0).any():
            return u
        return u.index_put((out,), super().slide(origin[out], u[out], freedom[out]))

    def __call__(self, u: Tensor, freedom: Any = None, rounds: int = ROUNDS) -> Tensor:
        """Project the points that are outside."""
        if not (out := self.distance(u)[:, 0] > 0).any():
            return u
        return u.index_put((out,), super().__call__(u[out], freedom[out], rounds))


class Search:
    """Descends from given starts, and replaces the answers that fail or repeat another.

    Args:
        model: The fitted model.
        X: All the wanted outcomes in the user's units, (N, P).
        forward: The user's forward model, or None for the surrogate.
        constraint: The user's constraint, or None.

    Attributes:
        x: The outcomes in standard units.
        tolerance: The squared error of each column up to which an answer is good, (P,). It is that
            of twice the held-out rows' error. Their noise does not excuse a given forward model.
    """

    def __init__(self, model: InverseModel, X: Tensor, forward: Any, constraint: Any) -> None:
        self.model, self.x = model, model.x_axes.standardise(X)
        self.bounds = model.y_axes.standardise(model.bounds)
        self.given = None if forward is None else read_forward(forward, model)
        self.constraint = None if constraint is None else read_constraint(constraint, model, X)
        self.tolerance = ((0 if self.given else 2) * model.noise).square().clamp(min=NEGLIGIBLE)

    def forward(self, y: Tensor) -> Tensor:
        """Return the outcomes (M, P) that the learned or given model gives designs (M, D)."""
        # A simulator never sees a design outside the bounds, even on trial.
        if self.given:
            return self.model.x_axes.standardise(self.given(self.model.place_inside(y)))
        return self.model.surrogate(y)

    def _box(self, y: Tensor) -> tuple[Tensor, Tensor]:
        return y - y.clamp(*self.bounds), torch.ones_like(y).diag_embed()

    def _solve(self, f: Function, rows: Tensor, y: Tensor, brief: bool) -> Tensor:
        """Move designs y (M, 1, D), in place, until ``f(their positions in y, designs)`` is zero.

        Returns the mean squares of f, (M,), which are infinite if they break the constraint. `rows`
        tells the constraint whose designs they are, and `brief` leaves out the long rounds.
        """
        energy, busy = NumberedResiduals(f), torch.arange(len(y))
        squares = y.new_full((len(y),), torch.inf)
        for done, steps in enumerate(_STEPS[:_FEW_ROUNDS] if brief else _STEPS):
            projection: Projection = BoxProjection(self._box)
            if self.constraint:
                projection = Projection(joined(self._box, self.constraint(rows[busy])))
            landscape = landscape_of(energy, busy, y[busy])._replace(projection=projection)
            # With this damping, the first step is at most two standard deviations long.
            *_, ends = GaussNewton(steps, damping=0.5)(landscape, y[busy])
            ends = (projection.finish(ends) if self.constraint else ends).clamp(*self.bounds)
            miss = f(busy, ends[:, 0]).square().mean(-1)
            miss[miss.isnan() | (projection.distance(ends)[:, 0] > MET)] = torch.inf
            falling = (miss < _STALLED * squares[busy]) | (done == 0)
            y[busy], squares[busy] = ends, miss
            if not len(busy := busy[falling & (miss > _SOLVED * self.tolerance.min())]):
                break
        return squares

    def solve(self, f: Function, rows: Tensor, y: Tensor, brief: bool = False) -> Tensor:
        """Move designs y (M, 1, D), in place, until ``f(positions, designs)`` gives ``x[rows]``.

        Any equations of the manifold are solved too, and prevail if not all can hold. Returns the
        residuals (M, P), which are infinite for a design that is not allowed or makes f NaN.
        """
        x, manifold = self.x[rows], self.model.manifold

        def residuals(at: Tensor, y: Tensor) -> Tensor:
            own = (f(at, y) - x[at]).masked_fill(x[at].isnan(), 0)
            return torch.cat([own, manifold(y)], 1) if manifold.found() else own

        broken = self._solve(residuals, rows, y, brief).isinf()
        if manifold.found():
            squares = self._solve(lambda _, y: manifold(y), rows, y, False)
            broken = squares * len(manifold.limits) > ON**2
        left = f(torch.arange(len(y)), y[:, 0]) - x
        return left.masked_fill((broken | (left.isnan() > x.isnan()).any(1))[:, None], torch.inf)

    def descend(self, rows: Tensor, starts: Tensor, brief: bool) -> Answers:
        """Descend from starts (B, K, D) for ``x[rows]``, and sort the answers by their error."""
        designs = starts.double().clamp(*self.bounds).contiguous()
        rows, y = rows.repeat_interleave(starts.shape[1]), designs.view(-1, 1, starts.shape[2])
        residuals = self.solve(lambda _, y: self.forward(y), rows, y, brief)
        residuals = residuals.view(*starts.shape[:2], -1)
        squares = residuals.square() + (0 if self.given else self.model.surrogate.variance(designs))
        return Answers(designs, residuals, squares).by(squares.nanmean(-1))

    def _grades(self, answers: Answers) -> Tensor:
        """Return 0 for a good answer, 1 for a repeat of an earlier one, and more for the others."""
        errors = (answers.squares / self.tolerance).nanmean(-1)
        # Where none is within the tolerance, those within twice the least error count as good.
        good = errors.isfinite() & (errors <= (2 * errors.amin(1, True)).clamp(min=1))
        near = (torch.cdist(answers.designs, answers.designs) < SAME) & good[:, None]
        return near.tril(-1).any(-1).to(errors).where(good, 2 + errors)

    def ranked(self, answers: Answers) -> Answers:
        """Sort answers by their error, but with repeats after the other good ones."""
        answers = answers.by(answers.squares.nanmean(-1))
        return answers.by(self._grades(answers))

    def __call__(self, rows: Tensor, starts: Tensor, k: int, restart: bool) -> Answers:
        """Return k answers for each of ``x[rows]``, best first.

        Args:
            rows: The positions of the outcomes to solve, (B,).
            starts: The starts to try first, (B, any number, D).
            k: The number of answers.
            restart: Whether to go on to spare starts: the rows with the nearest outcomes.
        """
        if used := max(k - starts.shape[1], 0):
            starts = torch.cat([starts, self.model.neighbours(self.x[rows], 0, used)], 1)
        brief = restart and not self.constraint
        found = self.descend(rows, starts, brief)
        found = found.by(self._grades(found), k)
        for done in range(_RESTARTS):
            # The surrogate's variance earns one restart: where it persists, there are no data.
            squares = found.residuals.square() if done else found.squares
            again = ((self._grades(found) == 1) | misses(squares, self.tolerance)).any(1)
            if not (restart and again.any()):
                break
            count = max(_FIRST_BATCH, k // 4) * 2**done
            starts = self.model.neighbours(self.x[rows[again]], used, count)
            more = self.descend(rows[again], starts, brief and not done)
            # Earlier answers stay if they are good, because the heads' cover the solutions best.
            pool = Answers(*(torch.cat([a[again], b], 1) for a, b in zip(found, more, strict=True)))
            for part, kept in zip(found, pool.by(self._grades(pool), k), strict=True):
                part[again] = kept
            used += count
        return self.ranked(found)
