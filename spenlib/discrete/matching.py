"""Bipartite matchings."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from spenlib.discrete.structure import Structure, widen

# With fewer scores than this, starting a thread takes longer than it saves.
_ENTRIES_A_THREAD = 100_000


@cache
def _solver() -> Callable[..., int]:
    """Import the solver on first use, so that only users of matchings wait for Numba."""
    from spenlib.discrete.assignment import solve_assignments

    return solve_assignments


def _counts(
    name: str, given: Tensor | Sequence[int] | None, batch: int, most: int
) -> np.ndarray | int:
    if given is None:
        return most
    counts = torch.as_tensor(given).numpy(force=True)
    if counts.shape != (batch,) or not np.isin(counts, range(most + 1)).all():
        raise ValueError(f"{name} must hold {batch} whole numbers from 0 to {most}, got {given}")
    return counts


class Matching(Structure):
    """Match rows to columns of scores (B, N, M), each at most once and all of the shorter side.

    A score of -inf forbids its pair, and one with a mask such as -1e9 is matched only to fill the
    shorter side. The solver runs on the CPU, whatever the scores' device.

    Args:
        rows: For a padded batch, how many leading rows of each item are real, (B,).
        columns: The same for columns. Padding may hold any number or -inf, and is never matched.
    """

    axes = "B, N, M"

    def __init__(
        self,
        *,
        rows: Tensor | Sequence[int] | None = None,
        columns: Tensor | Sequence[int] | None = None,
    ) -> None:
        self.rows, self.columns = rows, columns

    def _sizes(self, shape: Sequence[int]) -> np.ndarray:
        """Return the real rows and columns of each item of (B, N, M), as (B, 2)."""
        sizes = np.empty((shape[0], 2), np.int64)
        sizes[:, 0] = _counts("rows", self.rows, shape[0], shape[1])
        sizes[:, 1] = _counts("columns", self.columns, shape[0], shape[2])
        return sizes

    def most_ones(self, shape: torch.Size) -> int:
        """Count the shorter side."""
        return min(shape)

    def solve(self, scores: Tensor) -> Tensor:
        """Mark the matched pairs."""
        values = widen(scores).contiguous().numpy(force=True)
        solutions, batch = np.zeros(values.shape, values.dtype), values.shape[1]
        solve = partial(_solver(), values, self._sizes(values.shape[1:]), solutions)
        threads = min(torch.get_num_threads(), batch, values.size // _ENTRIES_A_THREAD)
        if threads > 1:
            with ThreadPoolExecutor(threads - 1) as pool:
                others = [pool.submit(solve, first, threads) for first in range(1, threads)]
                item = min(solve(0, threads), *(other.result() for other in others))
        else:
            item = solve(0, 1)
        if item < batch:
            raise ValueError(
                f"no feasible solution: scores of -inf forbid every matching in batch item {item}"
            )
        return torch.from_numpy(solutions).to(scores)
