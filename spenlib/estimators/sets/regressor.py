"""The scikit-learn interface: K predictions for each row of a table."""

import math
import os
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted
from torch import Generator, Tensor

from spenlib.checks import check_choice, check_count, check_device, check_fits, check_number
from spenlib.estimators import storage
from spenlib.estimators.base import SetEstimator
from spenlib.estimators.outliers import report_outliers
from spenlib.estimators.scaling import Scaling, column_units
from spenlib.estimators.sets import conformal, independence
from spenlib.estimators.sets.chances import fit_chances
from spenlib.estimators.sets.ensemble import Ensemble, Forecast
from spenlib.estimators.sets.fitting import costs, fit_points, sole_network
from spenlib.estimators.sets.folds import Folds, Rows
from spenlib.estimators.sets.rare import with_rare_modes
from spenlib.estimators.tables import row_weights
from spenlib.migrations import TabularSPEN
from spenlib.randomness import permutation, seeded
from spenlib.training.threads import threads_for

_POWERS = {"squared": 2, "distance": 1}
# Every fold is one more network to train and to run.
_MOST_FOLDS = 10
# Chances and distances need less precision than the points, and start from their features.
_CHANCE_STEPS = 0.3


def _default_size(rows: int) -> tuple[int, int, int]:
    """Return the width, batch and steps that take about 1 s on 500 rows, and 8 s on 10,000."""
    width = 32 if rows < 1000 else 48 if rows < 20_000 else 64
    return width, 128 if rows < 4000 else 256, round(28 * max(rows, 500) ** 0.4)


def _group_numbers(groups: Any, kept: np.ndarray, generator: Generator) -> Tensor:
    """Number the groups of the kept rows in a random order. By default each row is a group."""
    labels = np.arange(len(kept)) if groups is None else np.asarray(groups)
    if labels.shape != kept.shape:
        raise ValueError(f"groups must have shape {kept.shape}, got {labels.shape}")
    codes, distinct = pd.factorize(labels[kept], use_na_sentinel=False)
    if len(distinct) < 2:
        raise ValueError("groups must have at least 2 labels, so that one can be held out, got 1")
    return permutation(len(distinct), generator)[codes]


class SetRegressor(SetEstimator):
    """Predicts K answers for each row, so that one of them is close to the target.

    Small networks are trained on the Oracle-K cost and averaged. Each row is held out from one of
    them, so all rows serve both to train and to stop, rank and calibrate. A far and rare outcome
    gets an answer of its own. Tables may be arrays, sparse matrices, or pandas, polars or
    pyarrow frames.

    Args:
        k: The number of predictions.
        cost: ``"squared"`` distance, whose best single answer is the mean, or plain
            ``"distance"``, whose best is the median and which long tails sway less.
        standardize: Whether to measure each target in its own standard deviations, for targets
            whose units cannot be compared. Predictions are in your units either way.
        width: The width of the hidden layers. By default it grows with the data.
        max_steps: The length of the longest training run. By default it grows with the data.
        validation_fraction: The share of rows held out from each network. It sets their number,
            from 2 for a half to 10 for a tenth.
        random_state: A seed, for a repeatable fit.
        device: Where to train. The fitted model lives on the CPU.
        progress: Whether to show progress bars.

    Attributes:
        n_features_in_: The number of input columns.
        feature_names_in_: Their names, if X had them. Later tables must have the same.
        n_outputs_: The number of target columns, D.
        outliers_: The positions of the few isolated rows that carry most of the cost of a single
            answer: at most the square root of N rows, each over five times as far from that answer
            as any other row. They are fitted like the rest, and `fit` warns of them.
        validation_cost_: The Oracle-K cost of the networks on the rows held out from them.
    """

    __module__ = "spenlib"  # Where pickles look for it.
    _KIND = "SetRegressor"
    _SAVED = (*SetEstimator._SAVED, "validation_cost_", "outliers_", "power_")
    model_: Ensemble | TabularSPEN
    calibration_: conformal.Calibration | None

    def __init__(
        self,
        k: int = 5,
        *,
        cost: str = "squared",
        standardize: bool = False,
        width: int | None = None,
        max_steps: int | None = None,
        validation_fraction: float = 0.2,
        random_state: Any = None,
        device: str = "cpu",
        progress: bool = False,
    ) -> None:
        self.k = k
        self.cost = cost
        self.standardize = standardize
        self.width = width
        self.max_steps = max_steps
        self.validation_fraction = validation_fraction
        self.random_state = random_state
        self.device = device
        self.progress = progress

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Fit to inputs (N, P) and one target a row, (N,) or (N, D).

        Args:
            X: The inputs.
            y: The targets.
            sample_weight: How much each row counts in the cost, the chances and the coverage,
                (N,). Only the ratios matter, and a weight of zero drops its row.
            groups: Labels (N,) for rows that are not independent, such as the visits of one
                patient. Each group is held out together, so that chances and radii suit new
                groups. Without labels, every row is taken to be independent.

        Warns:
            UserWarning: There are `outliers_`. Or there are no `groups`, and over a third of the
                rows equal another row.
        """
        return self._fit_safely(X, y, sample_weight=sample_weight, groups=groups)

    def _fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> None:
        k, generator = check_count("k", self.k), self._generator()
        self.power_ = _POWERS[check_choice("cost", self.cost, tuple(_POWERS))]
        if not isinstance(self.standardize, bool | np.bool_):
            raise ValueError(f"standardize must be True or False, got {self.standardize!r}")
        inputs, targets = self._read(X, y)
        weights = row_weights(sample_weight, len(inputs))
        kept = weights.astype(np.float32) > 0
        if kept.sum() <= k:
            raise ValueError(
                f"k={k} predictions need at least {k} rows besides the validation split, but X "
                f"has {kept.sum()} sample(s) of positive weight"
            )
        self.scaling_ = scaling = Scaling.fit(inputs[kept], targets[kept])
        if self.standardize:
            scaling.y_scale = column_units(targets[kept], weights[kept])[1]
        x, y = scaling.inputs(inputs[kept]), scaling.targets(targets[kept])
        group = _group_numbers(groups, kept, generator)
        rows = Rows(x, y, torch.tensor(weights[kept]).float(), group)
        model, calibration = self._train(rows, generator)

        with torch.no_grad():
            errors = y - torch.cat([model(block).mean() for block in x.split(model.block)])
        squares = np.zeros_like(targets)
        squares[kept] = rows.weight[:, None] * errors.square()
        # A far row inflates its own column's deviation, and would hide among the other columns.
        parts = squares.T if self.standardize else [squares.sum(1)]
        self.outliers_ = sorted({row for part in parts for row in report_outliers(part, targets)})
        serial = False
        if groups is None:
            independence.warn_of_copies(np.c_[inputs, targets][kept])
            serial = independence.serially_dependent(x, errors, y - model.linear(x).mean(0))
        self.model_, self.calibration_ = model, calibration._replace(serial=serial)

    def _train(self, rows: Rows, generator: Generator) -> tuple[Ensemble, conformal.Calibration]:
        """Fit the networks, and score the rows held out from them."""
        share = check_number("validation_fraction", self.validation_fraction, 0, 1, open=True)
        count = min(max(round(min(1 / share, _MOST_FOLDS)), 2), int(rows.group.max()) + 1)
        (length, x_dim), y_dim, k = rows.x.shape, self.n_outputs_, int(self.k)
        width, batch, steps = _default_size(length)
        width = width if self.width is None else check_count("width", self.width)
        steps = steps if self.max_steps is None else check_count("max_steps", self.max_steps)
        size = 16 * count * (width * (width + x_dim) + (width + min(length, 4096)) * k * y_dim)
        check_fits(f"k={k} at width {width}", size, device := check_device(self.device))

        with torch.inference_mode(False), torch.no_grad(), threads_for(2 * width * (width + x_dim)):
            rows = Rows(*(part.to(device, copy=True) for part in rows))
            folds = Folds(rows, count, batch, generator, self.progress)
            model = Ensemble(x_dim, y_dim, k, width, count, 0, generator).to(device)
            fit_points(model, folds, steps, self.power_)
            model = with_rare_modes(model, folds, steps, self.power_)
            fit_chances(model, folds, math.ceil(_CHANCE_STEPS * steps))
            model, held = model.cpu().eval(), Rows(*(part.cpu() for part in folds.held))
            scores = conformal.scores(model.each(held.x), held.y)
            cost = held.mean(costs(model.points(held.x), held.y, self.power_))
            if (sole := sole_network(model, held, self.power_)) is None:
                scores = conformal.for_average(scores, model, held)
            else:
                model.keep_only(sole)
        self.validation_cost_ = math.prod([cost, *[self._unit] * self.power_])
        return model, conformal.Calibration.of(scores, held.weight, held.effective(), k)

    @property
    def _unit(self) -> float:
        """The length, in the cost's terms, of one standard unit."""
        return 1.0 if self.scaling_.y_scale.ndim else float(self.scaling_.y_scale)

    @property
    def target_scale_(self) -> np.ndarray:
        """What each target's errors are divided by in costs and radii, (D,).

        These are ones or, with `standardize`, the targets' standard deviations.
        """
        check_is_fitted(self)
        return np.ones(self.n_outputs_) * self.scaling_.y_scale / self._unit

    def _least_costs(self, errors: np.ndarray) -> np.ndarray:
        errors /= self.target_scale_
        return super()._least_costs(errors) ** (self.power_ / 2)

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the negative Oracle-K cost, as `cost` and `standardize` define it.

        Those two change its unit, and a larger `k` always helps. So a search over them needs a
        scorer of its own, such as ``lambda model, X, y: -sl.oracle_cost(model.predict(X), y)``.
        """
        return super().score(X, y, sample_weight)

    def _apply(
        self, X: ArrayLike, read: Callable[[Forecast], Tensor], *shape: int, distances: bool = False
    ) -> np.ndarray:
        """Read one thing from each row's ranked forecast, a block of rows at a time."""
        result, chunks = self._chunks(X, *shape)
        model = self.model_
        sooner = isinstance(model, Ensemble) and not distances
        forecast: Any = model.without_distances if sooner else model
        with torch.inference_mode():
            for rows, inputs in chunks:
                blocks = self.scaling_.inputs(inputs).split(model.block)
                forecasts = (Forecast(*forecast(x)).ranked() for x in blocks)
                result[rows] = torch.cat([*map(read, forecasts)]).numpy()
        return result

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return K predictions for each row, likeliest first: (N, K, D), also if y was (N,)."""
        check_is_fitted(self)
        predictions = self._apply(X, lambda found: found.points, self.model_.k, self.n_outputs_)
        predictions *= self.scaling_.y_scale
        predictions += self.scaling_.y_mean
        return predictions

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Return the probability that each prediction is the closest, (N, K), in their order."""
        check_is_fitted(self)
        return self._apply(X, lambda found: found.log_chances.double().softmax(1), self.model_.k)

    def predict_radius(self, X: ArrayLike, coverage: float = 0.9) -> np.ndarray:
        """Return the radii (N, K) of balls around the predictions that hold the target so often.

        A row is covered if ``norm((y - prediction) / target_scale_) <= radius`` for one of its K
        predictions. Balls are wider where a row is less certain, and an unlikely prediction may
        get a radius of zero. The rate is an average over rows like those that were fitted. It is
        guaranteed after :meth:`calibrate`. Before, it is an estimate: within a few points from
        2,000 rows, and on the safe side with few rows or groups. Predictions that hit discrete
        targets exactly have radii near zero, and may cover more than is asked.

        Warns:
            UserWarning: The fitted rows cannot support the rate. There are fewer than
                ``(k + 1) * coverage / (1 - coverage)`` rows or groups, or neighbouring rows have
                like errors, as rows in time order do.

        Raises:
            ValueError: There are fewer than ``coverage / (1 - coverage)`` calibration rows or
                groups, or the model was saved by a version that had no radii.
        """
        level = self._calibration().level(check_number("coverage", coverage, 0, 1, open=True))
        radii = self._apply(
            X, lambda found: conformal.radii(found, level), self.model_.k, distances=True
        )
        radii *= self._unit
        return radii

    def calibrate(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Set the radii from rows that were not fitted. Predictions and chances do not change.

        This is split conformal prediction. If these N rows and a new one are exchangeable, and
        there are no weights, the new target is covered with probability at least `coverage`. Ties
        aside, that probability is under ``coverage + 1 / (N + 1)``.
        """
        self._calibration()
        k, dim = self.model_.k, self.n_outputs_
        table = torch.from_numpy(self._apply(X, Forecast.packed, k, dim + 2, distances=True))
        targets = (self._new_targets(y, len(table)) - self.scaling_.y_mean) / self.scaling_.y_scale
        found = Forecast(table[..., :dim], table[..., dim], table[..., dim + 1])
        scores = conformal.scores(found, torch.from_numpy(targets))
        weights = torch.from_numpy(row_weights(sample_weight, len(table)))
        count = float(weights.sum().square() / weights.square().sum())
        self.calibration_ = conformal.Calibration.of(scores, weights, count)
        return self

    def _calibration(self) -> conformal.Calibration:
        check_is_fitted(self)
        if self.calibration_ is None:
            raise ValueError(
                "this model was fitted by an older spenlib (saved format 1 or 2), which did not "
                "learn radii. Fit it again to use predict_radius or calibrate."
            )
        return self.calibration_

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a model written by :meth:`save`. Loading runs no code from the file."""
        saved = storage.load(path, cls._KIND)
        return cls(**saved[1]["parameters"])._open(saved)

    def _arrays(self) -> dict[str, np.ndarray]:
        return super()._arrays() | (self.calibration_._asdict() if self.calibration_ else {})

    def _restore(self, header: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.calibration_ = None
        super()._restore(header, tensors)
        if "folds" in header["sizes"]:
            arrays: Any = (tensors.pop(f"{key}_").numpy() for key in conformal.Calibration._fields)
            self.calibration_ = conformal.Calibration(*arrays)
        network = Ensemble if self.calibration_ else TabularSPEN
        self.model_ = network(**header["sizes"], generator=seeded(0)).eval()
        self.model_.load_state_dict(tensors)
