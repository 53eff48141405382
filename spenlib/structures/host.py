"""Handing a batch to the solvers that run on the CPU, whatever the scores' device."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spenlib.checks import TRACING, widen

Counts = Tensor | np.ndarray | Sequence[int]
# With fewer scores than this, starting a thread takes longer than it saves.
_ENTRIES_A_THREAD = 100_000


def on_host(scores: Tensor) -> np.ndarray:
    """Return `scores` as a contiguous array in at least single precision."""
    if TRACING.get():
        raise ValueError(
            "compile=True cannot record a solver that runs outside PyTorch, as those of Matching, "
            "ShortestPath, F1Loss, AnyLoss and k_best do. Use compile=False."
        )
    return widen(scores).contiguous().numpy(force=True)


def read_counts(name: str, given: Counts, batch: int, least: int, most: int) -> np.ndarray:
    """Return one whole number from `least` to `most` for each batch item."""
    counts = given.numpy(force=True) if isinstance(given, Tensor) else np.asarray(given)
    expected = f"{name} must hold {batch} whole numbers from {least} to {most}"
    if counts.shape != (batch,) or counts.dtype.kind not in "iuf":
        raise ValueError(f"{expected}, one for each batch item, got {given}")
    bad = (counts < least) | (counts > most) | (counts != counts.round())
    if bad.any():
        raise ValueError(f"{expected}, got {counts[bad][0]} in batch item {bad.argmax()}")
    return counts.astype(np.int64)


def solve_on_host(
    kernel: Callable[..., int], scores: Tensor, axes: int, name: str, *data: Any
) -> Tensor:
    """Solve each problem in the last `axes` axes of (R, B, ...), on several threads if that pays.

    The kernel takes scores with no further axes, `data`, zeros to write into, and the first batch
    item and the stride. It returns the first item that has no solution, called a `name`, or B.
    """
    values = on_host(scores)
    batch, problem = values.shape[1], values.shape[-axes:]
    if parts := values.ndim > axes + 2:
        values = np.ascontiguousarray(np.moveaxis(values, 1, -axes - 1))
    solutions = np.zeros(values.shape, values.dtype)
    arguments = values.reshape(-1, batch, *problem), *data, solutions.reshape(-1, batch, *problem)
    threads = min(torch.get_num_threads(), batch, values.size // _ENTRIES_A_THREAD)
    if threads > 1:
        with ThreadPoolExecutor(threads - 1) as pool:
            others = [pool.submit(kernel, *arguments, i, threads) for i in range(1, threads)]
            item = min(kernel(*arguments, 0, threads), *(other.result() for other in others))
    else:
        item = kernel(*arguments, 0, 1)
    if item < batch:
        raise ValueError(
            f"no feasible solution: scores of -inf forbid every {name} in batch item {item}"
        )
    if parts:
        solutions = np.ascontiguousarray(np.moveaxis(solutions, -axes - 1, 1))
    return torch.from_numpy(solutions).to(scores)
