"""Where pickles of version 0.1 look for the estimator."""

from spenlib.estimators.regressor import SetRegressor

__all__ = ["SetRegressor"]
