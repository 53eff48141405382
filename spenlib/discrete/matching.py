"""Bipartite matchings."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from torch import Tensor

from spenlib.discrete.structure import Structure

_ENTRIES_A_THREAD = 100_000


class Matching(Structure):
    """Match rows to columns of scores (B, N, M), each at most once and all of the shorter side.

    A score of -inf forbids its pair. The solver runs on the CPU, whatever the scores' device.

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
        sizes = np.full((shape[0], 2), shape[1:], np.int64)
        for axis, (name, given) in enumerate([("rows", self.rows), ("columns", self.columns)]):
            if given is not None:
                counts, most = torch.as_tensor(given).numpy(force=True), shape[1 + axis]
                if counts.shape != (shape[0],) or not np.isin(counts, range(most + 1)).all():
                    raise ValueError(
                        f"{name} must hold {shape[0]} whole numbers from 0 to {most}, got {given}"
                    )
                sizes[:, axis] = counts
        return sizes

    def solve(self, scores: Tensor) -> Tensor:
        """Mark the matched pairs."""
        # Imported here so that only users of matchings wait for Numba.
        from spenlib.discrete.assignment import solve_assignments

        dtype = torch.promote_types(scores.dtype, torch.float32)
        values = scores.to("cpu", dtype).contiguous().numpy()
        solutions = np.zeros_like(values)
        solve = partial(solve_assignments, values, self._sizes(scores.shape[1:]), solutions)
        threads = min(torch.get_num_threads(), scores.shape[1], values.size // _ENTRIES_A_THREAD)
        if threads > 1:
            with ThreadPoolExecutor(threads - 1) as pool:
                others = [pool.submit(solve, first, threads) for first in range(1, threads)]
                item = min(solve(0, threads), *(other.result() for other in others))
        else:
            item = solve(0, 1)
        if item < scores.shape[1]:
            raise ValueError(
                f"no feasible solution: scores of -inf forbid every matching in batch item {item}"
            )
        return torch.from_numpy(solutions).to(scores)
