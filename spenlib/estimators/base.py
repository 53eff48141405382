"""What the estimators have in common: reading tables, fitting safely, scoring and saving."""

import inspect
import os
from collections.abc import Iterator
from dataclasses import fields
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Generator, Tensor

from spenlib import migrations
from spenlib.checks import check_fits
from spenlib.estimators import storage, tables
from spenlib.estimators.scaling import Scaling
from spenlib.randomness import seeded


class SetEstimator(RegressorMixin, BaseEstimator):
    """An estimator whose `predict` returns K answers for each row."""

    _KIND: ClassVar[str]
    _SAVED: ClassVar[tuple[str, ...]] = ("n_features_in_", "n_outputs_", "columns_")
    random_state: Any
    device: str
    model_: Any
    scaling_: Scaling

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.input_tags.sparse = True
        return tags

    def _targets(self, y: ArrayLike | None, rows: int) -> np.ndarray:
        if y is None:
            raise ValueError(f"{self._KIND} requires y to be passed, but the target y is None")
        targets = tables.numbers("y", tables.as_table(y))
        if len(targets) != rows:
            raise ValueError(f"X has {rows} rows but y has {len(targets)}: lengths must match")
        return targets.reshape(rows, -1).astype(np.float64)

    def _check_columns(self, name: str, table: Any) -> None:
        """Compare the labels that scikit-learn does not: those of y, and any that are not text."""
        fitted, given = self.columns_[name], tables.column_names(table)
        if fitted and given and fitted != given:
            raise ValueError(f"{name} has columns {given}, but {fitted} were fitted")

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit to inputs (N, P) and one target a row, (N,) or (N, D)."""
        return self._fit_safely(X, y)

    def _fit_safely(self, X: ArrayLike, y: ArrayLike, **options: Any) -> Self:
        """Fit a copy, so that a failure or an interruption leaves this estimator as it was."""
        fitted = type(self)(**self.get_params(deep=False))
        fitted._fit(tables.as_table(X), y, **options)
        self.__dict__ = {key: v for key, v in vars(self).items() if not key.endswith("_")}
        self.__dict__.update(vars(fitted))
        return self

    def _fit(self, X: ArrayLike, y: ArrayLike) -> None:
        raise NotImplementedError

    def _read(self, X: ArrayLike, y: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return the training tables as numbers, and note their columns."""
        inputs = tables.numbers("X", X)
        targets = self._targets(y, len(inputs))
        validate_data(self, X, skip_check_array=True)
        self.n_outputs_ = targets.shape[1]
        self.columns_ = {"X": tables.column_names(X), "y": tables.column_names(y)}
        return inputs, targets

    def _generator(self) -> Generator:
        return seeded(int(check_random_state(self.random_state).randint(2**31)))

    def _chunks(
        self, X: ArrayLike, *shape: int, allow_nan: bool = False
    ) -> tuple[np.ndarray, Iterator[tuple[slice, np.ndarray]]]:
        """Check X. Returns room for a result of `shape` a row, and X a chunk at a time."""
        table = tables.checked("X", named := tables.as_table(X), allow_nan)
        validate_data(self, named, reset=False, skip_check_array=True)
        self._check_columns("X", named)
        length = table.shape[0]
        check_fits(f"the predictions for {length} rows", 8 * length * int(np.prod(shape)))
        return np.empty((length, *shape)), tables.chunks(table)

    def _new_targets(self, y: ArrayLike, rows: int) -> np.ndarray:
        """Return targets as numbers, if they have the columns that were fitted."""
        targets = self._targets(y, rows)
        if targets.shape[1] != self.n_outputs_:
            raise ValueError(f"y has {targets.shape[1]} columns, but {self.n_outputs_} were fitted")
        self._check_columns("y", y)
        return targets

    def _least_costs(self, errors: np.ndarray) -> np.ndarray:
        """Return the cost of each row's best prediction, from their errors (N, K, D)."""
        return np.einsum("nkd,nkd->nk", errors, errors).min(1)

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the negative Oracle-K cost: higher is better."""
        predictions = self.predict(X)
        predictions -= self._new_targets(y, len(predictions))[:, None]
        weights = tables.row_weights(sample_weight, len(predictions))
        return -float(np.average(self._least_costs(predictions), weights=weights))

    def _saved_parameters(self) -> dict[str, Any]:
        parameters = self.get_params(deep=False) | {"device": str(self.device)}
        if isinstance(self.random_state, np.random.RandomState):
            parameters["random_state"] = None
        return parameters

    def _saved(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the header and the tensors that hold all that was fitted."""
        header = {
            "sizes": self.model_.sizes,
            "attributes": {name: getattr(self, name) for name in self._SAVED},
            "feature_names": list(getattr(self, "feature_names_in_", [])),
        }
        arrays = {f"{name}_": torch.tensor(array) for name, array in self._arrays().items()}
        return header, self.model_.state_dict() | arrays

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model to a safetensors file, atomically."""
        check_is_fitted(self)
        header, tensors = self._saved()
        storage.save(path, {"parameters": self._saved_parameters()} | header, tensors, self._KIND)

    def __getstate__(self) -> dict[str, Any]:
        # A pickle holds the saved format and none of our private classes, which are free to move.
        state = dict(vars(self))
        if "model_" in state:
            header, tensors = self._saved()
            for name in ("model_", "scaling_", "calibration_", "feature_names_in_", *self._SAVED):
                state.pop(name, None)
            arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
            state["_fitted"] = storage.VERSION, header, arrays
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_fitted" in state:
            version, header, arrays = state.pop("_fitted")
            saved: Any = version, header, {name: torch.tensor(a) for name, a in arrays.items()}
        else:
            saved = migrations.take_fitted_parts(state)
        # A parameter that is newer than the pickle takes its default.
        self.__dict__.update(self._defaults() | state)
        if saved:
            self._open(saved)

    @classmethod
    def _defaults(cls) -> dict[str, Any]:
        parameters = inspect.signature(cls).parameters.values()
        return {one.name: one.default for one in parameters if one.default is not one.empty}

    def _open(self, saved: migrations.Saved) -> Self:
        """Take all that was fitted from a file's or a pickle's contents, of any version."""
        migrations.upgrade_estimator(self._KIND, saved)
        with torch.inference_mode(False):
            self._restore(*saved[1:])
        return self

    def _arrays(self) -> dict[str, np.ndarray]:
        """Return the fitted arrays that are not in the model."""
        return vars(self.scaling_)

    def _restore(self, header: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        """Set all the fitted attributes but the model, whose tensors are left in `tensors`."""
        self.scaling_ = Scaling(*(tensors.pop(f"{f.name}_").numpy() for f in fields(Scaling)))
        for name, value in header["attributes"].items():
            setattr(self, name, value)
        if header["feature_names"]:
            self.feature_names_in_ = np.array(header["feature_names"], dtype=object)
