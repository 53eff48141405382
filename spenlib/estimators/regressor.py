"""The scikit-learn interface: K predictions for each row of a table."""

import os
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from spenlib.checks import check_count, check_device, check_fits, check_number
from spenlib.estimators import storage
from spenlib.estimators.base import SetEstimator
from spenlib.estimators.fitting import fit_tabular
from spenlib.estimators.network import TabularSPEN
from spenlib.estimators.outliers import find_outliers
from spenlib.estimators.scaling import Scaling
from spenlib.randomness import permutation, seeded
from spenlib.threads import threads_for


class SetRegressor(SetEstimator):
    """Predicts K answers for each row, so that one of them is close to the target.

    A randomized SPEN, trained on the Oracle-K cost with squared distance in the targets' own
    units. It scales its inputs and targets, chooses how long to train on a validation split, and
    replaces any prediction that never wins. Tables may be arrays, sparse matrices, or pandas,
    polars or pyarrow frames.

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
        outliers_: The positions of the rows left out as gross errors: a few targets, such as
            -9999, with a gap before them of over four times the span of the others.
        validation_cost_: The Oracle-K cost on the held-out rows, in the targets' units.
    """

    _KIND = "SetRegressor"
    _SAVED = (*SetEstimator._SAVED, "validation_cost_", "outliers_")
    model_: TabularSPEN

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

    def _fit(self, X: ArrayLike, y: ArrayLike) -> None:
        k, width = check_count("k", self.k), check_count("width", self.width)
        share = check_number("validation_fraction", self.validation_fraction, 0, 1, open=True)
        steps = None if self.max_steps is None else check_count("max_steps", self.max_steps)
        device, (inputs, targets) = check_device(self.device), self._read(X, y)
        outliers = find_outliers(inputs, targets)
        inputs, targets = inputs[~outliers], targets[~outliers]
        held = int(np.ceil(share * len(inputs)))
        if len(inputs) - held < k:
            raise ValueError(
                f"k={k} predictions need at least {k} rows besides the validation split, but X "
                f"has {len(outliers)} sample(s), of which {outliers.sum()} are outliers"
            )
        check_fits(f"k={k} at width {width}", 16 * width * (width + k * targets.shape[1]), device)
        self.outliers_ = np.flatnonzero(outliers).tolist()
        self.scaling_ = scaling = Scaling.fit(inputs, targets)

        generator = self._generator()
        data = scaling.inputs(inputs), scaling.targets(targets)
        validation, training = (
            [part[rows].to(device) for part in data]
            for rows in permutation(len(inputs), generator).tensor_split([held])
        )
        with torch.inference_mode(False), threads_for(2 * width * (width + data[0].shape[1])):
            model, cost = fit_tabular(
                training, validation, k, width, steps, generator, self.progress
            )
        self.model_ = model.cpu()
        self.validation_cost_ = cost * float(scaling.y_scale) * float(scaling.y_scale)

    def _apply(self, X: ArrayLike, compute: Callable[[Tensor], Tensor], *shape: int) -> np.ndarray:
        """Run the model over X a chunk at a time, so that memory does not grow with its length."""
        result, chunks = self._chunks(X, *shape)
        with torch.inference_mode():
            for rows, inputs in chunks:
                result[rows] = compute(self.scaling_.inputs(inputs)).numpy()
        return result

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return K predictions for each row, (N, K, D), also when y was one-dimensional."""
        check_is_fitted(self)
        predictions = self._apply(X, self.model_, self.model_.k, self.n_outputs_)
        predictions *= self.scaling_.y_scale
        predictions += self.scaling_.y_mean
        return predictions

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Return the calibrated probability that each prediction is the closest, (N, K)."""
        check_is_fitted(self)
        return self._apply(X, lambda x: self.model_.logits(x).double().softmax(1), self.model_.k)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a model written by :meth:`save`. Loading runs no code from the file."""
        header, tensors = storage.load(path)
        estimator = cls(**header["parameters"])
        estimator._restore(header, tensors)
        return estimator

    def _restore(self, header: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        super()._restore(header, tensors)
        self.model_ = TabularSPEN(**header["sizes"], generator=seeded(0)).eval()
        self.model_.load_state_dict(tensors)

    def __setstate__(self, state: dict[str, Any]) -> None:
        stored = storage.from_pickle_of_format_1(state) if "x_mean_" in state else None
        super().__setstate__(state)
        if stored:
            self._restore(*stored)
