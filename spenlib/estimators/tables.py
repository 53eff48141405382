"""Reading users' tables: arrays, sparse matrices and data frames, as finite numbers."""

import math
from collections.abc import Iterator
from datetime import date, time, timedelta
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.utils import check_array, gen_batches

from spenlib.checks import check_fits

# A chunk is long enough to hide Python's overhead, and takes at most 32 MB however wide it is.
_CHUNK_ROWS, _CHUNK_CELLS = 4096, 2**22


def column_names(table: Any) -> list[str]:
    """Return the names of a data frame's columns, and none for anything else."""
    # In pyarrow, `columns` holds the data.
    return [str(name) for name in getattr(table, "column_names", getattr(table, "columns", []))]


def as_table(values: Any) -> Any:
    """Turn any data frame or series into a pandas frame, and masked entries into NaN."""
    if isinstance(values, np.ma.MaskedArray):
        return np.ma.filled(values.astype(float), np.nan)
    if hasattr(values, "to_frame") and not column_names(values):
        values = values.to_frame()
    if not isinstance(values, pd.DataFrame) and (names := column_names(values)):
        return pd.DataFrame({name: np.asarray(values[name]) for name in names}, copy=False)
    return values


def _advice(text: str, among_numbers: bool) -> str:
    """Say what to do about text where a number should be."""
    digits, letters = any(map(str.isdigit, text)), any(map(str.isalpha, text))
    if digits and not (letters and among_numbers):
        return "Convert it to a plain number (see read_csv's decimal and thousands), or encode it."
    if letters and not among_numbers:
        return "Encode the column, for example with OneHotEncoder, or drop it."
    return "Correct it or drop the row. If it marks a missing value, see read_csv's na_values."


def _parsed(name: str, table: Any, allow_nan: bool) -> np.ndarray:
    """Return a table's values as numbers, or name the first that is not a finite one."""
    frame = pd.DataFrame(table)
    found = frame.apply(lambda one: pd.to_numeric(one.astype(object), "coerce")).to_numpy(float)
    if (finite := np.isfinite(found) | (allow_nan & frame.isna().to_numpy())).all():
        return found.reshape(np.shape(table))
    i, j = np.argwhere(~finite)[0]
    value, column = frame.iloc[i, j], f"column {frame.columns[j]!r}"
    # After a split or a sort, a frame's index still leads to the row in the user's file.
    row = f"row {i}" if str(frame.index[i]) == str(i) else f"row {frame.index[i]} (position {i})"
    if isinstance(value, str):
        advice = _advice(value, finite[:, j].any())
        raise ValueError(f"{column} of {name} holds text, '{value}', in {row}. {advice}")
    if isinstance(value, date | time | timedelta):
        raise ValueError(f"{column} of {name} holds dates or times. Convert them to numbers.")
    # For any other object than a number, `float` raises the TypeError that scikit-learn expects.
    what = "a missing value (NaN)" if pd.isna(value) else f"an infinite value ({float(value)})"
    raise ValueError(f"{name} has {what} in {row}, {column}. Impute it, or drop the row or column.")


def checked(name: str, values: Any, allow_nan: bool = False) -> Any:
    """Return a table as finite floats, in an array or, if it is sparse, in a CSR matrix.

    With `allow_nan`, missing values are kept, as NaN.
    """
    dtypes = values.dtypes if isinstance(values, pd.DataFrame) else [np.asarray(values).dtype]
    if any(dtype.kind not in "biufc" for dtype in dtypes) and not sparse.issparse(values):
        values = _parsed(name, values, allow_nan)
    array = check_array(
        values,
        accept_sparse="csr",
        dtype=(np.float64, np.float32),
        ensure_all_finite=False,
        ensure_2d=name == "X",
        input_name=name,
    )
    if not np.isfinite([array.min(), array.max()]).all():
        _parsed(
            name, values if isinstance(values, pd.DataFrame) else _dense(name, array), allow_nan
        )
    return array


def _dense(name: str, array: Any) -> np.ndarray:
    if sparse.issparse(array):
        # Fitting holds the dense table about four times: as read, scaled and factorised.
        check_fits(f"a dense copy of {name}, of shape {array.shape},", 32 * math.prod(array.shape))
        array = array.toarray()
    return np.asarray(array)


def numbers(name: str, values: Any, allow_nan: bool = False) -> np.ndarray:
    """Return a checked table as a dense array."""
    return _dense(name, checked(name, values, allow_nan))


def row_weights(values: Any, rows: int) -> np.ndarray:
    """Return `sample_weight` as (rows,) numbers whose positive ones have mean 1."""
    if values is None:
        return np.ones(rows)
    given = np.full(rows, values) if np.isscalar(values) else as_table(values)
    weights = numbers("sample_weight", given).astype(np.float64)
    if weights.shape != (rows,) and not (hasattr(given, "columns") and weights.shape == (rows, 1)):
        raise ValueError(f"sample_weight must have shape ({rows},), got {weights.shape}")
    if weights.min() < 0:
        raise ValueError(
            f"sample_weight must not be negative, got {weights.min():g} in row {weights.argmin()}"
        )
    if not weights.any():
        raise ValueError("sample_weight must have a positive weight, but all weights are zero")
    weights = weights.ravel() / weights.max()
    return weights / weights[weights > 0].mean()


def chunks(table: Any) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield runs of rows of a checked table, so that a long one is never scaled or dense whole."""
    for rows in gen_batches(table.shape[0], min(_CHUNK_ROWS, _CHUNK_CELLS // table.shape[1] + 1)):
        yield rows, _dense("X", table[rows])
