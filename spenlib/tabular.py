"""Where pickles of version 0.1 look for the estimator's network."""

from spenlib.estimators.network import TabularSPEN

__all__ = ["TabularSPEN"]
