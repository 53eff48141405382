"""The scikit-learn interface: K predictions for each row of a table."""

import os
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.preprocessing import StandardScaler
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_array, check_is_fitted, validate_data
from torch import Tensor

from spenlib.checks import check_count, check_device, check_fits, check_number
from spenlib.estimators import storage
from spenlib.estimators.fitting import TabularSPEN, fit_tabular
from spenlib.randomness import permutation, seeded

_CHUNK = 4096
_SCALES = ("x_mean_", "x_scale_", "y_mean_", "y_scale_")


def _table(values: Any) -> Any:
    """Give a Series its name as a column label, and a masked array NaN where it is masked."""
    if isinstance(values, np.ma.MaskedArray):
        return np.ma.filled(values.astype(float), np.nan)
    return values.to_frame() if isinstance(values, pd.Series) else values


def _column(name: str, label: object, column: pd.Series) -> pd.Series:
    numbers = pd.to_numeric(column, errors="coerce")
    if column.dtype.kind in "mM" or numbers.count() < column.count():
        raise ValueError(
            f"column {label!r} of {name} holds text or dates ({column.dtype}), not numbers. "
            "Encode it, for example with OneHotEncoder, or drop it."
        )
    return numbers


def _numbers(name: str, values: Any, first_row: int = 0) -> np.ndarray:
    """Return a table as a float array, or name the first column that is not all numbers."""
    labels = getattr(values, "columns", None)
    if isinstance(values, pd.DataFrame) and any(t.kind not in "biufc" for t in values.dtypes):
        values = pd.concat([_column(name, *item) for item in values.items()], axis=1)
    elif isinstance(values, np.ndarray) and values.dtype.kind in "mM":
        raise ValueError(f"{name} holds dates ({values.dtype}), not numbers")
    try:
        array: np.ndarray = check_array(
            values,
            dtype=(np.float64, np.float32),
            ensure_all_finite=False,
            ensure_2d=name == "X",
            input_name=name,
        )
    except ValueError as error:
        if "string to float" in str(error):
            raise ValueError(f"{name} holds text, not numbers: {error}") from None
        raise
    if not np.isfinite([array.min(), array.max()]).all():
        row, column = np.argwhere(~np.isfinite(array.reshape(len(array), -1)))[0]
        raise ValueError(
            f"{name} has a missing value (NaN) or infinity in row {first_row + row}, column "
            f"{int(column) if labels is None else labels[column]!r}. Impute it or drop the row."
        )
    return array


def _columns(table: Any) -> list[str]:
    return [str(label) for label in getattr(table, "columns", [])]


class SetRegressor(RegressorMixin, BaseEstimator):
    """Predicts K answers for each row, so that one of them is close to the target.

    A randomized SPEN, trained on the Oracle-K cost with squared distance in the targets' own
    units. It scales its inputs and targets, chooses how long to train on a validation split, and
    replaces any prediction that never wins.

    Args:
        k: The number of predictions.
        width: The width of the hidden layers.
        max_steps: The length of the longest training run. By default it grows with the data.
        validation_fraction: The share of rows held out to stop training and to calibrate.
        random_state: A seed, for a repeatable fit.
        device: Where to train. The fitted model lives on the CPU.
        progress: Whether to show progress bars.

    Attributes:
        n_features_in_: The number of input columns.
        feature_names_in_: Their names, if X had them. Later tables must have the same.
        n_outputs_: The number of target columns, D.
        validation_cost_: The Oracle-K cost on the held-out rows, in the targets' units.
    """

    def __init__(
        self,
        k: int = 5,
        *,
        width: int = 128,
        max_steps: int | None = None,
        validation_fraction: float = 0.15,
        random_state: Any = None,
        device: str = "cpu",
        progress: bool = False,
    ) -> None:
        self.k = k
        self.width = width
        self.max_steps = max_steps
        self.validation_fraction = validation_fraction
        self.random_state = random_state
        self.device = device
        self.progress = progress

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _targets(self, y: ArrayLike | None, rows: int) -> np.ndarray:
        if y is None:
            raise ValueError("SetRegressor requires y to be passed, but the target y is None")
        targets = _numbers("y", _table(y))
        if len(targets) != rows:
            raise ValueError(f"X has {rows} rows but y has {len(targets)}: lengths must match")
        return targets.reshape(rows, -1).astype(np.float64)

    def _check_columns(self, name: str, table: Any) -> None:
        """Compare the labels that scikit-learn does not: those of y, and any that are not text."""
        fitted, given = self.columns_[name], _columns(table)
        if fitted and given and fitted != given:
            raise ValueError(f"{name} has columns {given}, but {fitted} were fitted")

    def _inputs(self, rows: np.ndarray) -> Tensor:
        standard = np.clip((rows - self.x_mean_) / self.x_scale_, -1e6, 1e6)
        return torch.from_numpy(np.ascontiguousarray(standard, np.float32))

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit to inputs (N, P) and one target a row, (N,) or (N, D)."""
        # Fit a copy, so that a failure or an interruption leaves this estimator as it was.
        fitted = type(self)(**self.get_params(deep=False))
        fitted._fit(_table(X), y)
        self.__dict__ = {key: v for key, v in vars(self).items() if not key.endswith("_")}
        self.__dict__.update(vars(fitted))
        return self

    def _fit(self, X: ArrayLike, y: ArrayLike) -> None:
        k, width = check_count("k", self.k), check_count("width", self.width)
        share = check_number("validation_fraction", self.validation_fraction, 0, 1, open=True)
        steps = None if self.max_steps is None else check_count("max_steps", self.max_steps)
        device, inputs = check_device(self.device), _numbers("X", X)
        targets = self._targets(y, len(inputs))
        validate_data(self, X, skip_check_array=True)
        held = int(np.ceil(share * len(inputs)))
        if len(inputs) - held < k:
            raise ValueError(
                f"k={k} predictions need at least {k} rows besides the validation split, "
                f"but X has {len(inputs)} sample(s)"
            )
        check_fits(f"k={k} at width {width}", 16 * width * (width + k * targets.shape[1]), device)
        self.n_outputs_ = targets.shape[1]
        self.columns_ = {"X": _columns(X), "y": _columns(y)}

        # A constant input gets an infinite scale: it taught nothing, so it must change nothing.
        scaler = StandardScaler().fit(inputs)
        self.x_mean_ = scaler.mean_
        self.x_scale_ = np.where(np.ptp(inputs, axis=0) > 0, scaler.scale_, np.inf)
        # All targets share one scale, which keeps their weights in the cost as they are.
        constant = np.ptp(targets, axis=0) == 0
        self.y_mean_ = np.where(constant, targets[0], targets.mean(0))
        centred = targets - self.y_mean_
        largest = np.abs(centred).max() or 1.0
        self.y_scale_ = np.array(largest * ((centred / largest).std() or 1.0))

        generator = seeded(int(check_random_state(self.random_state).randint(2**31)))
        data = self._inputs(inputs), torch.from_numpy(centred / self.y_scale_).float()
        validation, training = (
            [part[rows].to(device) for part in data]
            for rows in permutation(len(inputs), generator).tensor_split([held])
        )
        with torch.inference_mode(False):
            model, cost = fit_tabular(
                training, validation, k, width, steps, generator, self.progress
            )
        self.model_ = model.cpu()
        self.validation_cost_ = cost * float(self.y_scale_) * float(self.y_scale_)

    def _apply(self, X: ArrayLike, compute: Callable[[Tensor], Tensor], *shape: int) -> np.ndarray:
        """Run the model over X a chunk at a time, so that memory does not grow with its length."""
        table = _table(X)
        if not (isinstance(table, pd.DataFrame | np.ndarray) and table.ndim == 2 and table.size):
            table = _numbers("X", table)
        validate_data(self, table, reset=False, skip_check_array=True)
        self._check_columns("X", table)
        check_fits(f"the predictions for {len(table)} rows", 8 * len(table) * int(np.prod(shape)))
        result, by_position = np.empty((len(table), *shape)), getattr(table, "iloc", table)
        with torch.inference_mode():
            for first in range(0, len(table), _CHUNK):
                rows = slice(first, first + _CHUNK)
                result[rows] = compute(
                    self._inputs(_numbers("X", by_position[rows], first))
                ).numpy()
        return result

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return K predictions for each row, (N, K, D), also when y was one-dimensional."""
        check_is_fitted(self)
        predictions = self._apply(X, self.model_, self.model_.k, self.n_outputs_)
        predictions *= self.y_scale_
        predictions += self.y_mean_
        return predictions

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Return the calibrated probability that each prediction is the closest, (N, K)."""
        check_is_fitted(self)
        return self._apply(X, lambda x: self.model_.logits(x).double().softmax(1), self.model_.k)

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the negative Oracle-K cost: higher is better."""
        predictions = self.predict(X)
        targets = self._targets(y, len(predictions))
        if targets.shape[1] != self.n_outputs_:
            raise ValueError(f"y has {targets.shape[1]} columns, but {self.n_outputs_} were fitted")
        self._check_columns("y", y)
        predictions -= targets[:, None]
        least = np.einsum("nkd,nkd->nk", predictions, predictions).min(1)
        return -float(np.average(least, weights=sample_weight))  # type: ignore[arg-type]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model to a safetensors file, atomically."""
        check_is_fitted(self)
        parameters = self.get_params() | {"device": str(self.device)}
        if isinstance(self.random_state, np.random.RandomState):
            parameters["random_state"] = None
        names = ("n_features_in_", "n_outputs_", "validation_cost_", "columns_")
        header = {
            "parameters": parameters,
            "sizes": self.model_.sizes,
            "attributes": {name: getattr(self, name) for name in names},
            "feature_names": list(getattr(self, "feature_names_in_", [])),
        }
        scales = {name: torch.tensor(getattr(self, name)) for name in _SCALES}
        storage.save(path, header, self.model_.state_dict() | scales)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a model written by :meth:`save`. Loading runs no code from the file."""
        header, tensors = storage.load(path)
        estimator = cls(**header["parameters"])
        scales = {name: tensors.pop(name).numpy() for name in _SCALES}
        for name, value in (header["attributes"] | scales).items():
            setattr(estimator, name, value)
        if header["feature_names"]:
            estimator.feature_names_in_ = np.array(header["feature_names"], dtype=object)
        estimator.model_ = TabularSPEN(**header["sizes"], generator=seeded(0)).eval()
        estimator.model_.load_state_dict(tensors)
        return estimator
