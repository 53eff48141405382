"""The scikit-learn interface to inverse problems: K designs that each give the wanted outcome."""

import contextlib
import math
import os
import warnings
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.preprocessing import robust_scale
from sklearn.utils.validation import check_is_fitted
from torch import Generator, Tensor
from tqdm import tqdm

from spenlib.checks import check_count, check_device, check_fits, check_number
from spenlib.estimators import storage
from spenlib.estimators.base import SetEstimator
from spenlib.estimators.inverse.axes import choose_axes
from spenlib.estimators.inverse.correction import Simulator, by_name, corrected
from spenlib.estimators.inverse.functions import doubles, read_forward
from spenlib.estimators.inverse.heads import Tandem, jittered
from spenlib.estimators.inverse.model import InverseModel
from spenlib.estimators.inverse.search import NEGLIGIBLE, Answers, Search, misses
from spenlib.estimators.inverse.starts import spread_starts
from spenlib.estimators.inverse.surrogate import BATCH, MOST_ROWS
from spenlib.estimators.outliers import report_outliers
from spenlib.estimators.scaling import Scaling
from spenlib.estimators.tables import as_table, numbers
from spenlib.randomness import permutation
from spenlib.training.threads import threads_for

# The most rows that are solved at a time, and their most starts times a layer's or Jacobian's size.
_ROWS, _CELLS = 1024, 2**20


@dataclass(eq=False, repr=False)
class InverseRegressor(SetEstimator):
    """Finds K different designs y that each give a wanted outcome X.

    It learns the forward map from designs to outcomes, unless you give it. K heads, trained on the
    Oracle-K cost, propose starts that are spread over the solutions, and :class:`GaussNewton` takes
    each of them down the :class:`ResidualEnergy`. Further starts are the designs of the training
    rows with the nearest outcomes, so the fitted model holds up to 20,000 of those rows.

    Each column may have its own units. Columns that run over several powers of ten get logarithmic
    axes, if the rows are then likelier under a regression (the rule of Box and Cox). Such an
    outcome is met to the same relative precision at every size, and such designs are spread by
    their ratios.

    Args:
        k: The number of answers for which the heads are trained.
        forward: A function or a module from designs (N, D) to outcomes (N, P), in your units.
            It is given tensors or, if it fails on those, NumPy arrays. If it has no gradient of its
            own, each gradient takes 2 D more calls. It may return NaN where it does not apply.
        bounds: ``(lows, highs)``, the least and the greatest design, each one number or one for
            each column. By default, the range of the training designs.
        manifold: Whether answers stay on the curve or surface on which the training designs lie,
            if they lie on one: a circle, say, or shares that sum to one. It is found as polynomial
            equations, whose degree falls as columns are added or rows removed. Beyond 21 columns,
            they hold only the columns and their squares.
        standardize: Whether to spread the answers by distance in each design column's standard
            deviations, and not in your units. Set it if the columns' units cannot be compared. It
            is implied if any of them has a logarithmic axis.
        width: The width of the hidden layers.
        max_steps: The length of the forward model's training. The heads take half as many.
        validation_fraction: The share of rows held out to choose weights and to learn the error.
        random_state: A seed, for a repeatable fit.
        device: Where to train. The fitted model lives on the CPU.
        progress: Whether to show progress bars.

    Attributes:
        n_features_in_: The number of outcome columns, P.
        feature_names_in_: Their names, if X had them. Later tables must have the same.
        n_outputs_: The number of design columns, D.
        outliers_: The positions of the few rows that lie far from all others or, if none does, far
            from their designs' outcomes. They are fitted like the rest, and `fit` warns of them.
    """

    __module__ = "spenlib"  # Where pickles look for it.
    _KIND = "InverseRegressor"
    _SAVED = (*SetEstimator._SAVED, "given_", "outliers_")

    k: int = 8
    _: KW_ONLY
    forward: Callable[..., Any] | None = None
    bounds: tuple[ArrayLike, ArrayLike] | None = None
    manifold: bool = True
    standardize: bool = False
    width: int = 64
    max_steps: int = 8000
    validation_fraction: float = 0.1
    random_state: Any = None
    device: str = "cpu"
    progress: bool = False

    @property
    def bounds_(self) -> np.ndarray:
        """The least and the greatest value of each design column, (2, D)."""
        return np.asarray(self.model_.bounds)

    @property
    def forward_error_(self) -> np.ndarray:
        """The forward model's root mean squared error on held-out rows, for each outcome, (P,).

        It includes any noise in them. On a logarithmic axis, it is the error at a middling outcome.
        """
        return np.asarray(self.model_.noise * self.model_.x_axes.usual_scale())

    def _fit(self, X: ArrayLike, y: ArrayLike) -> None:
        k, width = check_count("k", self.k), check_count("width", self.width)
        steps, device = check_count("max_steps", self.max_steps), check_device(self.device)
        share = check_number("validation_fraction", self.validation_fraction, 0, 1, open=True)
        tables, generator = self._read(X, y), self._generator()
        rows, dim = tables[1].shape
        if rows - (held := math.ceil(share * rows)) < k:
            raise ValueError(f"k={k} needs {k} rows besides those held out, got {rows} sample(s)")
        check_fits(f"k={k} at width {width}", 16 * width * (width + k * dim), device)
        with torch.inference_mode(False), threads_for(BATCH * 3 * width):
            order = permutation(rows, generator)
            outcomes, designs = (doubles(table)[order] for table in tables)
            x_axes, y_axes = choose_axes(outcomes, designs, held, width, generator)
            self.scaling_ = Scaling.fit(x_axes.transform(outcomes).numpy(), designs.numpy())
            model = InverseModel(x_axes, y_axes, len(self.scaling_.x_mean), k, width, generator)
            model.bounds = _read_bounds(self.bounds, designs, self.columns_["y"])
            self.model_, self.given_ = model, self.forward is not None
            x, points = x_axes.standardise(outcomes), y_axes.standardise(designs)
            model.keep(x[:MOST_ROWS], points[:MOST_ROWS])
            if self.manifold:
                model.manifold.fit(points[:MOST_ROWS], generator)
            if self.given_:
                model.noise = self._given_error(x, designs, held)
            self._train(x, points, held, steps, generator, device=device, progress=self.progress)
            back = order.argsort()
            self.outliers_ = self._outliers(x[back], points[back], order[:held], np.hstack(tables))

    def _given_error(self, x: Tensor, designs: Tensor, most: int) -> Tensor:
        """Return the given forward model's error on some rows, in the standard units of x."""
        forward = read_forward(self.forward, self.model_)
        # Every row is new to it, but it may fail beyond the bounds.
        rows = (designs == designs.clamp(*self.model_.bounds)).all(1).nonzero()[:most, 0]
        if not len(rows):
            return torch.zeros_like(x[0])
        misses = self.model_.x_axes.standardise(forward(designs[rows])) - x[rows]
        if not (finite := misses.isfinite().all(1)).any():
            raise ValueError("forward must be finite for the training designs, but returned NaN")
        return misses[finite].detach().square().mean(0).sqrt()

    def _train(
        self, x: Tensor, y: Tensor, held: int, steps: int, generator: Generator, **options: Any
    ) -> None:
        """Fit the surrogate and then the heads to standard rows, less the first `held`."""
        model, half = self.model_, math.ceil(steps / 2)
        options["generator"] = generator
        data, unseen = (x[held:], y[held:]), (x[:held], y[:held])
        if self.given_:  # Then the surrogate only guides the heads.
            model.surrogate.fit(data, unseen, steps=half, **options)
        else:
            model.noise = model.surrogate.fit(data, unseen, steps=steps, **options)
        if not model.manifold.found():  # Jitter would take designs off it.
            data = jittered(model.surrogate, *data, half * BATCH, generator)
            unseen = jittered(model.surrogate, *unseen, half, generator)
        data, unseen = ((self._features(model.x_axes.place(a)), b) for a, b in (data, unseen))
        tandem = Tandem(model.heads, model.surrogate, y.std(0) * self._weights())
        tandem.fit(data, unseen, model.designs, steps=half, **options)

    def _weights(self) -> Tensor:
        """Return how much each axis of a standard design counts when answers are spread, (D,)."""
        axes = self.model_.y_axes
        scale = axes.usual_scale()
        return scale if axes.is_linear() and not self.standardize else torch.ones_like(scale)

    def _outliers(self, x: Tensor, y: Tensor, held: Tensor, values: np.ndarray) -> list[int]:
        """Report the standard rows that are far from the others, or else from the surrogate."""
        distances = np.square(robust_scale(np.hstack([x, y]))).sum(1)
        parts = map(self.model_.surrogate.studentised, x.split(MOST_ROWS), y.split(MOST_ROWS))
        squares = np.concatenate(list(parts)) + NEGLIGIBLE
        # A few rows can be fitted exactly, and beside them every held-out row would look far.
        squares += np.median(squares[held.numpy()])
        return report_outliers(distances, values) or report_outliers(squares, values)

    def _features(self, outcomes: Tensor) -> Tensor:
        """Return the heads' inputs, for outcomes in the user's units."""
        return self.scaling_.inputs(self.model_.x_axes.transform(outcomes).numpy())

    def forward_model(self) -> Callable[[Any], Tensor]:
        """Return the learned or given map from designs (..., D) to outcomes (..., P).

        It takes tensors in your units and has a gradient, so it suits :class:`ResidualEnergy`.
        """
        check_is_fitted(self)
        forward = read_forward(self.forward, self.model_) if self.given_ else self.model_

        def on_any_shape(designs: ArrayLike) -> Tensor:
            y = torch.as_tensor(designs)
            if y.shape[-1:] != (dim := self.n_outputs_,):
                raise ValueError(f"y must have shape (..., {dim}), got {tuple(y.shape)}")
            y = y if y.is_floating_point() else y.double()
            return forward(y.reshape(-1, dim)).view(*y.shape[:-1], -1)

        return on_any_shape

    def _errors(self, found: Answers, x: Tensor, gaps: Tensor, measured: bool) -> Tensor:
        """Return the expected errors of the answers to standard outcomes x, in the user's units."""
        axes, own = self.model_.x_axes, (found.squares - found.residuals.square()).relu().sqrt()
        if not measured:
            unseen = self.model_.noise if self.given_ else gaps[:, None] - found.residuals.abs()
            own = own.maximum(unseen)
        reached, wanted = axes.place(x[:, None] + found.residuals), axes.place(x)[:, None]
        errors = (reached - wanted).hypot(own * axes.scale(reached))
        return errors.masked_fill(wanted.isnan(), 0).masked_fill(found.squares.isinf(), torch.inf)

    def predict(
        self,
        X: ArrayLike,
        k: int | None = None,
        constraint: Callable[..., Any] | None = None,
        *,
        start: ArrayLike | None = None,
        simulator: Simulator | None = None,
        calls: int | None = None,
        return_error: bool = False,
    ) -> Any:
        """Return k designs for each outcome, (N, k, D), best first and inside the bounds.

        Where fewer than k different designs give the outcome, they are followed by repeats. Where
        none does, the answers are the nearest misses. Under a constraint, or with a free outcome,
        the starts come from k-means on a sample of the allowed solutions, and not from the heads.
        That takes some milliseconds a row.

        Args:
            X: The wanted outcomes, (N, P). NaN leaves an outcome free, but each row must ask for at
                least one.
            k: The number of answers, which may be more or fewer than were trained.
            constraint: Maps outcomes (B, P) and designs (B, K, D), in your units, to violations
                (B, K, C) that are zero where a design is allowed. So ``y - 5000`` is an equality,
                and ``(y - 5000).relu()`` is a cap. Like `forward`, it may be written for tensors or
                for arrays. It sees a free outcome as NaN.
            start: Designs (N, at least k, D) from which alone to descend, such as a robot's
                present pose. Then k is by default their number.
            simulator: The true forward map, if it is too costly to be `forward`. It is given a
                NumPy array of allowed designs (M, D), and returns their outcomes (M, P) in the
                order of X's columns, or a data frame with their names. Each answer is run,
                corrected for what its row's runs showed, and run again. The design of its best run
                is returned. A run that gives NaN for a wanted outcome ends that answer's runs, and
                no other's.
            calls: The most runs of the simulator for each answer, by default 3. The last run only
                checks, so one run measures and ranks the answers without moving them.
            return_error: Whether to return also the expected root mean squared error of each
                answer in each outcome column, (N, k, P), in your units. It adds the forward
                model's own error to the residual or, with a simulator, is the miss that was
                measured. It is zero for a free outcome. It is infinite for an answer that breaks
                the constraint, is off the manifold, or makes `forward` or its first run of the
                simulator return NaN.

        Warns:
            UserWarning: With `return_error` off, some answer has an infinite error, or some outcome
                is not reached. That is so if all its answers miss it by over twice
                `forward_error_` of a learned model, and by over 0.3% of the outcomes' standard
                deviation. For a learned model it is also so if no training outcome is near it.
                With a simulator, only the measured misses count, against the 0.3%.
        """
        check_is_fitted(self)
        model, dim = self.model_, self.n_outputs_
        given = None if start is None else doubles(start)
        usual = given.shape[1] if given is not None and given.ndim == 3 else model.sizes["k"]
        k = max(usual, 1) if k is None else check_count("k", k)
        calls = _read_calls(simulator, calls)
        result, _ = self._chunks(X, k, dim + self.n_features_in_, allow_nan=True)
        shape = len(result), max(usual, k), dim
        if given is not None and not (given.shape == shape and given.isfinite().all()):
            raise ValueError(f"start must be finite and of shape {shape}, got {tuple(given.shape)}")
        cells = max(model.sizes["width"], k, dim * max(dim, self.n_features_in_)) * shape[1]
        with torch.inference_mode(False), torch.no_grad():
            outcomes = doubles(numbers("X", as_table(X), allow_nan=True))
            if len(empty := outcomes.isnan().all(1).nonzero()):
                raise ValueError(f"X must ask for an outcome, but row {int(empty[0])} is all NaN")
            search = Search(model, outcomes, self.forward if self.given_ else None, constraint)
            gaps = torch.zeros_like(outcomes) if self.given_ or calls else model.gaps(search.x)
            missed = gaps.norm(dim=1) > model.spacing
            tolerance = NEGLIGIBLE if calls else search.tolerance
            # The heads were trained for whole outcomes and no constraint.
            anew = outcomes.isnan().any(1) | (constraint is not None)
            size, kinds = min(_CELLS // cells + 1, _ROWS), anew.unique()
            chunks = [rows for kind in kinds for rows in (anew == kind).nonzero()[:, 0].split(size)]
            for rows in tqdm(chunks, "solving", disable=not self.progress, leave=False):
                if given is not None:
                    starts = model.y_axes.standardise(given[rows])
                elif anew[rows[0]]:
                    starts = spread_starts(search, rows, k, self._weights())
                else:
                    starts = model.heads(self._features(outcomes[rows])).view(len(rows), -1, dim)
                found = search(rows, starts, k, restart=given is None)
                if simulator is not None:
                    run = by_name(simulator, self.columns_["X"])
                    found = corrected(search, rows, found, run, calls)
                missed[rows] |= misses(found.residuals.square(), tolerance).all(1)
                errors = self._errors(found, search.x[rows], gaps[rows], measured=calls > 0)
                result[rows.numpy()] = torch.cat([model.place_inside(found.designs), errors], -1)
        if return_error:
            return result[..., :dim].copy(), result[..., dim:].copy()
        broken = np.isinf(result[..., dim:]).any(-1)
        _warn(broken, "answers break the constraint, leave the manifold or have an outcome of NaN")
        missed = missed.numpy() & ~broken.all(1)
        _warn(missed, "outcomes are not reached by any answer, and get the nearest misses")
        return result[..., :dim].copy()

    def _saved_parameters(self) -> dict[str, Any]:
        bounds = None if self.bounds is None else self.bounds_.tolist()
        return super()._saved_parameters() | {"forward": None, "bounds": bounds}

    @classmethod
    def load(cls, path: str | os.PathLike[str], forward: Callable[..., Any] | None = None) -> Self:
        """Read a model written by :meth:`save`. Files hold no code, so give any `forward` again."""
        saved = storage.load(path, cls._KIND)
        estimator = cls(**saved[1]["parameters"] | {"forward": forward})._open(saved)
        if estimator.given_ != (forward is not None):
            needed = "given" if estimator.given_ else "None"
            raise ValueError(f"forward must be {needed}, as in the fit of {path}, got {forward!r}")
        return estimator

    def _restore(self, header: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        super()._restore(header, tensors)
        self.model_ = InverseModel.restored(header["sizes"], tensors)


def _read_bounds(bounds: Any, designs: Tensor, columns: list[str]) -> Tensor:
    """Return the least and the greatest design, (2, D), for training designs (N, D)."""
    if bounds is None:
        return torch.stack(designs.aminmax(dim=0))

    def read(end: Any) -> Tensor:
        by_label = isinstance(end, pd.Series) and columns
        return doubles(end.rename(str).reindex(columns) if by_label else end).expand_as(designs[0])

    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        low, high = map(read, bounds)
        if (low <= high).all():
            return torch.stack([low, high])
    raise ValueError(
        f"bounds must be (lows, highs) with lows <= highs, each one number or an array of "
        f"{designs.shape[1]}, and not a pair for each column, got {bounds!r}"
    )


def _read_calls(simulator: Any, calls: Any) -> int:
    """Return the most runs of the simulator for each answer, which is 0 if there is none."""
    if simulator is None and calls is None:
        return 0
    if not callable(simulator):
        raise TypeError(f"simulator must be a function if it or calls is given, got {simulator!r}")
    return check_count("calls", 3 if calls is None else calls)


def _warn(failed: np.ndarray, how: str) -> None:
    """Warn of the marked rows (N,) or answers (N, K), if there are any."""
    if failed.any():
        where = f"The first is in row {failed.nonzero()[0][0]}, and return_error=True shows all."
        warnings.warn(f"{failed.sum()} of {failed.size} {how}. {where}", stacklevel=3)
